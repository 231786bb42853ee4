#include "forward.hpp"

#include <algorithm>
#include <string>
#include <utility>

#include "bagjit/scores.hpp"
#include "prepared.hpp"
#include "runtime.hpp"

namespace bagjit::python {

Forward::Forward(const Plan& plan, TensorReaders tensors, bool trains, const Outputs& outputs)
    : plan_(&plan), call_(plan, tensors) {
  if (plan.scores) {
    add_scores(plan.blocks[0], tensors);
    return;
  }
  std::size_t features = 0;  // with room for all, the blocks' spans stay valid
  std::size_t inputs = 0;
  for (const PlanBlock& block : plan.blocks) {
    features += block.features.size();
    inputs += block.inputs.size();
  }
  tables_.reserve(features);
  features_.reserve(features);
  inputs_.reserve(inputs);
  blocks_.reserve(plan.blocks.size());
  for (const PlanBlock& block : plan.blocks) add(block, tensors, outputs);

  for (std::size_t b = 0; b < blocks_.size(); ++b) {
    if (!plan.blocks[b].has_max || !(trains || plan.blocks[b].keeps_winners)) continue;
    results_.push_back(allocate(results_[b].sizes(), ScalarType::Int));
    const auto winners = elements_of<std::int32_t>(results_.back(), ScalarType::Int, "winners");
    // Other poolings leave their columns as they were, and a result must be defined.
    if (plan.blocks[b].features.size() > 1) std::ranges::fill(winners, -1);
    blocks_[b].options.winners = winners;
  }
}

void Forward::add(const PlanBlock& block, TensorReaders tensors, const Outputs& outputs) {
  const std::size_t count = block.features.size();
  for (std::size_t i = 0; i < block.inputs.size(); ++i) inputs_.push_back(call_.input(block, i));
  const std::span inputs = std::span(inputs_).last(block.inputs.size());
  std::int64_t width = 0;
  for (std::size_t f = 0; f < count; ++f) {
    width += tables_.emplace_back(call_.table(block.features[f])).weight.width;
    Feature& feature = features_.emplace_back(feature_of(block.features[f]));
    feature.table = static_cast<std::int64_t>(f);
    if (inputs.size() > 1) feature.weighted = inputs[f].sample_weights.data != nullptr;
  }

  std::pmr::vector<std::int64_t> shape(&memory_);
  if (block.features[0].pooling == Pooling::none) {
    const Shape indices = call_.shape_of(block.inputs[0].indices);
    shape.assign(indices.begin(), indices.end());
  } else {
    shape = {samples_of(inputs, count)};
  }
  shape.push_back(width);
  const ScalarType type = block.type.value_or(tensors[block.features[0].table].type());
  const Shape sizes(shape.data(), shape.size());
  blocks_.push_back({&block,
                     std::span(tables_).last(count),
                     std::span(features_).last(count),
                     inputs,
                     output_matrix(results_.emplace_back(outputs(sizes, type)), type,
                                   product(sizes.slice(0, sizes.size() - 1)), width),
                     {}});
}

void Forward::add_scores(PlanBlock block, TensorReaders tensors) {
  const PlanInput::Array& indices = block.inputs[0].indices;
  const std::int64_t at = std::exchange(block.inputs[0].sample_weights, absent);
  if (at == absent || tensors[at].dims() != 2) refuse("query: must have 2 dimensions");
  auto& [table, queries, lookups] =
      scores_.emplace(Scores{call_.table(block.features[0]), tensors[at].matrix("query")});
  const std::array every_row{queries.rows,
                             table.row_map ? std::ssize(*table.row_map) : table.weight.rows};
  if (indices.tensor != at)
    lookups = lookups_of(feature_of(block.features[0]), call_.input(block, 0));
  results_.push_back(allocate(lookups ? call_.shape_of(indices) : every_row, tensors[at].type()));
}

std::vector<Tensor> Forward::run() {
  if (scores_) {
    const auto& [table, queries, lookups] = *scores_;
    if (lookups) {
      score(table, *lookups, queries, output_vector(results_[0]), execution());
    } else {
      score_all(table, queries, output_matrix(results_[0]), execution());
    }
  }
  std::int64_t skipped = 0;
  for (const Block& block : blocks_) {
    const FeatureInput& first = block.inputs[0];
    Request request{first.indices, first.bags, first.sample_weights, {}, {}, first.choices};
    if (block.inputs.size() > 1 || first.shared) request = {.by_feature = block.inputs};
    try {
      skipped += run_prepared(block.tables, block.features, request, plan_->skips, block.output,
                              block.options)
                     .skipped;
    } catch (const Error&) {
      if (block.inputs.size() == block.features.size() && !plan_->skips && !block.planned->shares)
        name_the_fault(block);
      throw;
    }
  }
  if (plan_->skips) {
    results_.push_back(allocate({}, ScalarType::Long));
    *static_cast<std::int64_t*>(results_.back().mutable_data_ptr()) = skipped;
  }
  return std::move(results_);
}

// The feature at fault throws the error that it would give in a call of its own.
void Forward::name_the_fault(const Block& block) {
  for (std::size_t f = 0; f < block.features.size(); ++f) {
    const Matrix& table = block.tables[f].weight;
    MutableMatrix own = block.output;
    own.width = table.width;
    try {
      forward(block.tables[f], lookups_of(block.features[f], block.inputs[f]), own, {},
              execution());
    } catch (const Error& error) {
      const std::int64_t number = block.planned->features[f].number;
      if (number == absent) throw;
      throw Error(error.code(), "lookup " + std::to_string(number) +
                                    " of the graph, in a table of " + std::to_string(table.rows) +
                                    " x " + std::to_string(table.width) + ": " + error.what());
    }
  }
}

}  // namespace bagjit::python
