#include "dot.hpp"

#include "bagjit/scores.hpp"
#include "runtime.hpp"

namespace bagjit::python {

Dot::Dot(const Plan& plan, TensorReaders tensors) : call_(plan, tensors) {
  PlanBlock block = plan.blocks[0];
  const PlanFeature& feature = block.features[0];
  const PlanInput::Array& indices = block.inputs[0].indices;
  const std::int64_t query_position = std::exchange(block.inputs[0].sample_weights, absent);
  if (query_position == absent || tensors[query_position].dims() != 2)
    refuse("query: must have 2 dimensions");
  TensorReader& query = tensors[query_position];
  table_ = call_.table(feature);
  queries_ = query.matrix("query");
  if (indices.tensor == query_position) {
    const std::int64_t rows = table_.row_map ? std::ssize(*table_.row_map) : table_.weight.rows;
    scores_ = allocate(std::array{queries_.rows, rows}, query.type());
    return;
  }
  lookups_ = lookups_of(feature_of(feature), call_.input(block, 0));
  scores_ = allocate(call_.shape_of(indices), query.type());
}

Tensor Dot::run() {
  const Tensor& scores = scores_.value();
  if (lookups_) {
    score(table_, *lookups_, queries_, output_vector(scores), execution());
  } else {
    score_all(table_, queries_, output_matrix(scores), execution());
  }
  return scores;
}

}  // namespace bagjit::python
