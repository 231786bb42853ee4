#include "model/optimizers.hpp"

namespace bagjit::model {
namespace {

bool is_rowwise(Rule rule) {
  return rule == Rule::rowwise_adagrad || rule == Rule::partial_rowwise_adam ||
         rule == Rule::partial_rowwise_lamb;
}

bool is_adagrad(Rule rule) { return rule == Rule::adagrad || rule == Rule::rowwise_adagrad; }
bool is_lamb(Rule rule) { return rule == Rule::lamb || rule == Rule::partial_rowwise_lamb; }

Row operator*(Bounded factor, Row row) {
  for (Bounded& x : row) x = factor * x;
  return row;
}

Row operator+(Row a, const Row& b) { return plus(std::move(a), b); }

Row squares(Rule rule, const Row& g) {
  return is_rowwise(rule) ? Row{mean(products(g, g))} : products(g, g);
}

// numerator / (sqrt(second) + eps), where `second` may be one value for the whole row
Row normalized(Row numerator, const Row& second, double eps) {
  for (std::size_t c = 0; c < numerator.size(); ++c) {
    numerator[c] = numerator[c] / (sqrt(second[c % second.size()]) + rounded(eps));
  }
  return numerator;
}

Row adam_direction(const Row& g, Row& m, Row& v, const Optimizer& o, std::int64_t step) {
  m = rounded(o.beta1) * m + rounded(1 - o.beta1) * g;
  v = rounded(o.beta2) * v + rounded(1 - o.beta2) * squares(o.rule, g);
  const double c2 = 1 - std::pow(o.beta2, step);
  return normalized(rounded(1 / (1 - std::pow(o.beta1, step))) * m, rounded(1 / c2) * v,
                    o.eps_before_correction ? o.eps / std::sqrt(c2) : o.eps);
}

Bounded ftrl_divisor(Bounded n, const Optimizer& o) {
  const Bounded root = sqrt(n + rounded(o.initial_accumulator_value));
  return (rounded(o.eps) + root) / rounded(o.lr) + rounded(o.l2);
}

// Algorithm 1 of McMahan and others, "Ad Click Prediction: a View from the Trenches", KDD 2013,
// started from the table's weights.
Row ftrl(Row w, const Row& g, Row& z, Row& n, const Optimizer& o) {
  const Bounded alpha = rounded(o.lr);
  const Bounded start = rounded(o.initial_accumulator_value);
  for (std::size_t c = 0; c < w.size(); ++c) {
    if (z[c].value == 0 && n[c].value == 0) z[c] = ftrl_z(w[c], n[c], o);
    const Bounded root_before = sqrt(n[c] + start);
    n[c] = n[c] + g[c] * g[c];
    const Bounded root = sqrt(n[c] + start);
    const Bounded sigma = (root - root_before) / alpha;
    z[c] = z[c] + (g[c] - sigma * w[c]);
    w[c] = ftrl_weight(z[c], n[c], o);
  }
  return w;
}

Row operator-(Row a, const Row& b) { return std::move(a) + -1 * b; }

Row stepped(const Row& w, Row g, Row& m, Row& v, const Optimizer& o, std::int64_t step) {
  const Bounded lr = rounded(o.lr / (1 + static_cast<double>(step - 1) * o.lr_decay));
  const Bounded decay = rounded(o.weight_decay);
  if (o.rule == Rule::lars) {
    const bool degenerate = length(w).value == 0 || length(g).value == 0;
    const Bounded ratio =
        degenerate ? 1 : rounded(o.eta) * length(w) / (length(g) + decay * length(w));
    m = rounded(o.momentum) * m + lr * ratio * (g + decay * w);
    return w - m;
  }
  if (is_lamb(o.rule)) {
    const Row u = adam_direction(g, m, v, o, step) + decay * w;
    const bool degenerate = length(w).value == 0 || length(u).value == 0;
    return w - lr * (degenerate ? 1 : length(w) / length(u)) * u;
  }
  if (o.decay == Decay::l2) g = g + decay * w;
  if (o.rule == Rule::ftrl) return ftrl(w, g, m, v, o);
  Row u = g;
  if (is_adagrad(o.rule)) {
    v = v + squares(o.rule, g);
    const double start = o.initial_accumulator_value;
    u = normalized(g, start == 0 ? v : v + Row(v.size(), rounded(start)), o.eps);
  } else if (o.rule == Rule::momentum_sgd) {
    m = rounded(o.momentum) * m + rounded(step == 1 ? 1 : 1 - o.dampening) * g;
    u = o.nesterov ? g + rounded(o.momentum) * m : m;
  } else if (o.rule != Rule::sgd) {
    u = adam_direction(g, m, v, o, step);
  }
  return (o.decay == Decay::decoupled ? w - lr * decay * w : w) - lr * u;
}

Row capped(const Row& w, double max_norm) {
  const Bounded norm = length(w);
  return rounded(max_norm) / Bounded(std::max(norm.value, max_norm), norm.error) * w;
}

}  // namespace

Bounded ftrl_weight(Bounded z, Bounded n, const Optimizer& o) {
  Bounded excess = Bounded(std::abs(z.value), z.error) - rounded(o.l1);
  excess.value = -std::copysign(std::max(excess.value, 0.0), z.value);
  return excess / ftrl_divisor(n, o);
}

Bounded ftrl_z(Bounded w, Bounded n, const Optimizer& o) {
  return w.value == 0 ? 0 : rounded(-std::copysign(o.l1, w.value)) - w * ftrl_divisor(n, o);
}

std::int64_t first_moment_width(Rule rule, std::int64_t width) {
  return rule == Rule::sgd || is_adagrad(rule) ? 0 : width;
}

std::int64_t second_moment_width(Rule rule, std::int64_t width) {
  if (rule == Rule::sgd || rule == Rule::lars || rule == Rule::momentum_sgd) return 0;
  return is_rowwise(rule) ? 1 : width;
}

void update(Trained& table, const RowGradients& gradients, const Optimizer& optimizer,
            std::int64_t step) {
  const double scale = optimizer.maximize ? -optimizer.grad_scale : optimizer.grad_scale;
  for (const auto& [row, gradient] : gradients) {
    Row& w = table.weight[row];
    w = stepped(w, rounded(scale) * gradient, table.first_moment[row], table.second_moment[row],
                optimizer, step);
    if (optimizer.max_row_norm && optimizer.lr != 0) w = capped(w, *optimizer.max_row_norm);
  }
}

}  // namespace bagjit::model
