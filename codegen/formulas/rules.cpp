// The optimizers. Each rule takes a row and its gradient, stores its state and returns the new row.
#include "formulas/rules.hpp"

#include <array>

#include "formulas/formulas.hpp"
#include "formulas/stochastic.hpp"

namespace bagjit {
namespace {

using namespace train_formula;

Value norm(Value x) { return sqrt(dot(x, x)); }

struct Step {
  Formula& f;
  const KernelKey& key;
  bool rowwise;  // the second moment is one number for the row
  Value w = load_weight();
  Value g = load_gradient();

  [[nodiscard]] bool has(Option option) const { return (key.options & option) != 0; }

  [[nodiscard]] Value load_weight() const {
    const Value high = f.load(weight);
    return has(split) ? high | f.load(low_halves) >> 16 : high;
  }
  [[nodiscard]] Value load_gradient() const {
    Value total = f.gathered();
    if (has(divides_by_count)) total = total / f.count();
    return has(scales) ? total * f.scalar(grad_scale) : total;
  }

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
  [[nodiscard]] Value capped(Value row) const {
    if (!has(caps_norm)) return row;
    const Value length = norm(row);
    const Value most = f.scalar(max_norm);
    return row * select_less(most, length, most / length, f.constant(1));
  }
};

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

// FTRL-Proximal. Its z stands for a weight, but only under the settings of the step that wrote it.
// So where z does not give the table's weight, it is first set to the value that does.
//
// That test is exact unless the table rounds or caps its weights. A slow schedule would then pass
// it step after step, so there the state holds the exact weight in place of z, which no setting
// scales. It still holds z for a weight of 0. The sign of n marks this form, and an element in the
// other form keeps that for as long as it passes the test.
//
// The inputs are loaded again at each use, since AVX2 has too few registers to keep them.
class Ftrl {
 public:
  explicit Ftrl(Step& step) : s_(step) {}

  Value update() {
    const Value root_before = root_of(abs(s_.load_second()));
    const Value implied = implied_weight(root_before);
    Value miss = miss_of(implied);  // below `tiny_` where z is kept
    Value start = s_.load_weight();
    if (inexact_) {
      start = select_less(miss, tiny_, implied, s_.load_weight());
      miss = max(miss, tiny_ - s_.load_second());
    }
    const Value scaled = start * divisor_of(root_before);
    // The product saturates, so this is l1 against the weight's sign, or z where the weight is 0.
    const Value edge = within_l1(fma(start, f_.constant(-0x1p127F), f_.load(first_moment)));
    const Value anchored = edge - scaled;
    Value z = select_less(miss, tiny_, f_.load(first_moment), anchored);

    const Value g = gradient();
    const Value root = root_of(sum_with(g));
    // A quotient, since a difference of two roots loses its digits as the sum grows.
    const Value roots = max(tiny_, root + root_before);
    const Value growth = g * g / roots;
    const Value per_weight = growth * per_rate_;
    z = z + (g - per_weight * s_.load_weight());
    const Value size = abs(g);
    const Value divisor = divisor_of(root);
    const Value push = min(divisor * per_rate_, size);  // 0 without a rate or a gradient
    const Value w = select_less(push, tiny_, start, (within_l1(z) - z) / divisor);

    const Value total = sum_with(gradient());
    s_.store_second(inexact_ ? total | ((zero_ - miss) & f_.constant(-0.0F)) : total);
    if (!inexact_) {
      f_.store(first_moment, z);
      return w;
    }
    const Value exact = select_less(abs(w), smallest_, z, w);
    f_.store(first_moment, select_less(miss, tiny_, z, exact));
    // A cap scales a whole row, so there the row rests or moves as one.
    return select_less(s_.has(caps_norm) ? sum(push) : push, tiny_, s_.load_weight(), w);
  }

 private:
  Value gradient() {
    const Value g = s_.load_gradient();
    return s_.has(l2_decay) ? fma(f_.scalar(weight_decay), s_.load_weight(), g) : g;
  }
  Value sum_with(Value g) {
    const Value before = abs(s_.load_second());
    return before + g * g;
  }
  Value within_l1(Value z) { return min(max(z, f_.scalar(minus_l1)), f_.scalar(l1)); }
  Value root_of(Value n) { return sqrt(n + f_.scalar(initial_sum)); }
  Value divisor_of(Value root) { return fma(root + f_.scalar(eps), per_rate_, f_.scalar(l2)); }

  // The weight that the state stands for, before any cap or rounding.
  Value implied_weight(Value root) {
    const Value first = f_.load(first_moment);
    const Value from_z = (within_l1(first) - first) / divisor_of(root);
    if (!inexact_) return from_z;
    const Value exact = select_less(abs(s_.load_weight()), tiny_, zero_, first);
    return select_less(zero_, s_.load_second(), from_z, exact);
  }

  // How much farther the table's weight is from `implied` than rounding explains.
  Value miss_of(Value implied) {
    Value miss = abs(s_.capped(implied) - s_.load_weight());
    if (inexact_) {
      float spacing = 0x1p-20F;  // a few of fp32's, for the cap
      if (format_ != Format::fp32) spacing = format_ == Format::bf16 ? 0x1p-7F : 0x1p-10F;
      miss = miss - fma(abs(s_.load_weight()), f_.constant(spacing), smallest_);
    }
    return min(miss, per_rate_);  // at a rate of 0, z stands for no weight, and is kept
  }

  Step& s_;
  Formula& f_ = s_.f;
  Format format_ = s_.has(split) ? Format::fp32 : s_.key.streams[weight].format;
  bool inexact_ = format_ != Format::fp32 || s_.has(caps_norm);
  Value zero_ = f_.constant(0);
  Value tiny_ = f_.constant(0x1p-126F);
  Value smallest_ = format_ == Format::fp16 ? f_.constant(0x1p-24F) : tiny_;  // of the weights
  Value per_rate_ = f_.scalar(inverse_lr);
};

Value ftrl(Step& s) { return Ftrl(s).update(); }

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
  Step step{.f = f, .key = key, .rowwise = rule.state.second == Moment::per_row};
  const Value w = step.capped(rule.update(step));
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
