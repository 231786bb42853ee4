// Forward in one call: it plans, runs one request, and forgets the plan.
#include "bagjit/forward.hpp"

#include "batch/request.hpp"

namespace bagjit {
namespace {

// An output or weights in no float format are refused before any kernel is made.
Signature signature_of(const Lookups& lookups, const MutableMatrix& output,
                       const ForwardOptions& options) {
  Signature signature{.output = output.format,
                      .index_type = lookups.indices.type,
                      .bags_type = lookups.bags.values.type,
                      .skip_bad_indices = lookups.skip_bad_indices,
                      .winners = !options.winners.empty(),
                      .weights_by_position = lookups.weights_by_position};
  // Backwards, so that the first array with any values sets the type.
  for (auto input = lookups.by_feature.rbegin(); input != lookups.by_feature.rend(); ++input) {
    if (input->indices.size != 0) signature.index_type = input->indices.type;
    if (input->bags.form != Bags::Form::fixed && input->bags.values.size != 0)
      signature.bags_type = input->bags.values.type;
  }
  if (const Vector weights = some_weights(lookups); weights.data != nullptr)
    signature.sample_weights = weights.format;
  return signature;
}

}  // namespace

Report forward(std::span<const Table> tables, const Lookups& lookups, const MutableMatrix& output,
               const ForwardOptions& options, const Execution& execution) {
  const auto pool = [&](Call& call) {
    const CheckedTables checked_tables(call.arena, tables);
    require_one_description(lookups, {""});
    const bool listed = !lookups.features.empty();
    const Feature lone = lone_feature(lookups);
    auto source = listed ? ForwardPlan::Source::lookups_features : ForwardPlan::Source::lookups;
    if (listed && !lookups.by_feature.empty()) source = ForwardPlan::Source::prepared;
    const ForwardPlan plan(call, checked_tables, listed ? lookups.features : std::span(&lone, 1),
                           signature_of(lookups, output, options), source);
    return run_request(plan,
                       {lookups.indices, lookups.bags, lookups.sample_weights, lookups.by_feature,
                        lookups.batch_sizes, lookups.choices},
                       output, options.winners, &call.arena);
  };
  // The larger buffer holds the plan of 64 tables. A few tables spare the caller's stack.
  if (tables.size() <= 4 && lookups.features.size() <= 4) return with_call(execution, pool);
  return with_call<40 << 10>(execution, pool);
}

}  // namespace bagjit
