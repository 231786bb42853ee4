// One call's working memory: first a buffer on the stack, then a Workspace.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "bagjit/execution.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

// Nothing is freed before the call ends. Only the calling thread may allocate.
class Arena {
 public:
  explicit Arena(Workspace* given, std::span<std::byte> buffer = {})
      : workspace_(given != nullptr ? *given : own_), buffer_(buffer) {}
  Arena(const Arena&) = delete;
  ~Arena() {
    if (taken_ != 0) reset_workspace();
  }

  // Uninitialized.
  template <class T>
  T* array(std::int64_t count) {
    // Whole cache lines, so that no two arrays share one.
    const std::size_t bytes = (count * sizeof(T) + cache_line - 1) / cache_line * cache_line;
    if (bytes > buffer_.size()) return static_cast<T*>(from_workspace(bytes));
    return reinterpret_cast<T*>(std::exchange(buffer_, buffer_.subspan(bytes)).data());
  }

 private:
  void reset_workspace() noexcept;
  void* from_workspace(std::size_t bytes);

  Workspace own_;
  Workspace& workspace_;
  std::span<std::byte> buffer_;  // what is left of it
  std::size_t taken_ = 0;        // from the workspace
};

// Raw memory for an arena to start with.
template <std::size_t bytes>
struct alignas(cache_line) ArenaBuffer : std::array<std::byte, bytes> {};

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
