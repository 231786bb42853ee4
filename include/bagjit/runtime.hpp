// What the whole process shares: the CPU, the kernel cache and memory for tables.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bagjit/execution.hpp"

namespace bagjit {

// The version of the library that is linked; BAGJIT_VERSION is that of the headers.
BAGJIT_API const char* version() noexcept;

// Whether a call may ask for this instruction set: the host has it and BAGJIT_ISA allows it.
BAGJIT_API bool supports(Isa isa);

// The best instruction set that is supported.
BAGJIT_API Isa default_isa();

// The processor's name, or "unknown".
BAGJIT_API const char* cpu_name();

struct CacheStats {
  std::int64_t hits = 0;
  std::int64_t misses = 0;  // each made one kernel
  std::int64_t evictions = 0;
  std::int64_t fallbacks = 0;  // misses that got a portable kernel for lack of executable memory
  std::int64_t kernels = 0;    // held now
  std::int64_t bytes = 0;      // held now
  std::int64_t limit = 0;      // in bytes
};

BAGJIT_API CacheStats cache_stats();

// The default is 64 MiB, and 0 empties the cache. An evicted kernel lives until its calls end.
BAGJIT_API void set_cache_limit(std::int64_t bytes);

// Zeroed memory for a table, on huge pages where the system grants them.
class BAGJIT_API TableMemory {
 public:
  TableMemory() = default;
  explicit TableMemory(std::size_t bytes);
  TableMemory(TableMemory&& other) noexcept;
  TableMemory& operator=(TableMemory&& other) noexcept;
  ~TableMemory();

  [[nodiscard]] void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace bagjit
