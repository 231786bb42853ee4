#include "formulas/stochastic.hpp"

namespace bagjit {

Value random_bits(Formula& f, Value row_offset, Value key) {
  // Odd multipliers from the golden ratio and the square root of 3.
  const Value first = f.bits(0x9e3779b1);
  const Value second = f.bits(0xbb67ae85);
  const auto stir = [](Value x, Value multiplier) { return int_mul(x ^ (x >> 15), multiplier); };

  const Value row = stir(int_mul(int_add(f.node(Op::row), row_offset), first), second);
  // An odd seed that is uniform gives a uniform product with any odd multiplier.
  return f.node(Op::random, {stir(stir(row ^ key, first), second) | f.bits(1)});
}

void store_stochastically(Formula& f, int stream, Format format, Value value, Value random) {
  if (format == Format::bf16) {
    f.node(Op::store_high, {keep_nan(value, int_add(value, random >> 16))}, stream);
    return;
  }
  // fp16's subnormals are spaced as its smallest normal numbers are, so they are lifted among
  // those, where the spacing is 13 bits of an fp32. A NaN is its own lift, and so stays one.
  const Value smallest_normal = f.constant(0x1p-14F);
  const Value size = abs(value);
  const Value lift = select_less(smallest_normal, size, f.constant(0), max(smallest_normal, size));
  const Value rounded = (int_add(size + lift, random >> 19) & f.bits(0xffffe000)) - lift;
  f.store(stream, rounded | (value ^ size));
}

}  // namespace bagjit
