// From floats to the codes of a quantized format.
#include <limits>

#include "formulas/formulas.hpp"
#include "kernel/layout.hpp"

namespace bagjit::quantize_formula {
namespace {

// The arithmetic of PyTorch's embedding_bag_*_prepack, operation for operation.
void to_integers(Formula& f, const Layout& packed) {
  const Value zero = f.constant(0);
  const Value one = f.constant(1);
  const Value levels = f.constant(static_cast<float>((1 << packed.bits) - 1));

  const Value x = f.load(input);
  const Value lowest = minimum(x);
  // A NaN counts as infinity, so that it too leaves a scale that is not finite.
  const Value highest = maximum(min(x, f.constant(std::numeric_limits<float>::infinity())));

  const bool halves = packed.header_format() == Format::fp16;
  const Value offset = halves ? through_fp16(lowest) : lowest;
  const Value range = highest - offset;
  Value step = range / levels;
  if (halves) {
    step = through_fp16(step);
    step = select_less(zero, abs(step), step, one);
  }
  const Value inverse = halves ? one / step : levels / (range + f.constant(1e-8F));

  f.store_row(scale, step);
  f.store_row(bias, offset);
  f.store(codes, min(max((x - offset) * inverse, zero), levels));
}

// Adding a large power of two rounds to the format's spacing, and leaves the count of such steps in
// the low bits. Each binade above the subnormals adds its own codes to that count.
void to_fp8(Formula& f, const Fp8& format) {
  const int dropped_bits = 23 - format.fraction_bits;
  const std::uint32_t smallest_normal = (128 - format.exponent_bias()) << 23;
  const Value x = f.load(input) / f.scalar(table_scale);
  const Value size = min(abs(x), f.constant(0x1p20F));  // a NaN too becomes too large
  const Value binade = max(size & f.bits(0x7f800000), f.bits(smallest_normal));
  const Value steps = (size + int_add(binade, f.bits(dropped_bits << 23))) & f.bits(0xff);
  const Value below = int_add(binade, f.bits(-smallest_normal)) >> dropped_bits;
  const auto as_float = [&](Value integer) {
    return (integer | f.constant(0x1p23F)) - f.constant(0x1p23F);
  };
  const Value code = min(as_float(int_add(steps, below)), f.constant(0x7f));
  f.store(codes, code + as_float((x >> 31) << 7));
}

}  // namespace

void build(Formula& f, const KernelKey& key) {
  const Layout& packed = layout(key.streams[codes].format);
  packed.is_fp8() ? to_fp8(f, packed.fp8) : to_integers(f, packed);
}

}  // namespace bagjit::quantize_formula
