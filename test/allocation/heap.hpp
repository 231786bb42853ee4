// This program's own operator new, which counts and fails on request.
#pragma once

#include <cstdint>
#include <functional>

namespace bagjit::test {

struct HeapUse {
  std::int64_t allocations = 0;  // that were asked for
  std::int64_t kept = 0;         // allocations less frees
};

// Watches every thread during `call`. From the one numbered `first_failure`, counting from 0,
// `failures` allocations throw.
HeapUse watch_heap(const std::function<void()>& call, std::int64_t first_failure = 0,
                   std::int64_t failures = 0);

}  // namespace bagjit::test
