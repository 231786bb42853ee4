// Lookups without pooling in several tables, for TorchRec's EmbeddingCollection.
#include "bagjit/forward.hpp"
#include "runtime.hpp"
#include "tensors.hpp"

namespace bagjit::python {
namespace {

// Feature f looks up the next `lookups[f]` indices in the table `positions[f]`.
Tensor look_up_many(std::vector<Tensor>& weights, Tensor& indices, const Integers& positions,
                    const Integers& lookups) {
  std::vector<Table> tables;
  for (Tensor& weight : weights) tables.emplace_back(matrix_of(weight, "weight"));
  std::vector<Feature> features;
  for (const std::int64_t position : positions) features.push_back({.table = position});
  const Indices all = indices_of(indices, "indices");
  Tensor output = allocate({all.size, tables.at(0).weight.width}, ScalarType::Float);
  // Bags of one, with a batch size for each feature: the library takes the output as one row.
  forward(tables,
          {.indices = all,
           .bags = Bags::fixed(all.size, 1),
           .features = features,
           .batch_sizes = lookups},
          output_matrix(output, 2), {}, execution());
  return output;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def(
      "look_up_many(Tensor[] weights, Tensor indices, int[] positions, int[] lookups) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("look_up_many", BAGJIT_BOX(&look_up_many));
}

}  // namespace bagjit::python
