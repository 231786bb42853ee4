// The arithmetic of PyTorch's embedding_bag_*_prepack, operation for operation.
#include <limits>

#include "formulas/formulas.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

void quantize_formula::build(Formula& f, const KernelKey& key) {
  const Layout& packed = layout(key.streams[codes].format);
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

}  // namespace bagjit
