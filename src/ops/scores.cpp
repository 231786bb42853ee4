// Scores, in one call and prepared.
#include "bagjit/scores.hpp"

#include "batch/scoring.hpp"

namespace bagjit {
namespace {

void refuse_for_scores(bool given, const char* field) {
  if (given) fail(ErrorCode::invalid_argument, "%s: must not be set for scores", field);
}

void require_plain_bags(const Lookups& lookups) {
  refuse_for_scores(lookups.pooling != Pooling::sum, "pooling");
  refuse_for_scores(lookups.sample_weights.data != nullptr, "sample_weights");
  refuse_for_scores(lookups.weights_by_position, "weights_by_position");
  refuse_for_scores(!lookups.features.empty(), "features");
  refuse_for_scores(lookups.table != 0, "lookups.table");
  refuse_for_scores(!lookups.batch_sizes.empty(), "batch_sizes");
  refuse_for_scores(!lookups.by_feature.empty(), "by_feature");
  refuse_for_scores(lookups.choices.size != 0, "choices");
}

const Execution& without_a_workspace(const Execution& execution) {
  refuse_for_scores(execution.workspace != nullptr, "a prepared operation's workspace");
  return execution;
}

}  // namespace

Report score(const Table& table, const Lookups& lookups, const Matrix& queries,
             const MutableVector& scores, const Execution& execution) {
  return with_call(execution, [&](Call& call) {
    const CheckedTables tables(call.arena, {&table, 1});
    require_plain_bags(lookups);
    const ScorePlan plan(call, tables.weights()[0], tables.shapes()[0], lone_feature(lookups),
                         lookups.skip_bad_indices);
    return score_bags(plan, tables, nullptr, lookups.indices, lookups.bags, queries, scores,
                      &call.arena);
  });
}

void score_all(const Table& table, const Matrix& queries, const MutableMatrix& scores,
               const Execution& execution) {
  with_call(execution, [&](Call& call) {
    const CheckedTables tables(call.arena, {&table, 1});
    score_every_row({call, tables.weights()[0], tables.shapes()[0]}, tables, nullptr, queries,
                    scores);
  });
}

// Aligned, so that runs read no cache line that copies write their reference count to.
struct alignas(cache_line) PreparedScores::State {
  State(const Table& table, const Signature& given, std::optional<std::int64_t> padding_idx,
        const Execution& execution)
      : signature(checked(given)),
        call(without_a_workspace(execution)),
        tables(call.arena, {&table, 1}),
        bags(call, tables.weights()[0], tables.shapes()[0], {.padding_idx = padding_idx},
             signature.skip_bad_indices),
        every_row(call, tables.weights()[0], tables.shapes()[0]) {
    refuse_for_scores(signature.sample_weights.has_value(), "signature.sample_weights");
    refuse_for_scores(signature.winners, "signature.winners");
    const Format format = signature.output;
    const Integer given_offsets = integer(signature.bags_type.value_or(signature.index_type));
    for (const Integer offsets : {Integer::absent, given_offsets, Integer::int32})  // from lengths
      bags.keep({format, format, integer(signature.index_type), offsets});
    for (const bool prefetches : {false, true})
      every_row.keep({.queries = format, .scores = format, .prefetches = prefetches});
  }

  Signature signature;
  Call call;
  CheckedTables tables;
  ScorePlan bags;
  ScorePlan every_row;
};

PreparedScores::PreparedScores(const Table& table, const Signature& signature,
                               std::optional<std::int64_t> padding_idx, const Execution& execution)
    : state_(guarded(
          [&] { return std::make_shared<State>(table, signature, padding_idx, execution); })) {}

Report PreparedScores::run(const Indices& indices, const Bags& bags, const Matrix& queries,
                           const MutableVector& scores) const {
  return guarded([&] {
    return score_bags(state_->bags, state_->tables, &state_->signature, indices, bags, queries,
                      scores);
  });
}

void PreparedScores::run_all(const Matrix& queries, const MutableMatrix& scores) const {
  guarded([&] {
    score_every_row(state_->every_row, state_->tables, &state_->signature, queries, scores);
  });
}

}  // namespace bagjit
