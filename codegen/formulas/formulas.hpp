// The layer of arithmetic: each optimizer, norm and quantizer, written once as a graph that both
// back ends run. It uses only kernel/, and knows no instruction set.
//
// Every finishing step: its streams, its scalars and its options.
#pragma once

#include <bit>
#include <cstdint>

#include "kernel/formula.hpp"

namespace bagjit {

// The scheduled formula that a key names.
Formula make_formula(const KernelKey& key);
const char* name(FormulaKind kind);

// Stores what was gathered.
namespace pool_formula {
enum Stream { output };
enum Option : std::uint8_t { divides_by_count = 1, adds = 2 };
void build(Formula& f, const KernelKey& key);
}  // namespace pool_formula

namespace convert_formula {
enum Stream { output, input };
void build(Formula& f, const KernelKey& key);
}  // namespace convert_formula

// A row that cannot be represented gets a scale or a bias that is not finite, or in FP8 a
// code past the largest.
namespace quantize_formula {
enum Stream { codes, input, scale, bias };
enum Scalar { table_scale };
void build(Formula& f, const KernelKey& key);
}  // namespace quantize_formula

// The variant is a Rule.
namespace train_formula {
enum Stream { weight, first_moment, second_moment, low_halves };
enum Option : std::uint8_t {
  divides_by_count = 1,
  scales = 2,
  l2_decay = 4,
  decoupled_decay = 8,
  caps_norm = 16,
  stochastic = 32,
  split = 64,
  nesterov = 128,
};
// clang-format off
enum Scalar {
  minus_lr, eps, beta1, one_minus_beta1, beta2, one_minus_beta2, inverse_c1, inverse_c2,
  lr_eta, momentum, weight_decay, minus_lr_decay, grad_scale, max_norm,
  undamped, initial_sum, inverse_lr, l1, minus_l1, l2,
  random_offset, random_key,  // bits, not numbers
  stochastic_constants,       // the first of those in stochastic.cpp
  scalar_count = stochastic_constants + 6,
};
// clang-format on
static_assert(scalar_count <= max_scalars, "KernelArgs needs more scalars");
void build(Formula& f, const KernelKey& key);
}  // namespace train_formula

// Sums up to three inputs (the variant says how many) and may normalize the sum.
namespace norm_formula {
enum Stream {
  input,
  weight = 3,
  bias,
  grad_output = bias,  // backward reads no bias
  output,
  grad_weight,  // running sums in fp32, with a stride of 0
  grad_bias,
};
enum Option : std::uint8_t {
  normalizes = 1,
  centers = 2,
  has_weight = 4,
  has_bias = 8,
  sums_grad_weight = 16,
  sums_grad_bias = 32,
};
enum Scalar { eps, scalar_count };
static_assert(scalar_count <= max_scalars, "KernelArgs needs more scalars");
void build_forward(Formula& f, const KernelKey& key);
void build_backward(Formula& f, const KernelKey& key);
}  // namespace norm_formula

// The mean across a row, from its sum.
inline Value per_column(Value total, const KernelKey& key) {
  const auto width = static_cast<float>(key.width);
  const bool exact_inverse = std::has_single_bit(static_cast<unsigned>(key.width));
  return exact_inverse ? total * total.formula->constant(1 / width)
                       : total / total.formula->constant(width);
}

}  // namespace bagjit
