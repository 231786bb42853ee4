#include "model/norms.hpp"

namespace bagjit::model {
namespace {

struct Standardized {
  Row values;
  Bounded inverse_spread;
};

// The sum's roundings may scale with the row's spread, but not with the mean itself.
Bounded accurate_mean(const Row& row) {
  const double centre = mean(row).value;
  double spread = 0;
  double inherited = 0;
  for (const Bounded& x : row) {
    spread = std::max(spread, std::abs(x.value - centre));
    inherited = std::max(inherited, x.error);
  }
  return rounded(centre, inherited + roundings(row) * fp32_unit * spread);
}

Standardized standardize(Row row, const Norm& norm) {
  if (norm.kind == NormKind::layer) {
    const Bounded centre = accurate_mean(row);
    for (Bounded& x : row) x = x - centre;
  }
  const Bounded inverse_spread = 1 / sqrt(mean(products(row, row)) + rounded(norm.eps));
  for (Bounded& x : row) x = x * inverse_spread;
  return {row, inverse_spread};
}

// The order of a sum over rows is left open, so each term may meet a rounding for every row.
void add_term(Row& total, const Row& terms, std::size_t rows) {
  for (std::size_t c = 0; c < total.size(); ++c) {
    total[c].value += terms[c].value;
    total[c].error +=
        terms[c].error + static_cast<double>(rows) * fp32_unit * std::abs(terms[c].value);
  }
}

}  // namespace

Grid norm_forward(const Grid& input, const Norm& norm) {
  Grid output;
  for (const Row& row : input) {
    output.push_back(plus(products(standardize(row, norm).values, norm.weight), norm.bias));
  }
  return output;
}

NormGradients norm_backward(const Grid& input, const Norm& norm, const Grid& grad_output) {
  NormGradients gradients{.weight = Row(norm.weight.size()), .bias = Row(norm.bias.size())};
  for (std::size_t r = 0; r < input.size(); ++r) {
    const auto [x, inverse_spread] = standardize(input[r], norm);
    Row g = products(grad_output[r], norm.weight);
    const Bounded shift = norm.kind == NormKind::layer ? mean(g) : 0;
    const Bounded slope = mean(products(g, x));
    for (std::size_t c = 0; c < g.size(); ++c) {
      g[c] = (g[c] - shift - x[c] * slope) * inverse_spread;
    }
    gradients.input.push_back(std::move(g));
    add_term(gradients.weight, products(grad_output[r], x), input.size());
    add_term(gradients.bias, grad_output[r], input.size());
  }
  return gradients;
}

}  // namespace bagjit::model
