// The way in through the dispatcher, which compilers, profilers and modes see.
#include "backward.hpp"
#include "forward.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

std::vector<TensorReader> readers_of(const std::vector<OptionalTensor>& tensors) {
  std::vector<TensorReader> readers;
  readers.reserve(tensors.size());
  for (const OptionalTensor& tensor : tensors)
    readers.push_back(tensor ? TensorReader(*tensor, "a tensor") : TensorReader());
  return readers;
}

std::vector<Tensor> pool(const std::vector<Tensor>& tensors, const std::string& text) {
  const std::shared_ptr<const Plan> plan = plan_of(text);
  std::vector<TensorReader> readers = readers_of({tensors.begin(), tensors.end()});
  return Forward(*plan, readers, false).run();
}

// The gradients of the tensors at the `wanted` positions.
std::vector<Tensor> pool_backward(const std::vector<OptionalTensor>& tensors,
                                  const std::vector<OptionalTensor>& grads,
                                  const std::string& plans, const Integers& wanted) {
  std::vector<TensorReader> readers = readers_of(tensors);
  std::vector<TensorReader> grad_readers = readers_of(grads);
  std::vector<bool> needed(tensors.size());
  for (const std::int64_t position : wanted) needed.at(position) = true;
  const std::vector<OptionalTensor> found =
      Backward(plans, readers, grad_readers).gradients(needed, [](const auto& work) { work(); });
  std::vector<Tensor> results;
  for (const std::int64_t position : wanted) {
    const OptionalTensor& gradient = found[position];
    if (!gradient) refuse("no gradient reaches tensors[" + std::to_string(position) + "]");
    results.push_back(*gradient);
  }
  return results;
}

void renorm_rows(const Tensor& weight, Tensor& indices, OptionalTensor& bags, std::int64_t form,
                 double max_norm, double norm_type) {
  const Lookups lookups{.indices = indices_of(indices, "indices"),
                        .bags = bags_of(bags, form).value_or(Bags{}),
                        .pooling = bags ? Pooling::sum : Pooling::none};
  WritableTable table(weight);
  renorm(table.matrix(), lookups, {.max_norm = max_norm, .norm_type = norm_type}, execution());
  table.commit();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("pool(Tensor[] tensors, str plan) -> Tensor[]");
  // The same with no formula for backward, which would cost each call some Python.
  library.def("pool_forward(Tensor[] tensors, str plan) -> Tensor[]");
  library.def(
      "pool_backward(Tensor?[] tensors, Tensor?[] grads, str plans, int[] wanted) -> Tensor[]");
  library.def(
      "renorm_(Tensor(a!) weight, Tensor indices, Tensor? bags, int form, float max_norm, "
      "float norm_type) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("pool", BAGJIT_BOX(&pool));
  library.impl("pool_forward", BAGJIT_BOX(&pool));
  library.impl("pool_backward", BAGJIT_BOX(&pool_backward));
  library.impl("renorm_", BAGJIT_BOX(&renorm_rows));
}

}  // namespace bagjit::python
