// A forward plan with all that it refers to, and every kernel made.
#pragma once

#include <vector>

#include "plan/forward_plan.hpp"

namespace bagjit {

// Aligned, so that runs read no cache line that copies write their reference count to.
struct alignas(cache_line) KeptPlan {
  KeptPlan(std::span<const Table> tables, std::span<const Feature> features,
           const Signature& signature, const Execution& execution,
           const PrefetchPolicy* policy = nullptr, std::span<const Overlay* const> overlays = {},
           const ServedFeatures& served = {});

  std::vector<Feature> given_features;
  std::vector<Table> given_tables;
  Execution execution;
  Call call;
  CheckedTables tables;
  ForwardPlan plan;
};

}  // namespace bagjit
