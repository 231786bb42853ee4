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
  return normalized(rounded(1 / (1 - std::pow(o.beta1, step))) * m,
                    rounded(1 / (1 - std::pow(o.beta2, step))) * v, o.eps);
}

Row operator-(Row a, const Row& b) { return std::move(a) + -1 * b; }

Row stepped(const Row& w, Row g, Row& m, Row& v, const Optimizer& o, std::int64_t step) {
  const Bounded lr = rounded(o.lr);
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
  Row u = g;
  if (is_adagrad(o.rule)) {
    v = v + squares(o.rule, g);
    u = normalized(g, v, o.eps);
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

std::int64_t first_moment_width(Rule rule, std::int64_t width) {
  return rule == Rule::sgd || is_adagrad(rule) ? 0 : width;
}

std::int64_t second_moment_width(Rule rule, std::int64_t width) {
  if (rule == Rule::sgd || rule == Rule::lars) return 0;
  return is_rowwise(rule) ? 1 : width;
}

void update(Trained& table, const RowGradients& gradients, const Optimizer& optimizer,
            std::int64_t step) {
  for (const auto& [row, gradient] : gradients) {
    Row& w = table.weight[row];
    w = stepped(w, rounded(optimizer.grad_scale) * gradient, table.first_moment[row],
                table.second_moment[row], optimizer, step);
    if (optimizer.max_row_norm && optimizer.lr != 0) w = capped(w, *optimizer.max_row_norm);
  }
}

}  // namespace bagjit::model
