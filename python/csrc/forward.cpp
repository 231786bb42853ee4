// The lookup operators.
#include "bagjit/forward.hpp"

#include <tuple>

#include "batches.hpp"
#include "module_layout.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

std::tuple<Tensor, Tensor> forward_with_winners(std::span<const Table> tables,
                                                const Lookups& lookups, const Tensor& output,
                                                bool keep_winners) {
  const Tensor winners =
      keep_winners ? allocate(output.sizes(), ScalarType::Int) : allocate({0}, ScalarType::Int);
  const auto positions = elements_of<std::int32_t>(winners, ScalarType::Int, "winners");
  // Other poolings leave their columns as they were, and an operator's result must be defined.
  if (!lookups.features.empty()) std::ranges::fill(positions, -1);
  forward(tables, lookups, output_matrix(output), {.winners = positions}, execution());
  return {output, winners};
}

// One float table, for an eager call that a profiler or a mode must see.
template <bool keep_winners>
auto pool_one(Tensor& weight, Tensor& indices, std::int64_t packed, OptionalTensor& bags,
              OptionalTensor& sample_weights) {
  const Table table = matrix_of(weight, "weight");
  const Settings settings = Settings::unpacked(packed);
  Lookups lookups = lookups_of(indices, bags, sample_weights, settings.form);
  set_feature(lookups, {0, settings.pooling, settings.padding_idx, table.weight.width});
  const bool has_bags = bags ? indices.dim() == 1 && bags->dim() == 1 : indices.dim() == 2;
  if (weight.dim() != 2 || (lookups.pooling != Pooling::none && !has_bags)) {
    refuse("weight, indices or bags has the wrong number of dimensions");
  }
  Tensor output =
      allocate_output(indices.sizes(), lookups, table.weight.width, weight.scalar_type());
  if constexpr (keep_winners) {
    return forward_with_winners({&table, 1}, lookups, output, true);
  } else {
    forward(table, lookups, output_matrix(output), {}, execution());
    return output;
  }
}

// `packing` is empty, or holds each table's code (-1 for a float table) and width. `companions`
// then holds each table's row map and layout, where it has them.
std::vector<Table> tables_of(std::vector<Tensor>& weights, const Integers& packing,
                             std::vector<OptionalTensor>& companions) {
  std::vector<Table> tables;
  for (std::size_t t = 0; t < weights.size(); ++t) {
    if (packing.empty() || packing.at(2 * t) < 0) {
      tables.emplace_back(matrix_of(weights[t], "weight"));
      continue;
    }
    const OptionalTensor given =
        companions.size() == packing.size() ? companions[2 * t + 1] : std::nullopt;
    const std::optional<Values> layout = given ? values_of(given->get(), "layout") : std::nullopt;
    if (!layout) refuse("a quantized table's lookup lacks its layout: capture the model again");
    const std::int64_t width = packing[2 * t + 1];
    Table& table = tables.emplace_back(
        packed_table_of(weights[t], packing_in(layout->memory, packing[2 * t], width), width));
    if (OptionalTensor& map = companions[2 * t]) table.row_map = int32s_of(*map, "row_map");
  }
  return tables;
}

// The last three arguments are for the backward formula in bagjit/_operations/_autograd.py.
std::tuple<Tensor, Tensor> pool(std::vector<Tensor>& weights, Tensor& indices, OptionalTensor& bags,
                                OptionalTensor& sample_weights, std::int64_t form,
                                const Integers& feature_integers, const Integers& packing,
                                std::vector<OptionalTensor>& companions, ScalarType type,
                                bool keep_winners, const Integers& /*routes*/,
                                bool /*scale_grad_by_freq*/, const OptionalTensor& /*anchor*/) {
  std::vector<FeatureCode> codes = feature_codes(feature_integers);
  for (FeatureCode& code : codes) {
    code.whole_values = !packing.empty() && static_cast<Pooling>(code.pooling) == Pooling::sum &&
                        is_unpooled(packing.at(2 * code.table));
  }
  Lookups lookups = lookups_of(indices, bags, sample_weights, form);
  const std::vector<Feature> features = set_features(lookups, codes);
  std::int64_t width = 0;
  for (const FeatureCode& code : codes) width += code.width;
  return forward_with_winners(tables_of(weights, packing, companions), lookups,
                              allocate_output(indices.sizes(), lookups, width, type), keep_winners);
}

void renorm_rows(const Tensor& weight, Tensor& indices, OptionalTensor& bags, std::int64_t form,
                 double max_norm, double norm_type) {
  OptionalTensor no_weights;
  Lookups lookups = lookups_of(indices, bags, no_weights, form);
  if (!bags) lookups.pooling = Pooling::none;
  WritableTable table(weight);
  renorm(table.matrix(), lookups, {.max_norm = max_norm, .norm_type = norm_type}, execution());
  table.commit();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def(
      "pool_one(Tensor weight, Tensor indices, int settings, Tensor? bags, Tensor? "
      "sample_weights=None) -> Tensor");
  library.def(
      "pool_one_with_winners(Tensor weight, Tensor indices, int settings, Tensor? bags, Tensor? "
      "sample_weights=None) -> (Tensor, Tensor)");
  library.def(
      "pool(Tensor[] weights, Tensor indices, Tensor? bags, Tensor? sample_weights, int form, "
      "SymInt[] features, int[] packing, Tensor?[] companions, ScalarType dtype, bool "
      "keep_winners, "
      "int[] routes, bool scale_grad_by_freq, Tensor? anchor) -> (Tensor, Tensor)");
  library.def(
      "renorm_(Tensor(a!) weight, Tensor indices, Tensor? bags, int form, float max_norm, "
      "float norm_type) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("pool_one", BAGJIT_BOX(&pool_one<false>));
  library.impl("pool_one_with_winners", BAGJIT_BOX(&pool_one<true>));
  library.impl("pool", BAGJIT_BOX(&pool));
  library.impl("renorm_", BAGJIT_BOX(&renorm_rows));
}

}  // namespace bagjit::python
