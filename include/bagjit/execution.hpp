// Where and how a call runs. Nothing here changes a result's bits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "bagjit/version.h"

namespace bagjit {

enum class Isa : std::uint8_t { portable = 0, avx2 = 1, avx512 = 2 };

BAGJIT_API const char* name(Isa isa) noexcept;

// The caller's own thread pool.
class BAGJIT_API Executor {
 public:
  using Task = void (*)(void* context, std::int64_t index) noexcept;

  virtual ~Executor();
  // How many tasks can run at once.
  [[nodiscard]] virtual int workers() const = 0;
  // Runs task(context, i) once for each i in [0, count), on any threads and in any order, and
  // returns when all are done. Tasks never wait on each other. It should not throw: a training
  // step that it abandons stays half applied.
  virtual void parallel_for(std::int64_t count, Task task, void* context) = 0;
};

// Keeps a call's working memory for the next call. One call may use it at a time.
class BAGJIT_API Workspace {
 public:
  Workspace() = default;
  Workspace(Workspace&& other) noexcept;
  Workspace& operator=(Workspace&& other) noexcept;
  ~Workspace();

  // The bytes that it holds.
  [[nodiscard]] std::size_t bytes() const noexcept;

 private:
  friend class Arena;
  struct Block;
  Block* blocks_ = nullptr;
};

enum class CacheLevel : std::uint8_t { l1 = 1, l2 = 2 };

// How table rows are fetched ahead of their use. `bagjit-bench tune` measures the best setting.
struct Prefetch {
  int distance = 0;  // in lookups, up to 1,024; 0 turns prefetching off
  CacheLevel level = CacheLevel::l2;
};

struct Execution {
  int threads = 0;                     // for OpenMP: 0 is its default, and 1 is serial
  Executor* executor = nullptr;        // replaces OpenMP
  Workspace* workspace = nullptr;      // without one, a large call allocates its own
  std::optional<Isa> isa{};            // default: default_isa()
  std::optional<Prefetch> prefetch{};  // default: BAGJIT_PREFETCH, or chosen by table size
};

}  // namespace bagjit
