#include "ops/optimizer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "formulas/formulas.hpp"
#include "formulas/rules.hpp"
#include "formulas/stochastic.hpp"
#include "kernel/hash.hpp"
#include "plan/checks.hpp"

namespace bagjit {
namespace {

namespace formula = train_formula;

void check_own_settings(const Optimizer& o) {
  const auto allow = [&](const char* setting, double value, std::initializer_list<Rule> rules) {
    require_not_negative(setting, value);
    if (value == 0 || std::ranges::count(rules, o.rule) != 0) return;
    fail(ErrorCode::invalid_argument, "%s = %g: must not be set, since %s has no such setting",
         setting, value, name(o.rule));
  };
  using enum Rule;
  allow("dampening", o.dampening, {momentum_sgd});
  allow("nesterov", o.nesterov ? 1 : 0, {momentum_sgd});
  allow("eps_before_correction", o.eps_before_correction ? 1 : 0,
        {adam, partial_rowwise_adam, lamb, partial_rowwise_lamb});
  allow("initial_accumulator_value", o.initial_accumulator_value, {adagrad, rowwise_adagrad, ftrl});
  allow("lr_decay", o.lr_decay, {adagrad, rowwise_adagrad});
  allow("l1", o.l1, {ftrl});
  allow("l2", o.l2, {ftrl});
  if (o.nesterov && o.dampening != 0)
    fail(ErrorCode::invalid_argument, "dampening = %g: must be 0 with nesterov", o.dampening);
  if (o.rule == ftrl && o.weight_decay != 0 && o.decay == Decay::decoupled) {
    fail(ErrorCode::invalid_argument, "decay: must not be decoupled, since ftrl has its own l2");
  }
}

}  // namespace

void require_rule(Rule rule) {
  if (!known(rule))
    fail(ErrorCode::invalid_argument, "rule = %d: must be a Rule", static_cast<int>(rule));
}

void check(const Optimizer& optimizer) {
  require_rule(optimizer.rule);
  if (optimizer.decay > Decay::decoupled || optimizer.rounding > Rounding::nearest) {
    fail(ErrorCode::invalid_argument, "decay = %d, rounding = %d: must be a Decay and a Rounding",
         static_cast<int>(optimizer.decay), static_cast<int>(optimizer.rounding));
  }
  check_own_settings(optimizer);
  require_not_negative("lr", optimizer.lr);
  require_not_negative("eps", optimizer.eps);
  require_not_negative("eta", optimizer.eta);
  require_not_negative("momentum", optimizer.momentum);
  require_not_negative("weight_decay", optimizer.weight_decay);
  require_not_negative("grad_scale", optimizer.grad_scale);
  require_not_negative("clip", optimizer.clip.value_or(0));
  require_not_negative("max_row_norm", optimizer.max_row_norm.value_or(0));
  for (const auto& [name, beta] :
       {std::pair("beta1", optimizer.beta1), {"beta2", optimizer.beta2}}) {
    if (beta >= 0 && beta < 1) continue;
    fail(ErrorCode::invalid_argument, "%s = %g: must be in [0, 1)", name, beta);
  }
}

std::uint8_t options_of(const Optimizer& optimizer, const TrainedTable& table) {
  const bool split = !table.low_halves.empty();
  const bool rounds = table.weight.format != Format::fp32 && !split;
  const auto when = [](bool wanted, formula::Option option) { return wanted ? option : 0; };
  const bool decays = optimizer.weight_decay != 0;
  return when(optimizer.scale_grad_by_freq, formula::divides_by_count) |
         when(optimizer.grad_scale != 1 || optimizer.maximize, formula::scales) |
         when(decays && optimizer.decay == Decay::l2, formula::l2_decay) |
         when(decays && optimizer.decay == Decay::decoupled, formula::decoupled_decay) |
         when(optimizer.max_row_norm.has_value(), formula::caps_norm) |
         when(optimizer.rounding == Rounding::stochastic && rounds, formula::stochastic) |
         when(split, formula::split) | when(optimizer.nesterov, formula::nesterov);
}

void set_scalars(KernelArgs& args, const Optimizer& o, std::int64_t step, std::int64_t id,
                 std::int64_t first_row) {
  const auto set = [&](formula::Scalar slot, double value) {
    args.scalars[slot] = static_cast<float>(value);
  };
  const double lr = o.lr / (1 + static_cast<double>(step - 1) * o.lr_decay);
  const double c2 = 1 - std::pow(o.beta2, step);
  set(formula::minus_lr, -lr);
  set(formula::eps, o.eps_before_correction ? o.eps / std::sqrt(c2) : o.eps);
  set(formula::beta1, o.beta1);
  set(formula::one_minus_beta1, 1 - o.beta1);
  set(formula::beta2, o.beta2);
  set(formula::one_minus_beta2, 1 - o.beta2);
  set(formula::inverse_c1, 1 / (1 - std::pow(o.beta1, step)));
  set(formula::inverse_c2, 1 / c2);
  set(formula::lr_eta, o.lr * o.eta);
  set(formula::momentum, o.momentum);
  set(formula::weight_decay, o.weight_decay);
  set(formula::minus_lr_decay, -lr * o.weight_decay);
  set(formula::grad_scale, o.maximize ? -o.grad_scale : o.grad_scale);
  set(formula::undamped, step == 1 ? 1 : 1 - o.dampening);
  set(formula::initial_sum, o.initial_accumulator_value);
  set(formula::inverse_lr, lr < 0x1p-100 ? 0 : 1 / lr);  // which makes FTRL keep the row
  set(formula::l1, o.l1);
  set(formula::minus_l1, 0 - o.l1);
  set(formula::l2, o.l2);
  // A step at a rate of 0, with which PyTorch makes an optimizer's state, must move no row.
  set(formula::max_norm, o.lr == 0 ? HUGE_VAL : o.max_row_norm.value_or(0));
  const auto clip = static_cast<float>(o.clip.value_or(0));
  args.clip = {-clip, clip};

  set_stochastic_constants(args);
  const std::uint64_t random = scramble(scramble(scramble(o.seed) ^ step) ^ id);
  args.scalars[formula::random_offset] =
      std::bit_cast<float>(static_cast<std::uint32_t>(random + first_row));
  args.scalars[formula::random_key] =
      std::bit_cast<float>(static_cast<std::uint32_t>(random >> 32));
  for (int lane = 0; lane < reduction_lanes; ++lane) {
    args.lane_multipliers[lane] = static_cast<std::uint32_t>(scramble(random + lane)) | 1;
  }
}

}  // namespace bagjit
