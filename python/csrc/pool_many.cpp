// The operator that stands for a graph's independent lookups.
#include <algorithm>
#include <string>
#include <unordered_map>

#include "bagjit/prepared.hpp"
#include "batches.hpp"
#include "index_arrays.hpp"
#include "lookup_plan.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

using Tensors = std::vector<Tensor>;
using Block = LookupPlan::Block;
using Lookup = LookupPlan::Lookup;
constexpr std::int64_t absent = LookupPlan::absent;

// What a thread keeps. Past these, it starts again.
constexpr std::size_t most_plans = 256;
constexpr std::size_t most_models_of_a_plan = 16;

bool same(const Table& a, const Table& b) {
  const auto fields = [](const Table& table) {
    const Matrix& m = table.weight;
    const auto map = table.row_map.value_or(std::span<const std::int32_t>{});
    return std::tuple(m.data, m.format, m.rows, m.width, m.stride_bytes, map.data(), map.size());
  };
  return fields(a) == fields(b);
}

bool same(const Signature& a, const Signature& b) {
  return a.index_type == b.index_type && a.bags_type == b.bags_type &&
         a.sample_weights == b.sample_weights;
}

// It runs only when a call brings the same memory again, so it never reads a table that is gone.
struct Prepared {
  std::vector<Table> tables;
  Signature signature;
  PreparedForward forward;
};

struct KnownPlan {
  explicit KnownPlan(std::string_view text) : plan(text), by_block(plan.blocks.size()) {}

  LookupPlan plan;
  std::vector<std::vector<Prepared>> by_block;  // models of one class share their graph
};

KnownPlan& known_plan(const std::string& text) {
  thread_local std::unordered_map<std::string, KnownPlan> known;
  if (const auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() == most_plans) known.clear();
  return known.try_emplace(text, text).first->second;
}

Feature feature_of(const Lookup& lookup, std::int64_t table) {
  return {table, static_cast<Pooling>(lookup.pooling), padding_of(lookup.padding_idx)};
}

// One block's views of a call's tensors.
class BlockCall {
 public:
  BlockCall(const LookupPlan& plan, const Block& block, Tensors& tensors, const IndexArrays& arrays)
      : block_(block), is_alone_(plan.blocks.size() == 1 && block.lookups.size() == 1) {
    tables_.reserve(block.lookups.size());
    inputs_.reserve(block.lookups.size());
    std::int64_t width = 0;
    for (const Lookup& lookup : block.lookups) {
      tables_.push_back(table_of(lookup, tensors));
      inputs_.push_back(input_of(lookup, tensors, arrays));
      width += tables_.back().weight.width;
    }
    const Lookup& first = block.lookups.front();
    const IndexArray& indices = arrays.at(first.indices);
    if (static_cast<Pooling>(first.pooling) != Pooling::none) {
      shape_ = {bag_count(inputs_.front().bags), width};
    } else if (indices.dims == 1) {
      shape_ = {indices.rows, width};
    } else if (indices.dims == 2) {
      shape_ = {indices.rows, indices.columns, width};
    } else {
      shape_ = tensors.at(plan.arrays.at(first.indices).tensor).sizes().vec();
      shape_.push_back(width);
    }
  }

  // Appends the output, and then any winners.
  void run(std::vector<Prepared>& prepared, Tensors& results) const {
    const MutableMatrix output = output_matrix(results.emplace_back(allocate(shape_, block_.type)));
    ForwardOptions options;
    if (block_.keeps_winners) {
      const Tensor& winners = results.emplace_back(allocate(shape_, ScalarType::Int));
      options.winners = elements_of<std::int32_t>(winners, ScalarType::Int, "winners");
      std::ranges::fill(options.winners, -1);
    }
    if (tables_.size() == 1) return run_one(0, output, options);
    try {
      prepare(prepared, output.format).run({.by_feature = inputs_}, output, options);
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
  static Table table_of(const Lookup& lookup, Tensors& tensors) {
    Tensor& weight = tensors.at(lookup.table);
    Table table = lookup.format == absent ? matrix_of(weight, "weight")
                                          : packed_matrix_of(weight, lookup.format, lookup.width);
    if (lookup.row_map != absent) table.row_map = int32s_of(tensors.at(lookup.row_map), "row_map");
    return table;
  }

  static FeatureInput input_of(const Lookup& lookup, Tensors& tensors, const IndexArrays& arrays) {
    const IndexArray& indices = arrays.at(lookup.indices);
    FeatureInput input{.indices = indices.values};
    if (static_cast<Pooling>(lookup.pooling) == Pooling::none) {
      input.bags = Bags::fixed(indices.values.size, 1);
    } else if (lookup.bags != absent) {
      input.bags = {static_cast<Bags::Form>(lookup.form), arrays.at(lookup.bags).values};
    } else if (indices.dims == 2) {
      input.bags = Bags::fixed(indices.rows, indices.columns);
    }
    if (lookup.sample_weights != absent) {
      OptionalTensor weights = tensors.at(lookup.sample_weights);
      input.sample_weights = vector_of(weights, "per_sample_weights");
      tensors[lookup.sample_weights] = *weights;  // it may be a copy
    }
    return input;
  }

  void run_one(std::size_t i, const MutableMatrix& output, const ForwardOptions& options) const {
    const Lookup& lookup = block_.lookups[i];
    const Feature feature = feature_of(lookup, 0);
    const auto& [indices, bags, weights] = inputs_[i];
    try {
      forward(tables_[i], {indices, bags, feature.pooling, weights, feature.padding_idx}, output,
              options, execution());
    } catch (const Error& error) {
      if (is_alone_) throw;
      const Matrix& table = tables_[i].weight;
      throw Error(error.code(), "lookup " + std::to_string(lookup.number) +
                                    " of the graph, in a table of " + std::to_string(table.rows) +
                                    " x " + std::to_string(table.width) + ": " + error.what());
    }
  }

  const PreparedForward& prepare(std::vector<Prepared>& known, Format output) const {
    Signature signature{.output = output,
                        .index_type = inputs_.front().indices.type,
                        .winners = block_.keeps_winners};
    for (const FeatureInput& input : inputs_) {
      if (input.bags.form != Bags::Form::fixed) signature.bags_type = input.bags.values.type;
      if (input.sample_weights.data != nullptr)
        signature.sample_weights = input.sample_weights.format;
    }
    for (const Prepared& each : known) {
      if (std::ranges::equal(each.tables, tables_, [](auto& a, auto& b) { return same(a, b); }) &&
          same(each.signature, signature)) {
        return each.forward;
      }
    }

    std::vector<Feature> features;
    for (const Lookup& lookup : block_.lookups) {
      features.push_back(feature_of(lookup, std::ssize(features)));
      features.back().weighted = lookup.sample_weights != absent;
    }
    if (known.size() == most_models_of_a_plan) known.clear();
    const Execution on_this_thread{.executor = execution().executor};
    known.push_back({tables_, signature, {tables_, features, signature, on_this_thread}});
    return known.back().forward;
  }

  const Block& block_;
  bool is_alone_;
  std::vector<Table> tables_;
  std::vector<FeatureInput> inputs_;
  Integers shape_;
};

Tensors pool_many(Tensors& tensors, const std::string& text) {
  auto& [plan, by_block] = known_plan(text);
  const IndexArrays arrays(plan.arrays, tensors);
  Tensors results;
  for (std::size_t i = 0; i < plan.blocks.size(); ++i)
    BlockCall(plan, plan.blocks[i], tensors, arrays).run(by_block[i], results);
  return results;
}

}  // namespace

// A formula for backward costs each call some Python, and a compiled graph has no use for one.
STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("pool_many(Tensor[] tensors, str plan) -> Tensor[]");
  library.def("pool_many_with_gradients(Tensor[] tensors, str plan) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("pool_many", BAGJIT_BOX(&pool_many));
  library.impl("pool_many_with_gradients", BAGJIT_BOX(&pool_many));
}

}  // namespace bagjit::python
