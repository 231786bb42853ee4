#include "model/served_scores.hpp"

#include "batch/scoring.hpp"

namespace bagjit {

Report score_served(const ServedVersion::Place& place, const Indices& indices, const Bags& bags,
                    const Matrix& queries, const MutableVector& scores) try {
  const auto& [forward, feature, served] = place;
  const CheckedTables& tables = forward.tables();
  const TableShape& shape = tables.shapes()[feature.feature.table];
  Feature scored;
  if (shape.takes_raw_ids()) scored.padding_idx = forward.padding_of(feature);
  ScorePlan plan(forward.call(), tables.weights()[feature.feature.table], shape, scored,
                 forward.signature().skip_bad_indices);
  plan.count_in(forward.served().tallies->of_this_core()[served.position]);
  return score_bags(plan, tables, &forward.signature(), indices, bags, queries, scores);
} catch (const Error& error) {
  place.served.blame(error);
}

void score_all_served(const ServedVersion::Place& place, const Matrix& queries,
                      const MutableMatrix& scores) try {
  const CheckedTables& tables = place.plan.tables();
  const std::int64_t table = place.feature.feature.table;
  const TableShape& shape = tables.shapes()[table];
  if (shape.keys != nullptr && shape.keys->ids != nullptr) {
    fail(ErrorCode::unsupported,
         "its rows change ids as the model is updated, so give `score` the ids to score");
  }
  score_every_row({place.plan.call(), tables.weights()[table], shape}, tables,
                  &place.plan.signature(), queries, scores);
} catch (const Error& error) {
  place.served.blame(error);
}

}  // namespace bagjit
