#include "pool_many.hpp"

#include <algorithm>
#include <string>
#include <unordered_map>

#include "../batches.hpp"
#include "../module_layout.hpp"
#include "../prepared.hpp"
#include "../runtime.hpp"
#include "index_arrays.hpp"

namespace bagjit::python {
namespace {

using Block = LookupPlan::Block;
using Lookup = LookupPlan::Lookup;
constexpr std::int64_t absent = LookupPlan::absent;

// Past this many, a thread forgets its plans and starts again.
constexpr std::size_t most_plans = 256;

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
};

const LookupPlan& decoded(std::string_view text) {
  thread_local std::unordered_map<std::string, LookupPlan, TextHash, std::equal_to<>> known;
  if (const auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() == most_plans) known.clear();
  return known.emplace(text, LookupPlan(text)).first->second;
}

Table table_of(const Lookup& lookup, TensorList& tensors) {
  if (lookup.format == absent) return tensors.table(lookup.table);
  const Packing packing = lookup.layout == absent ? Packing(lookup.format)
                                                  : packing_in(tensors.memory(lookup.layout),
                                                               lookup.format, lookup.width);
  Table table = tensors.packed_table(lookup.table, packing, lookup.width);
  if (lookup.row_map != absent) table.row_map = tensors.row_map(lookup.row_map);
  return table;
}

FeatureInput input_of(const Lookup& lookup, TensorList& tensors, const IndexArrays& arrays) {
  const IndexArray& indices = arrays.at(lookup.indices);
  FeatureInput input{.indices = indices.values};
  if (static_cast<Pooling>(lookup.pooling) == Pooling::none) {
    input.bags = Bags::fixed(indices.values.size, 1);
  } else if (lookup.bags != absent) {
    input.bags = {static_cast<Bags::Form>(lookup.form), arrays.at(lookup.bags).values};
  } else if (indices.dims == 2) {
    input.bags = Bags::fixed(indices.rows, indices.columns);
  }
  if (lookup.sample_weights != absent)
    input.sample_weights = tensors.sample_weights(lookup.sample_weights);
  return input;
}

// One block's views of a call's tensors.
class BlockCall {
 public:
  BlockCall(const LookupPlan& plan, const Block& block, TensorList& tensors,
            const IndexArrays& arrays)
      : block_(&block), is_alone_(plan.blocks.size() == 1 && block.lookups.size() == 1) {
    tables_.reserve(block.lookups.size());
    features_.reserve(block.lookups.size());
    inputs_.reserve(block.lookups.size());
    std::int64_t width = 0;
    for (const Lookup& lookup : block.lookups) {
      features_.push_back({std::ssize(tables_), static_cast<Pooling>(lookup.pooling),
                           padding_of(lookup.padding_idx), lookup.sample_weights != absent});
      tables_.push_back(table_of(lookup, tensors));
      inputs_.push_back(input_of(lookup, tensors, arrays));
      width += tables_.back().weight.width;
    }
    const std::int64_t first = block.lookups.front().indices;
    const IndexArray& indices = arrays.at(first);
    if (features_.front().pooling != Pooling::none) {
      shape_ = {bag_count(inputs_.front().bags), width};
      require_within_limit(shape_[0], "bags");
    } else if (indices.dims == 1) {
      shape_ = {indices.rows, width};
    } else if (indices.dims == 2) {
      shape_ = {indices.rows, indices.columns, width};
    } else {
      shape_ = tensors.memory(plan.arrays.at(first).tensor).sizes.vec();
      shape_.push_back(width);
    }
  }

  // Appends the output, and then any winners.
  void run(std::vector<Tensor>& results) const {
    const MutableMatrix output =
        output_matrix(results.emplace_back(allocate(shape_, block_->type)));
    ForwardOptions options;
    if (block_->keeps_winners) {
      const Tensor& winners = results.emplace_back(allocate(shape_, ScalarType::Int));
      options.winners = elements_of<std::int32_t>(winners, ScalarType::Int, "winners");
      std::ranges::fill(options.winners, -1);
    }
    if (tables_.size() == 1) {
      run_one(0, output, options);
      return;
    }
    try {
      run_prepared(tables_, features_, {.by_feature = inputs_}, false, output, options);
    } catch (const Error&) {
      // The lookup at fault gives the error that it gives in eager mode.
      for (std::size_t i = 0; i < tables_.size(); ++i) {
        MutableMatrix own = output;
        own.width = tables_[i].weight.width;
        run_one(i, own, {});
      }
      throw;
    }
  }

 private:
  void run_one(std::size_t i, const MutableMatrix& output, const ForwardOptions& options) const {
    const FeatureInput& input = inputs_[i];
    const Lookups lookups{input.indices, input.bags, features_[i].pooling, input.sample_weights,
                          features_[i].padding_idx};
    try {
      forward(tables_[i], lookups, output, options, execution());
    } catch (const Error& error) {
      if (is_alone_) throw;
      const Matrix& table = tables_[i].weight;
      throw Error(error.code(), "lookup " + std::to_string(block_->lookups[i].number) +
                                    " of the graph, in a table of " + std::to_string(table.rows) +
                                    " x " + std::to_string(table.width) + ": " + error.what());
    }
  }

  const Block* block_;
  bool is_alone_;
  std::vector<Table> tables_;
  std::vector<Feature> features_;
  std::vector<FeatureInput> inputs_;
  Integers shape_;
};

}  // namespace

std::vector<Tensor> pool_many(TensorList& tensors, std::string_view plan) {
  const LookupPlan& lookups = decoded(plan);
  const IndexArrays arrays(lookups.arrays, tensors);
  std::vector<BlockCall> calls;
  calls.reserve(lookups.blocks.size());
  for (const Block& block : lookups.blocks) calls.emplace_back(lookups, block, tensors, arrays);
  std::vector<Tensor> results;
  tensors.run([&] {
    for (const BlockCall& call : calls) call.run(results);
  });
  return results;
}

}  // namespace bagjit::python
