// The gradient operators.
#include "bagjit/backward.hpp"

#include <algorithm>
#include <tuple>

#include "batches.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

Tensor dense_gradient(std::vector<OptionalTensor>& arrays, const Integers& layouts,
                      std::int64_t rows, std::int64_t width, ScalarType type, bool by_freq) {
  Tensor gradient = allocate({rows, width}, type);
  const MutableMatrix matrix = output_matrix(gradient);
  backward({&matrix, 1}, Batches(arrays, layouts).all(), {.scale_grad_by_freq = by_freq},
           execution());
  return gradient;
}

// Rows, values, and how many of each are in use.
std::tuple<Tensor, Tensor, std::int64_t> sparse_gradient(std::vector<OptionalTensor>& arrays,
                                                         const Integers& layouts, std::int64_t rows,
                                                         std::int64_t width, ScalarType type,
                                                         bool by_freq) {
  const Batches batches(arrays, layouts);
  std::int64_t lookups = 0;
  for (const Batch& batch : batches.all()) lookups += batch.lookups.indices.size;
  const std::int64_t room = std::min(lookups, rows);

  const Tensor distinct = allocate({room}, ScalarType::Long);
  const Tensor values = allocate({room, width}, type);
  SparseGradient gradient{.table_rows = rows,
                          .rows = elements_of<std::int64_t>(distinct, ScalarType::Long, "rows"),
                          .values = output_matrix(values)};
  sparse_backward({&gradient, 1}, batches.all(), {.scale_grad_by_freq = by_freq}, execution());
  return {distinct, values, gradient.count};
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
      "dense_gradient(Tensor?[] arrays, SymInt[] layouts, SymInt rows, SymInt width, "
      "ScalarType dtype, bool scale_grad_by_freq) -> Tensor");
  library.def(
      "sparse_gradient(Tensor?[] arrays, int[] layouts, int rows, int width, ScalarType dtype, "
      "bool scale_grad_by_freq) -> (Tensor, Tensor, int)");
  library.def(
      "sample_weights_gradient(Tensor[] weights, Tensor?[] arrays, SymInt[] layouts) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("dense_gradient", BAGJIT_BOX(&dense_gradient));
  library.impl("sample_weights_gradient", BAGJIT_BOX(&sample_weights_gradient));
  library.impl("sparse_gradient", BAGJIT_BOX(&sparse_gradient));
}

}  // namespace bagjit::python
