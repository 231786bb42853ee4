// Packing and unpacking quantized tables.
#include <atomic>
#include <cmath>

#include "bagjit/convert.hpp"
#include "formulas/formulas.hpp"
#include "plan/call.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// Adding 1 to an exponent of all ones carries into the place of the sign.
template <class Pair>
bool finite_pairs(const void* pairs, std::int64_t stride, std::int64_t count, Pair exponents) {
  const Pair ones = exponents & ~(exponents << 1);
  Pair sums = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    sums |= (read<Pair>(advance(pairs, i * stride), 0) & exponents) + ones;
  }
  return (sums & ~exponents) == 0;
}

// Whether the scales and biases of the rows [first, last) are all finite.
bool finite_headers(const Rows& packed, std::int64_t first, std::int64_t last) {
  const Layout& parts = layout(packed.format);
  const void* headers = advance(packed.at(first), parts.header_offset(packed.width));
  if (parts.header_format() == Format::fp32) {
    return finite_pairs<std::uint64_t>(headers, packed.stride, last - first, 0x7f8000007f800000);
  }
  return finite_pairs<std::uint32_t>(headers, packed.stride, last - first, 0x7c007c00);
}

bool codes_in_range(const Rows& packed, std::int64_t first, std::int64_t last) {
  std::uint8_t largest = 0;
  for (std::int64_t row = first; row < last; ++row) {
    for (const auto code :
         std::span(static_cast<const std::uint8_t*>(packed.at(row)), packed.width))
      largest = std::max<std::uint8_t>(largest, code & 0x7f);
  }
  return largest <= layout(packed.format).fp8.largest_code;
}

bool represented(const Rows& packed, std::int64_t first, std::int64_t last) {
  return (layout(packed.format).is_fp8() ? codes_in_range : finite_headers)(packed, first, last);
}

float largest_value(Format format) {
  const Fp8& fp8 = layout(format).fp8;
  return portable::load_one<float>(format, &fp8.largest_code, 0) * fp8.unit();
}

[[noreturn]] void fail_for_row(const Rows& input, const Rows& output, float scale,
                               std::int64_t row) {
  float lowest = INFINITY;
  float highest = -INFINITY;
  for (std::int64_t column = 0; column < input.width; ++column) {
    const auto x = portable::load_one<float>(input.format, input.at(row), column);
    if (!std::isfinite(x)) {
      fail(ErrorCode::unrepresentable,
           "input row %ld, column %ld = %g: must be finite to be quantized", row, column, x);
    }
    lowest = std::min(lowest, x);
    highest = std::max(highest, x);
  }
  if (layout(output.format).is_fp8()) {
    fail(ErrorCode::unrepresentable,
         "input row %ld spans [%g, %g]: must be within %g of 0, the most that %s holds at scale %g",
         row, lowest, highest, largest_value(output.format) * scale, name(output.format), scale);
  }
  fail(ErrorCode::unrepresentable,
       "input row %ld spans [%g, %g]: %s's scale and bias must fit in %s", row, lowest, highest,
       name(output.format), name(layout(output.format).header_format()));
}

void quantize_rows(const Call& call, const Rows& input, float scale, const Rows& output) {
  const Layout& parts = layout(output.format);
  checked_scale({""}, output.format, scale);
  if (input.width == 0) {
    for (std::int64_t row = 0; parts.has_header() && row < output.rows; ++row)
      std::memset(output.at(row), 0, parts.header_bytes);
    return;
  }
  KernelKey key{.width = static_cast<std::int32_t>(input.width), .formula = FormulaKind::quantize};
  KernelArgs args;
  args.scalars[quantize_formula::table_scale] = scale;
  attach(key, args, quantize_formula::input, input);
  attach(key, args, quantize_formula::codes, output);
  key.streams[quantize_formula::input].prefetched = call.prefetch.streams(input);

  Rows header = output;
  header.format = parts.header_format();
  header.data = advance(output.data, parts.header_offset(output.width));
  attach(key, args, quantize_formula::scale, header);
  header.data = header.at(0, 1);
  attach(key, args, quantize_formula::bias, header);
  const KernelRef kernel = call.kernel(key);

  // Rows are checked a few at a time, while they are in the cache.
  constexpr std::int64_t batch = 64;
  std::atomic<bool> failed = false;
  call.for_rows(input.rows, input.row_bytes, [&](std::int64_t first, std::int64_t last) {
    KernelArgs mine = args;
    for (mine.first = first; mine.first < last; mine.first = mine.last) {
      mine.last = std::min(last, mine.first + batch);
      (*kernel)(mine);
      if (!represented(output, mine.first, mine.last)) failed = true;
    }
  });
  for (std::int64_t row = 0; failed && row < output.rows; ++row) {
    if (!represented(output, row, row + 1)) fail_for_row(input, output, scale, row);
  }
}

void dequantize_rows(const Call& call, const Rows& input, float scale, const Rows& output) {
  KernelArgs args;
  args.scale = checked_scale({""}, input.format, scale);
  if (output.bytes() == 0) return;
  KernelKey key{.width = static_cast<std::int32_t>(input.width),
                .gather = {.reduce = Reduce::copy, .format = input.format}};
  args.source = input.data;
  args.stride = input.stride;
  args.rows = input.rows;
  args.length = 1;
  attach(key, args, pool_formula::output, output);

  const KernelRef kernel = call.kernel(key);
  call.for_rows(output.rows, output.row_bytes, [&](std::int64_t first, std::int64_t last) {
    KernelArgs mine = args;
    mine.first = mine.position = first;
    mine.last = mine.limit = last;
    (*kernel)(mine);
  });
}

void map_rows(const Matrix& input, Accepts from, const MutableMatrix& output, Accepts to,
              float scale, const Execution& execution,
              void (*map)(const Call&, const Rows&, float, const Rows&)) {
  with_call(execution, [&](const Call& call) {
    const Rows in = checked({"input"}, input, from);
    const Rows out = checked({"output"}, output, to);
    require_shape(out, in.rows, in.width);
    require_apart(out, in);
    map(call, in, scale, out);
  });
}

template <class Bits>
Bits largest_size(const Rows& input, std::int64_t first, std::int64_t last) {
  constexpr Bits size_bits = std::numeric_limits<Bits>::max();
  Bits largest = 0;
  for (std::int64_t row = first; row < last; ++row) {
    const void* const values = input.at(row);
    for (std::int64_t column = 0; column < input.width; ++column)
      largest = std::max<Bits>(largest, read<Bits>(values, column) & size_bits);
  }
  return largest;
}

// The bits of floats without their sign are ordered as the floats are.
float largest_size(const Call& call, const Rows& input) {
  std::atomic<std::int32_t> largest = 0;
  call.for_rows(input.rows, input.row_bytes, [&](std::int64_t first, std::int64_t last) {
    const std::int32_t own = input.format == Format::fp32
                                 ? largest_size<std::int32_t>(input, first, last)
                                 : largest_size<std::int16_t>(input, first, last);
    for (std::int32_t seen = largest; seen < own && !largest.compare_exchange_weak(seen, own);) {
    }
  });
  const std::int32_t bits = largest;
  return portable::load_one<float>(input.format, &bits, 0);
}

}  // namespace

void quantize(const Matrix& input, const MutableMatrix& output, const Execution& execution) {
  quantize_scaled(input, 1, output, execution);
}

void dequantize(const Matrix& input, const MutableMatrix& output, const Execution& execution) {
  dequantize_scaled(input, 1, output, execution);
}

void quantize_scaled(const Matrix& input, float scale, const MutableMatrix& output,
                     const Execution& execution) {
  map_rows(input, Accepts::fp32_or_16_bits, output, Accepts::quantized, scale, execution,
           quantize_rows);
}

void dequantize_scaled(const Matrix& input, float scale, const MutableMatrix& output,
                       const Execution& execution) {
  map_rows(input, Accepts::quantized, output, Accepts::floats, scale, execution, dequantize_rows);
}

float fp8_scale(const Matrix& input, Format format, const Execution& execution) {
  if (!known(format) || !layout(format).is_fp8())
    fail(ErrorCode::invalid_argument, "format = %s: must be an FP8 format", name(format));
  return with_call(execution, [&](const Call& call) {
    const float size = largest_size(call, checked({"input"}, input, Accepts::fp32_or_16_bits));
    if (size == 0 || !std::isfinite(size)) return 1.0F;  // quantizing names such a value's row
    const float limit = largest_value(format);
    float scale = 1 / largest_scale;
    while (size > limit * scale && scale < largest_scale) scale *= 2;
    return scale;
  });
}

}  // namespace bagjit
