// Counts a model's hits and misses, in a cache line for each core.
#pragma once

#include <sched.h>

#include <array>
#include <atomic>

#include "bagjit/model.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

class CacheTally {
 public:
  void add(std::int64_t hits, std::int64_t misses, std::int64_t bytes_read) {
    Core& core = cores_[static_cast<unsigned>(sched_getcpu()) % cores_.size()];
    core.hits += hits;
    if (misses == 0) return;
    core.misses += misses;
    core.bytes_read += bytes_read;
  }

  [[nodiscard]] CacheCounts sum() const {
    CacheCounts all;
    for (const Core& core : cores_) {
      all.hits += core.hits;
      all.misses += core.misses;
      all.bytes_read += core.bytes_read;
    }
    return all;
  }

 private:
  struct alignas(cache_line) Core {
    std::atomic<std::int64_t> hits;
    std::atomic<std::int64_t> misses;
    std::atomic<std::int64_t> bytes_read;
  };

  std::array<Core, 256> cores_{};
};

}  // namespace bagjit
