#include "formulas/stochastic.hpp"

#include <bit>

#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

enum Slot {
  first_multiplier = train_formula::stochastic_constants,
  second_multiplier,
  lowest_bit,
  all_but_sign,
  bits_of_fp16,
  smallest_normal_fp16,
};
static_assert(smallest_normal_fp16 + 1 == train_formula::scalar_count);

}  // namespace

void set_stochastic_constants(KernelArgs& args) {
  const auto set = [&](Slot slot, std::uint32_t bits) {
    args.scalars[slot] = std::bit_cast<float>(bits);
  };
  // Odd multipliers from the golden ratio and the square root of 3.
  set(first_multiplier, 0x9e3779b1);
  set(second_multiplier, 0xbb67ae85);
  set(lowest_bit, 1);
  set(all_but_sign, 0x7fffffff);
  set(bits_of_fp16, 0xffffe000);
  args.scalars[smallest_normal_fp16] = 0x1p-14F;
}

Value random_bits(Formula& f, Value row_offset, Value key) {
  const Value first = f.scalar(first_multiplier);
  const Value second = f.scalar(second_multiplier);
  const auto stir = [](Value x, Value multiplier) { return int_mul(x ^ (x >> 15), multiplier); };

  const Value row = stir(int_mul(int_add(f.node(Op::row), row_offset), first), second);
  // An odd seed that is uniform gives a uniform product with any odd multiplier.
  return f.node(Op::random, {stir(stir(row ^ key, first), second) | f.scalar(lowest_bit)});
}

void store_stochastically(Formula& f, int stream, Format format, Value value, Value random) {
  if (format == Format::bf16) {
    f.node(Op::store_high, {keep_nan(value, int_add(value, random >> 16))}, stream);
    return;
  }
  // fp16's subnormals are spaced as its smallest normal numbers are, so they are lifted among
  // those, where the spacing is 13 bits of an fp32. A NaN is its own lift, and so stays one.
  const Value smallest_normal = f.scalar(smallest_normal_fp16);
  const Value size = value & f.scalar(all_but_sign);
  const Value lift = select_less(smallest_normal, size, f.constant(0), max(smallest_normal, size));
  const Value rounded = (int_add(size + lift, random >> 19) & f.scalar(bits_of_fp16)) - lift;
  f.store(stream, rounded | (value ^ size));
}

}  // namespace bagjit
