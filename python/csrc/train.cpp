// The fused optimizers' operators.
#include "bagjit/train.hpp"

#include <tuple>

#include "batches.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

Rule rule_named(const std::string& wanted) {
  for (int code = 0; code <= static_cast<int>(Rule::lars); ++code) {
    if (wanted == name(static_cast<Rule>(code))) return static_cast<Rule>(code);
  }
  refuse("rule = " + wanted + ": is not an optimizer");
}

// The state's version, and the floats in each moment.
std::tuple<std::int64_t, std::int64_t, std::int64_t> state_layout(const std::string& rule,
                                                                  std::int64_t rows,
                                                                  std::int64_t width) {
  const StateSize size = state_size(rule_named(rule), rows, width);
  return {state_version, size.first_moment, size.second_moment};
}

std::span<float> moment_of(const OptionalTensor& moment, const char* name) {
  return moment ? elements_of<float>(*moment, ScalarType::Float, name) : std::span<float>{};
}

std::int64_t* steps_of(const Tensor& step) {
  if (step.numel() != 1) refuse("step: must hold one number");
  return elements_of<std::int64_t>(step, ScalarType::Long, "step").data();
}

void train(const std::vector<Tensor>& weights, const std::vector<OptionalTensor>& first_moments,
           const std::vector<OptionalTensor>& second_moments, const std::vector<Tensor>& steps,
           const Integers& ids, const Integers& first_rows, std::vector<OptionalTensor>& arrays,
           const Integers& layouts, const std::string& rule, double lr, double eps, double beta1,
           double beta2, double eta, double momentum, double weight_decay, bool decoupled,
           std::optional<double> clip, double grad_scale, std::optional<double> max_row_norm,
           bool stochastic, std::int64_t seed) {
  std::vector<WritableTable> writable(weights.begin(), weights.end());
  std::vector<TrainedTable> tables;
  tables.reserve(weights.size());
  for (std::size_t t = 0; t < weights.size(); ++t) {
    tables.push_back({.weight = writable[t].matrix(),
                      .first_moment = moment_of(first_moments.at(t), "first_moment"),
                      .second_moment = moment_of(second_moments.at(t), "second_moment"),
                      .steps = steps_of(steps.at(t)),
                      .id = ids.at(t),
                      .first_row = first_rows.at(t)});
  }
  const Optimizer optimizer{.rule = rule_named(rule),
                            .lr = lr,
                            .eps = eps,
                            .beta1 = beta1,
                            .beta2 = beta2,
                            .eta = eta,
                            .momentum = momentum,
                            .weight_decay = weight_decay,
                            .decay = decoupled ? Decay::decoupled : Decay::l2,
                            .clip = clip,
                            .grad_scale = grad_scale,
                            .max_row_norm = max_row_norm,
                            .rounding = stochastic ? Rounding::stochastic : Rounding::nearest,
                            .seed = static_cast<std::uint64_t>(seed)};
  train_step(tables, Batches(arrays, layouts).all(), optimizer, execution());
  for (WritableTable& table : writable) table.commit();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("state_layout(str rule, int rows, int width) -> (int, int, int)");
  library.def(
      "train_step(Tensor(a!)[] weights, Tensor(b!)?[] first_moments, Tensor(c!)?[] second_moments, "
      "Tensor(d!)[] steps, int[] ids, int[] first_rows, Tensor?[] arrays, int[] layouts, str rule, "
      "float lr, float eps, float beta1, float beta2, float eta, float momentum, "
      "float weight_decay, bool decoupled, float? clip, float grad_scale, float? max_row_norm, "
      "bool stochastic, int seed) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeExplicitAutograd, library) {
  library.impl("state_layout", BAGJIT_BOX(&state_layout));
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) { library.impl("train_step", BAGJIT_BOX(&train)); }

}  // namespace bagjit::python
