// One forward request against a plan: checked, cut into pieces and run.
#pragma once

#include "plan/forward_plan.hpp"

namespace bagjit {

// With every kernel made, it takes no lock. Only several threads, raw ids and choices need
// working memory, which comes from `arena`, or else from the stack and then the heap.
Report run_request(const ForwardPlan& plan, const Request& given, const MutableMatrix& matrix,
                   std::span<std::int32_t> given_winners, Arena* arena);

// What a request writes, without its memory.
MutableMatrix output_shape(const ForwardPlan& plan, const Request& given);

// Has a store start to read the rows that it lacks.
void prefetch_request(const ForwardPlan& plan, const Request& given);

// Drops from every cache the rows of large tables that a valid request looks up.
void evict_rows(const ForwardPlan& plan, const Request& given);

}  // namespace bagjit
