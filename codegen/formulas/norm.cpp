// LayerNorm and RMSNorm.
#include <optional>

#include "formulas/formulas.hpp"

namespace bagjit::norm_formula {
namespace {

Value summed_inputs(Formula& f, const KernelKey& key) {
  Value x = f.load(input);
  for (int term = 1; term < key.variant; ++term) x = x + f.load(input + term);
  return x;
}

// The normalized row is (shifted - residue) * inverse_deviation.
struct Statistics {
  Value shifted;
  std::optional<Value> residue;
  Value inverse_deviation;

  [[nodiscard]] Value normalized() const {
    return (residue ? shifted - *residue : shifted) * inverse_deviation;
  }
};

// A mean that dwarfs the spread loses digits in fp32. So the row is shifted by a first mean, and
// the mean of what is left corrects it.
Statistics statistics(Formula& f, const KernelKey& key, Value x) {
  const bool centered = (key.options & centers) != 0;
  const Value shifted = centered ? x - per_column(sum(x), key) : x;
  Value variance = per_column(dot(shifted, shifted), key);
  std::optional<Value> residue;
  if (centered) {
    residue = per_column(sum(shifted), key);
    variance = max(f.constant(0), variance - *residue * *residue);
  }
  // NaN where the squares overflow, which would otherwise give a plausible row of zeros.
  const Value one = fma(variance, f.constant(0), f.constant(1));
  return {shifted, residue, one / sqrt(variance + f.scalar(eps))};
}

}  // namespace

void build_forward(Formula& f, const KernelKey& key) {
  Value y = summed_inputs(f, key);
  if ((key.options & normalizes) != 0) y = statistics(f, key, y).normalized();
  const bool weighted = (key.options & has_weight) != 0;
  if ((key.options & has_bias) != 0) {
    y = weighted ? fma(y, f.load(weight), f.load(bias)) : y + f.load(bias);
  } else if (weighted) {
    y = y * f.load(weight);
  }
  f.store(output, y);
}

// With h = grad_output * weight and n the normalized row, the input's gradient is
// (h - mean(h) - n * mean(h * n)) * inverse_deviation. RMSNorm has no mean(h).
void build_backward(Formula& f, const KernelKey& key) {
  const Statistics row = statistics(f, key, summed_inputs(f, key));
  const Value grad = f.load(grad_output);
  const Value h = (key.options & has_weight) != 0 ? grad * f.load(weight) : grad;

  Value covariance = per_column(dot(h, row.shifted), key);
  Value centered_h = h;
  if (row.residue) {
    const Value mean_h = per_column(sum(h), key);
    covariance = covariance - mean_h * *row.residue;
    centered_h = h - mean_h;
  }
  const Value slope = f.constant(0) - covariance * row.inverse_deviation;
  const Value n = row.normalized();
  f.store(output, fma(n, slope, centered_h) * row.inverse_deviation);
  if ((key.options & sums_grad_weight) != 0) {
    f.store(grad_weight, fma(grad, n, f.load(grad_weight)));
  }
  if ((key.options & sums_grad_bias) != 0) f.store(grad_bias, f.load(grad_bias) + grad);
}

}  // namespace bagjit::norm_formula
