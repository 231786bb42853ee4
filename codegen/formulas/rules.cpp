// The optimizers. Each rule takes a row and its gradient, stores its state and returns the new row.
#include "formulas/rules.hpp"

#include <array>

#include "formulas/formulas.hpp"
#include "formulas/stochastic.hpp"

namespace bagjit {
namespace {

using namespace train_formula;

struct Step {
  Formula& f;
  const KernelKey& key;
  bool rowwise;  // the second moment is one number for the row
  Value w;
  Value g;

  [[nodiscard]] bool has(Option option) const { return (key.options & option) != 0; }

  void decay() {
    if (has(l2_decay)) g = fma(f.scalar(weight_decay), w, g);
    if (has(decoupled_decay)) w = fma(f.scalar(minus_lr_decay), w, w);
  }
  // LAMB and LARS put the decay inside their direction, whichever kind was asked for.
  [[nodiscard]] Value plus_decay(Value direction) const {
    return has(l2_decay) || has(decoupled_decay) ? fma(f.scalar(weight_decay), w, direction)
                                                 : direction;
  }
  [[nodiscard]] Value squared_gradient() const {
    return rowwise ? per_column(dot(g, g), key) : g * g;
  }
  [[nodiscard]] Value load_second() const {
    return rowwise ? f.load_row(second_moment) : f.load(second_moment);
  }
  void store_second(Value value) const {
    f.node(rowwise ? Op::store_row : Op::store, {value}, second_moment);
  }
  // factor / (sqrt(moment) + eps): one division a row, where the moment is rowwise.
  [[nodiscard]] Value adapted(Scalar factor, Value moment) const {
    return f.scalar(factor) / (sqrt(moment) + f.scalar(eps));
  }
};

Value norm(Value x) { return sqrt(dot(x, x)); }

// `ratio`, or `fallback` where either norm is 0.
Value guarded(Value ratio, Value norm_a, Value norm_b, Value fallback) {
  return select_less(ratio.formula->constant(0), min(norm_a, norm_b), ratio, fallback);
}

Value sgd(Step& s) {
  s.decay();
  return fma(s.f.scalar(minus_lr), s.g, s.w);
}

Value momentum_sgd(Step& s) {
  Formula& f = s.f;
  s.decay();
  const Value m = fma(f.scalar(momentum), f.load(first_moment), f.scalar(undamped) * s.g);
  f.store(first_moment, m);
  return fma(f.scalar(minus_lr), s.has(nesterov) ? fma(f.scalar(momentum), m, s.g) : m, s.w);
}

Value adagrad(Step& s) {
  s.decay();
  const Value squares = s.squared_gradient();
  const Value total = s.load_second() + squares;
  s.store_second(total);
  return fma(s.g, s.adapted(minus_lr, total + s.f.scalar(initial_sum)), s.w);
}

Value adam_direction(Step& s) {
  Formula& f = s.f;
  const Value new_part = f.scalar(one_minus_beta2) * s.squared_gradient();
  const Value v = fma(f.scalar(beta2), s.load_second(), new_part);
  s.store_second(v);
  const Value m = fma(f.scalar(beta1), f.load(first_moment), f.scalar(one_minus_beta1) * s.g);
  f.store(first_moment, m);
  return m * s.adapted(inverse_c1, v * f.scalar(inverse_c2));
}

Value adam(Step& s) {
  s.decay();
  return fma(s.f.scalar(minus_lr), adam_direction(s), s.w);
}

Value lamb(Step& s) {
  const Value u = s.plus_decay(adam_direction(s));
  const Value w_norm = norm(s.w);
  const Value u_norm = norm(u);
  const Value trust = guarded(w_norm / u_norm, w_norm, u_norm, s.f.constant(1));
  return fma(s.f.scalar(minus_lr) * trust, u, s.w);
}

Value lars(Step& s) {
  Formula& f = s.f;
  const Value w_norm = norm(s.w);
  const Value g_norm = norm(s.g);
  const Value trusted = f.scalar(lr_eta) * w_norm / fma(f.scalar(weight_decay), w_norm, g_norm);
  const Value rate = guarded(trusted, w_norm, g_norm, f.constant(0) - f.scalar(minus_lr));
  const Value m = fma(f.scalar(momentum), f.load(first_moment), rate * s.plus_decay(s.g));
  f.store(first_moment, m);
  return s.w - m;
}

// FTRL-Proximal. The growth of the root is written as a quotient, since a difference of two roots
// loses its digits as the sum grows.
Value ftrl(Step& s) {
  Formula& f = s.f;
  s.decay();
  const Value zero = f.constant(0);
  const Value tiny = f.constant(0x1p-126F);
  const Value squares = s.squared_gradient();
  const Value before = s.load_second();
  const Value total = before + squares;
  s.store_second(total);
  const Value root = sqrt(total + f.scalar(initial_sum));
  const Value growth = squares / max(tiny, root + sqrt(before + f.scalar(initial_sum)));
  const Value z = f.load(first_moment) + (s.g - growth * f.scalar(inverse_lr) * s.w);
  f.store(first_moment, z);
  const Value shrunk = min(max(z, zero - f.scalar(l1)), f.scalar(l1)) - z;
  const Value divisor = fma(root + f.scalar(eps), f.scalar(inverse_lr), f.scalar(l2));
  return select_less(zero, divisor * f.scalar(inverse_lr), shrunk / divisor, keep_nan(z, s.w));
}

struct RuleRegistration {
  const char* name;
  RuleState state;
  Value (*update)(Step&);
};

// In the order of Rule.
constexpr std::array<RuleRegistration, 10> rules{{
    {"sgd", {Moment::none, Moment::none}, sgd},
    {"adagrad", {Moment::none, Moment::per_element}, adagrad},
    {"rowwise_adagrad", {Moment::none, Moment::per_row}, adagrad},
    {"adam", {Moment::per_element, Moment::per_element}, adam},
    {"partial_rowwise_adam", {Moment::per_element, Moment::per_row}, adam},
    {"lamb", {Moment::per_element, Moment::per_element}, lamb},
    {"partial_rowwise_lamb", {Moment::per_element, Moment::per_row}, lamb},
    {"lars", {Moment::per_element, Moment::none}, lars},
    {"momentum_sgd", {Moment::per_element, Moment::none}, momentum_sgd},
    {"ftrl", {Moment::per_element, Moment::per_element}, ftrl},
}};

}  // namespace

bool known(Rule rule) { return static_cast<std::size_t>(rule) < rules.size(); }
RuleState rule_state(Rule rule) { return rules[static_cast<int>(rule)].state; }

const char* name(Rule rule) noexcept {
  return known(rule) ? rules[static_cast<int>(rule)].name : "unknown";
}

void train_formula::build(Formula& f, const KernelKey& key) {
  const RuleRegistration& rule = rules[key.variant];
  Step step{f, key, rule.state.second == Moment::per_row, f.load(weight), f.gathered()};
  if (step.has(split)) step.w = step.w | f.load(low_halves) >> 16;
  if (step.has(divides_by_count)) step.g = step.g / f.count();
  if (step.has(scales)) step.g = step.g * f.scalar(grad_scale);

  Value w = rule.update(step);
  if (step.has(caps_norm)) {
    const Value length = norm(w);
    const Value most = f.scalar(max_norm);
    w = w * select_less(most, length, most / length, f.constant(1));
  }
  if (step.has(split)) {
    f.node(Op::store_high, {w}, weight);
    f.node(Op::store_high, {w << 16}, low_halves);
  } else if (step.has(stochastic)) {
    const Value random = random_bits(f, f.scalar(random_offset), f.scalar(random_key));
    store_stochastically(f, weight, key.streams[weight].format, w, random);
  } else {
    f.store(weight, w);
  }
}

}  // namespace bagjit
