// The gradient operators.
#include "bagjit/backward.hpp"

#include <algorithm>
#include <tuple>

#include "batches.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

using Tensors = std::vector<Tensor>;

// `shapes` holds each table's rows and width.
Tensors dense_gradients(std::vector<OptionalTensor>& arrays, const Integers& layouts,
                        const Integers& shapes, ScalarType type, bool by_freq) {
  Tensors gradients;
  std::vector<MutableMatrix> matrices;
  for (std::size_t t = 0; t < shapes.size() / 2; ++t) {
    gradients.push_back(allocate({shapes[2 * t], shapes[2 * t + 1]}, type));
    matrices.push_back(output_matrix(gradients.back()));
  }
  backward(matrices, Batches(arrays, layouts).all(), {.scale_grad_by_freq = by_freq}, execution());
  return gradients;
}

// Each table's rows, its values, and how many of both are in use.
std::tuple<Tensors, Tensors, Integers> sparse_gradients(std::vector<OptionalTensor>& arrays,
                                                        const Integers& layouts,
                                                        const Integers& shapes, ScalarType type,
                                                        bool by_freq) {
  // A table needs room for its own lookups only.
  const Batches batches(arrays, layouts, Batches::Features::apart);
  Integers lookups(shapes.size() / 2);
  for (const Batch& batch : batches.all()) {
    lookups.at(batch.lookups.table) += batch.lookups.indices.size;
  }

  Tensors distinct;
  Tensors values;
  std::vector<SparseGradient> gradients;
  for (std::size_t t = 0; t < lookups.size(); ++t) {
    const std::int64_t rows = shapes[2 * t];
    const std::int64_t room = std::min(lookups[t], rows);
    distinct.push_back(allocate({room}, ScalarType::Long));
    values.push_back(allocate({room, shapes[2 * t + 1]}, type));
    gradients.push_back({.table_rows = rows,
                         .rows = elements_of<std::int64_t>(distinct[t], ScalarType::Long, "rows"),
                         .values = output_matrix(values[t])});
  }
  sparse_backward(gradients, batches.all(), {.scale_grad_by_freq = by_freq}, execution());
  Integers counts(gradients.size());
  std::ranges::transform(gradients, counts.begin(), &SparseGradient::count);
  return {distinct, values, counts};
}

Tensor sample_weights_gradient(std::vector<Tensor>& weights, std::vector<OptionalTensor>& arrays,
                               const Integers& layouts) {
  const Batches batches(arrays, layouts);
  const OptionalTensor& sample_weights = arrays.at(2);
  if (batches.all().size() != 1 || !sample_weights) refuse("needs one batch with sample weights");
  std::vector<Matrix> tables;
  tables.reserve(weights.size());
  for (Tensor& weight : weights) tables.push_back(matrix_of(weight, "weight"));

  Tensor gradient = allocate_like(*sample_weights);
  sample_weights_backward(tables, batches.all()[0], output_vector(gradient), execution());
  return gradient;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def(
      "dense_gradients(Tensor?[] arrays, SymInt[] layouts, SymInt[] shapes, ScalarType dtype, "
      "bool scale_grad_by_freq) -> Tensor[]");
  library.def(
      "sparse_gradients(Tensor?[] arrays, int[] layouts, int[] shapes, ScalarType dtype, "
      "bool scale_grad_by_freq) -> (Tensor[], Tensor[], int[])");
  library.def(
      "sample_weights_gradient(Tensor[] weights, Tensor?[] arrays, SymInt[] layouts) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("dense_gradients", BAGJIT_BOX(&dense_gradients));
  library.impl("sample_weights_gradient", BAGJIT_BOX(&sample_weights_gradient));
  library.impl("sparse_gradients", BAGJIT_BOX(&sparse_gradients));
}

}  // namespace bagjit::python
