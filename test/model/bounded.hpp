// Arithmetic in fp64 that tracks how far the same steps in fp32 may stray.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace bagjit::model {

inline constexpr double fp32_unit = 0x1p-24;

struct Bounded {
  double value = 0;
  double error = 0;

  Bounded() = default;
  Bounded(double value, double error = 0) : value(value), error(error) {}
};
using Row = std::vector<Bounded>;

// One rounding to fp32, on top of the error so far.
inline Bounded rounded(double value, double error = 0) {
  // The cap keeps a bound that has lost all meaning, after a division by nearly 0, a number.
  return {value, std::min(error + fp32_unit * (std::abs(value) + error) + 0x1p-149, 0x1p100)};
}

inline Bounded operator+(Bounded a, Bounded b) {
  return rounded(a.value + b.value, a.error + b.error);
}

inline Bounded operator-(Bounded a, Bounded b) { return a + Bounded(-b.value, b.error); }

inline Bounded operator*(Bounded a, Bounded b) {
  return rounded(a.value * b.value,
                 std::abs(a.value) * b.error + std::abs(b.value) * a.error + a.error * b.error);
}

inline Bounded operator/(Bounded a, Bounded b) {
  const double quotient = a.value / b.value;
  const double least_divisor = std::max(std::abs(b.value) - b.error, 0x1p-200);
  return rounded(quotient, (a.error + std::abs(quotient) * b.error) / least_divisor);
}

inline Bounded sqrt(Bounded a) {
  const double root = std::sqrt(a.value);
  const double below = root - std::sqrt(std::max(a.value - a.error, 0.0));
  return rounded(root, std::max(below, std::sqrt(a.value + a.error) - root));
}

// The most roundings that a term meets in a sum across a row: 16 lanes, then a tree.
inline double roundings(const Row& terms) { return 4 + static_cast<double>(terms.size()) / 16; }

inline Bounded sum(const Row& terms) {
  Bounded total;
  double size = 0;
  for (const Bounded& term : terms) {
    total = {total.value + term.value, total.error + term.error};
    size += std::abs(term.value);
  }
  return rounded(total.value, total.error + roundings(terms) * fp32_unit * size);
}

inline Row plus(Row a, const Row& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = a[i] + b[i];
  return a;
}

inline Row products(Row a, const Row& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = a[i] * b[i];
  return a;
}

inline Bounded mean(const Row& terms) {
  return sum(terms) * rounded(1 / static_cast<double>(terms.size()));
}

inline Bounded length(const Row& row) { return sqrt(sum(products(row, row))); }

// Rows of equal width.
using Grid = std::vector<Row>;

inline Grid zeros(std::int64_t rows, std::int64_t width) {
  Grid grid(rows, Row(width));
  return grid;
}

}  // namespace bagjit::model
