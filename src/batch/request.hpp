// One forward request against a plan: checked, cut into pieces and run.
#pragma once

#include "plan/forward_plan.hpp"

namespace bagjit {

// Refuses arrays whose types are not those of the signature. An empty one may have any type.
void require_signature(const Name& owner, const FeatureInput& input, const Signature& signature,
                       bool needs_weights);

// With every kernel made, it takes no lock. Only several threads need working memory, which comes
// from `arena`, or else from the stack and then the heap.
Report run_request(const ForwardPlan& plan, const Request& request, const MutableMatrix& output,
                   std::span<std::int32_t> winners, Arena* arena);

// The output rows of a request.
std::int64_t samples_of(const ForwardPlan& plan, const Request& request);

// Drops from every cache the rows of large tables that a valid request looks up.
void evict_rows(const ForwardPlan& plan, const Request& request);

}  // namespace bagjit
