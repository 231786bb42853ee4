#include "plan/kept_plan.hpp"

namespace bagjit {
namespace {

const Execution& without_workspace(const Execution& execution) {
  if (execution.workspace != nullptr) {
    fail(ErrorCode::invalid_argument,
         "workspace: must be null, since many threads may run a prepared forward at once");
  }
  return execution;
}

Call& with_policy(Call& call, const PrefetchPolicy* policy) {
  if (policy != nullptr) call.prefetch = *policy;
  return call;
}

}  // namespace

KeptPlan::KeptPlan(std::span<const Table> tables, std::span<const Feature> features,
                   const Signature& signature, const Execution& execution,
                   const PrefetchPolicy* policy, std::span<const Overlay* const> overlays,
                   const ServedFeatures& served)
    : given_features(features_for(std::ssize(tables), features)),
      given_tables(tables.begin(), tables.end()),
      execution(without_workspace(execution)),
      call(execution),
      tables(call.arena, tables, overlays),
      plan(with_policy(call, policy), this->tables, given_features, checked(signature),
           ForwardPlan::Source::prepared) {
  for (const Rows& table : this->tables.weights()) {
    // No served table is one row repeated.
    if (table.stride < table.row_bytes) refuse::stride(table.name, 0, table.row_bytes, table.rows);
  }
  this->tables.sort_extents();
  plan.serve(served);
  plan.make_every_kernel();
}

}  // namespace bagjit
