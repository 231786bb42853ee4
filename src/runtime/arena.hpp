// One call's working memory: first a little on the stack, then a Workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <vector>

#include "bagjit/execution.hpp"

namespace bagjit {

template <class T>
using List = std::pmr::vector<T>;

// Nothing is freed before the call ends. Only the calling thread may allocate.
class Arena final : public std::pmr::memory_resource {
 public:
  // NOLINTNEXTLINE(*-member-init): `small_` is raw memory.
  explicit Arena(Workspace* given) : workspace_(given != nullptr ? *given : own_) {}
  Arena(const Arena&) = delete;
  ~Arena() override;

  // Uninitialized.
  template <class T>
  T* array(std::int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T), alignof(T)));
  }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* /*memory*/, std::size_t /*bytes*/, std::size_t /*align*/) override {}
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
  void* from_workspace(std::size_t bytes);

  Workspace own_;
  Workspace& workspace_;
  std::size_t small_used_ = 0;
  std::size_t taken_ = 0;  // from the workspace
  alignas(64) std::array<std::byte, 4096> small_;
};

}  // namespace bagjit
