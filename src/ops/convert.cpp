#include "bagjit/convert.hpp"

#include <atomic>
#include <cmath>

#include "formulas/formulas.hpp"
#include "plan/call.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// Converts elements [first, first + rows * width) as a matrix.
void convert_as_rows(const Call& call, const Rows& input, const Rows& output, std::int64_t first,
                     std::int64_t rows, int width) {
  if (rows == 0) return;
  KernelKey key{.width = width, .formula = FormulaKind::convert};
  KernelArgs args;
  for (const auto& [stream, view] :
       {std::pair(convert_formula::input, &input), {convert_formula::output, &output}}) {
    key.streams[stream].format = view->format;
    args.streams[stream] = {view->at(0, first), layout(view->format).bytes(width)};
  }
  call.run_rows(*call.kernel(key), args, rows, std::int64_t{4} * width);
}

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

[[noreturn]] void fail_for_row(const Rows& input, const Rows& output, std::int64_t row) {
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
  fail(ErrorCode::unrepresentable,
       "input row %ld spans [%g, %g]: %s's scale and bias must fit in %s", row, lowest, highest,
       name(output.format), name(layout(output.format).header_format()));
}

void quantize_rows(const Call& call, const Rows& input, const Rows& output) {
  const Layout& parts = layout(output.format);
  if (input.width == 0) {
    for (std::int64_t row = 0; row < output.rows; ++row)
      std::memset(output.at(row), 0, parts.header_bytes);
    return;
  }
  KernelKey key{.width = static_cast<std::int32_t>(input.width), .formula = FormulaKind::quantize};
  KernelArgs args;
  attach(key, args, quantize_formula::input, input);
  attach(key, args, quantize_formula::codes, output);
  key.streams[quantize_formula::input].streamed = call.prefetch.streams(input);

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
      if (!finite_headers(output, mine.first, mine.last)) failed = true;
    }
  });
  for (std::int64_t row = 0; failed && row < output.rows; ++row) {
    if (!finite_headers(output, row, row + 1)) fail_for_row(input, output, row);
  }
}

void dequantize_rows(const Call& call, const Rows& input, const Rows& output) {
  if (output.bytes() == 0) return;
  KernelKey key{.width = static_cast<std::int32_t>(input.width),
                .gather = {.reduce = Reduce::copy, .format = input.format}};
  KernelArgs args;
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
              const Execution& execution, void (*map)(const Call&, const Rows&, const Rows&)) {
  with_call(execution, [&](const Call& call) {
    const Rows in = checked({"input"}, input, from);
    const Rows out = checked({"output"}, output, to);
    require_shape(out, in.rows, in.width);
    require_apart(out, in);
    map(call, in, out);
  });
}

}  // namespace

void convert(const Vector& input, const MutableVector& output, const Execution& execution) {
  with_call(execution, [&](const Call& call) {
    const Rows in = checked({"input"}, input, Accepts::floats);
    const Rows out = checked({"output"}, output, Accepts::floats);
    require_size(out, in.width, "the input's size");
    require_apart(out, in);
    // Three kernels serve every size.
    std::int64_t done = 0;
    for (const int width : {1024, 16, 1}) {
      const std::int64_t rows = (in.width - done) / width;
      convert_as_rows(call, in, out, done, rows, width);
      done += rows * width;
    }
  });
}

void quantize(const Matrix& input, const MutableMatrix& output, const Execution& execution) {
  map_rows(input, Accepts::fp32_or_16_bits, output, Accepts::quantized, execution, quantize_rows);
}

void dequantize(const Matrix& input, const MutableMatrix& output, const Execution& execution) {
  map_rows(input, Accepts::quantized, output, Accepts::floats, execution, dequantize_rows);
}

}  // namespace bagjit
