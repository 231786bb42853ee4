// Backward of a lookup in one table.
#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "../batches.hpp"
#include "../runtime.hpp"
#include "calls.hpp"
#include "settings.hpp"

namespace bagjit::python {
namespace {

// The start of a matrix's memory, as a tensor that is no view.
Tensor start_of(const Tensor& matrix, std::int64_t rows, std::int64_t width) {
  if (matrix.size(0) == rows && matrix.size(1) == width) return matrix;
  const std::array sizes{rows, width};
  const std::array<std::int64_t, 2> strides{std::max<std::int64_t>(width, 1), 1};
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(matrix.get(), 2, sizes.data(), strides.data(), 0, &handle));
  return Tensor(handle);
}

Tensor coalesced(Shape shape, const Tensor& rows, const Tensor& values) {
  using torch::stable::detail::from;
  std::array stack{from(std::int64_t{1}),
                   from(std::int64_t{1}),
                   from(shape),
                   from(rows),
                   from(values),
                   from(std::optional(values.scalar_type())),
                   from(std::optional(torch::headeronly::Layout::Sparse)),
                   from(std::optional(values.device())),
                   from(std::nullopt),
                   from(std::optional(true))};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_sparse_coo_tensor_with_dims_and_tensors", "",
                                               stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

Tensor sparse_gradient(const Operand& table, const Batch& batch, const BackwardOptions& options) {
  const std::array shape{table.sizes()[0], table.sizes()[1]};
  const std::int64_t room = std::min(batch.lookups.indices.size, shape[0]);
  const Tensor rows = allocate({1, room}, ScalarType::Long);
  const Tensor values = allocate({room, shape[1]}, table.type());
  SparseGradient gradient{.table_rows = shape[0],
                          .rows = elements_of<std::int64_t>(rows, ScalarType::Long, "rows"),
                          .values = output_matrix(values)};
  without_gil([&] { sparse_backward(gradient, batch, options, execution()); });
  return coalesced(shape, start_of(rows, 1, gradient.count),
                   start_of(values, gradient.count, shape[1]));
}

Tensor dense_gradient(const Operand& table, const Batch& batch, const BackwardOptions& options) {
  Tensor gradient = allocate(table.sizes(), table.type());
  const MutableMatrix matrix = output_matrix(gradient);
  without_gil([&] { backward(matrix, batch, options, execution()); });
  return gradient;
}

}  // namespace

Object table_gradient(Arguments arguments) {
  const auto [weight, grad_output, indices, bags, weights, winners, packed, sparse, by_freq] =
      unpack<9>(arguments);
  Operand table;
  Operand incoming;
  Operand won;
  Arrays arrays;
  const std::optional<std::int64_t> word = integer_of(packed);
  if (!word || !table.read(weight) || table.dims() != 2 || !incoming.read(grad_output) ||
      !won.read_optional(winners) || !arrays.read(indices, bags, weights)) {
    return nullptr;
  }
  const Settings settings = Settings::unpacked(*word);
  const bool pools = settings.pooling != static_cast<std::int64_t>(Pooling::none);
  const std::optional<FeatureInput> input =
      pools ? arrays.in_bags(static_cast<Bags::Form>(settings.form)) : arrays.one_each();
  if (!input) return nullptr;
  Batch batch{.lookups = {.indices = input->indices,
                          .bags = input->bags,
                          .sample_weights = input->sample_weights},
              .grad_output = incoming.matrix()};
  set_feature(batch.lookups, {0, settings.pooling, settings.padding_idx, table.sizes()[1]});
  if (won) batch.winners = won.int32s();
  const BackwardOptions options{.scale_grad_by_freq = is_true(by_freq)};
  return to_python(is_true(sparse) ? sparse_gradient(table, batch, options)
                                   : dense_gradient(table, batch, options));
}

}  // namespace bagjit::python
