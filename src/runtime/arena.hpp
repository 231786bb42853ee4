// One call's working memory: first a little on the stack, then a Workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "bagjit/execution.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

// Nothing is freed before the call ends. Only the calling thread may allocate.
class Arena {
 public:
  // NOLINTNEXTLINE(*-member-init): `small_` is raw memory.
  explicit Arena(Workspace* given) : workspace_(given != nullptr ? *given : own_) {}
  Arena(const Arena&) = delete;
  ~Arena() {
    if (taken_ != 0) reset_workspace();
  }

  // Uninitialized.
  template <class T>
  T* array(std::int64_t count) {
    // Whole cache lines, so that no two arrays share one.
    const std::size_t bytes = (count * sizeof(T) + cache_line - 1) / cache_line * cache_line;
    if (bytes > small_.size() - small_used_) return static_cast<T*>(from_workspace(bytes));
    return reinterpret_cast<T*>(small_.data() + std::exchange(small_used_, small_used_ + bytes));
  }

 private:
  void reset_workspace() noexcept;
  void* from_workspace(std::size_t bytes);

  Workspace own_;
  Workspace& workspace_;
  std::size_t small_used_ = 0;
  std::size_t taken_ = 0;  // from the workspace
  alignas(cache_line) std::array<std::byte, 4096> small_;
};

template <class T>
struct ArenaAllocator {
  using value_type = T;

  ArenaAllocator(Arena* arena) : arena(arena) {}
  template <class Other>
  ArenaAllocator(const ArenaAllocator<Other>& other) : arena(other.arena) {}

  T* allocate(std::size_t count) { return arena->array<T>(static_cast<std::int64_t>(count)); }
  void deallocate(T* /*memory*/, std::size_t /*count*/) {}
  bool operator==(const ArenaAllocator&) const = default;

  Arena* arena;
};

template <class T>
using List = std::vector<T, ArenaAllocator<T>>;

}  // namespace bagjit
