// The operators of LayerNorm, RMSNorm and the input block.
#include "bagjit/norm.hpp"

#include <algorithm>
#include <tuple>

#include "runtime.hpp"
#include "tensors.hpp"

namespace bagjit::python {
namespace {

// The gradients of the input, the weight and the bias. One that is not wanted is empty.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

Norm norm_of(std::int64_t kind, OptionalTensor& weight, OptionalTensor& bias, double eps) {
  return {.kind = static_cast<NormKind>(kind),
          .weight = vector_of(weight, "weight"),
          .bias = vector_of(bias, "bias"),
          .eps = eps};
}

Tensor allocate_gradient(const OptionalTensor& parameter, bool wanted) {
  return parameter && wanted ? allocate_like(*parameter) : allocate({0}, ScalarType::Float);
}

NormGradients views_of(const Tensor& grad_weight, const Tensor& grad_bias) {
  const auto view = [](const Tensor& gradient) {
    return gradient.numel() == 0 ? MutableVector{} : output_vector(gradient);
  };
  return {.weight = view(grad_weight), .bias = view(grad_bias)};
}

Tensor normalize(Tensor& input, std::int64_t row_dims, std::int64_t kind, OptionalTensor& weight,
                 OptionalTensor& bias, double eps) {
  Tensor output = allocate_like(input);
  norm_forward(matrix_of(input, "input", row_dims), norm_of(kind, weight, bias, eps),
               output_matrix(output, row_dims), execution());
  return output;
}

Gradients normalize_backward(Tensor& grad_output, Tensor& input, std::int64_t row_dims,
                             std::int64_t kind, OptionalTensor& weight, OptionalTensor& bias,
                             double eps, bool for_parameters) {
  const Tensor grad_input = allocate_like(input);
  const Tensor grad_weight = allocate_gradient(weight, for_parameters);
  const Tensor grad_bias = allocate_gradient(bias, for_parameters);
  norm_backward(matrix_of(input, "input", row_dims), norm_of(kind, weight, bias, eps),
                matrix_of(grad_output, "grad_output", row_dims),
                output_matrix(grad_input, row_dims), views_of(grad_weight, grad_bias), execution());
  return {grad_input, grad_weight, grad_bias};
}

std::vector<Embedding> embeddings_of(std::vector<Tensor>& tables, std::vector<Tensor>& indices) {
  if (tables.empty() || tables.size() != indices.size()) refuse("each table needs its indices");
  std::vector<Embedding> embeddings;
  embeddings.reserve(tables.size());
  for (std::size_t t = 0; t < tables.size(); ++t) {
    embeddings.push_back(
        {.table = matrix_of(tables[t], "weight"), .indices = indices_of(indices[t], "indices")});
  }
  return embeddings;
}

// A `kind` of -1 is no norm. The last four arguments are for the backward formula. The output's
// type is no argument, since PyTorch 2.10's AOTInductor would pass another one.
Tensor input_block(std::vector<Tensor>& tables, std::vector<Tensor>& indices, std::int64_t kind,
                   OptionalTensor& weight, OptionalTensor& bias, double eps,
                   const Integers& /*padding_indices*/, const Integers& /*routes*/,
                   const std::vector<bool>& /*scale_grad_by_freq*/,
                   const OptionalTensor& /*anchor*/) {
  const std::vector<Embedding> embeddings = embeddings_of(tables, indices);
  InputBlock block{.embeddings = embeddings};
  if (kind >= 0) block.norm = norm_of(kind, weight, bias, eps);

  Integers shape = indices[0].sizes().vec();
  shape.push_back(embeddings[0].table.width);
  const ScalarType first = tables[0].scalar_type();
  const auto is_alike = [first](const Tensor& table) { return table.scalar_type() == first; };
  Tensor output =
      allocate(shape, std::ranges::all_of(tables, is_alike) ? first : ScalarType::Float);
  input_block_forward(block, output_matrix(output), execution());
  return output;
}

// The first gradient is that of the sum of the embeddings, in fp32.
Gradients input_block_norm_backward(Tensor& grad_output, std::vector<Tensor>& tables,
                                    std::vector<Tensor>& indices, std::int64_t kind,
                                    OptionalTensor& weight, OptionalTensor& bias, double eps,
                                    bool for_parameters) {
  const std::vector<Embedding> embeddings = embeddings_of(tables, indices);
  const Tensor grad_sum = allocate(grad_output.sizes(), ScalarType::Float);
  const Tensor grad_weight = allocate_gradient(weight, for_parameters);
  const Tensor grad_bias = allocate_gradient(bias, for_parameters);
  input_block_backward({.embeddings = embeddings, .norm = norm_of(kind, weight, bias, eps)},
                       matrix_of(grad_output, "grad_output"),
                       {.sum = output_matrix(grad_sum), .norm = views_of(grad_weight, grad_bias)},
                       execution());
  return {grad_sum, grad_weight, grad_bias};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  // One kernel under two names: only `norm` has a backward formula, which slows every call.
  for (const std::string name : {"norm", "norm_forward"}) {
    library.def((name + "(Tensor input, int row_dims, int kind, Tensor? weight, Tensor? bias, "
                        "float eps) -> Tensor")
                    .c_str());
  }
  library.def(
      "norm_backward(Tensor grad_output, Tensor input, int row_dims, int kind, Tensor? weight, "
      "Tensor? bias, float eps, bool for_parameters) -> (Tensor, Tensor, Tensor)");
  library.def(
      "input_block(Tensor[] tables, Tensor[] indices, int kind, Tensor? weight, Tensor? bias, "
      "float eps, int[] padding_indices, int[] routes, "
      "bool[] scale_grad_by_freq, Tensor? anchor) -> Tensor");
  library.def(
      "input_block_backward(Tensor grad_output, Tensor[] tables, Tensor[] indices, int kind, "
      "Tensor? weight, Tensor? bias, float eps, bool for_parameters) -> (Tensor, Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("norm", BAGJIT_BOX(&normalize));
  library.impl("norm_forward", BAGJIT_BOX(&normalize));
  library.impl("norm_backward", BAGJIT_BOX(&normalize_backward));
  library.impl("input_block", BAGJIT_BOX(&input_block));
  library.impl("input_block_backward", BAGJIT_BOX(&input_block_norm_backward));
}

}  // namespace bagjit::python
