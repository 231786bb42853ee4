#include "support/quantizing.hpp"

#include <algorithm>

#include "bagjit/convert.hpp"
#include "model/quantized.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

using Operation = void (*)(const Matrix&, const MutableMatrix&, const Execution&);

Array apply(Operation operation, const Array& input, Format format, Layout layout,
            const Executions& executions) {
  input.seal();
  return same_bits_on(executions, [&](const Execution& execution) {
    const Array output(format, input.rows(), input.width(), layout);
    operation(input.matrix(), output.matrix(), execution);
    return Arrays{output};
  })[0];
}

std::string describe(const Array& input, Format format) {
  return text(name(input.format()), " ", input.rows(), " x ", input.width(), " to ", name(format));
}

}  // namespace

Array check_quantize(const Array& input, Format format, Layout layout,
                     const Executions& executions) {
  const Array expected(format, input.rows(), input.width(), layout);
  for (std::int64_t r = 0; r < input.rows(); ++r) {
    std::vector<float> values(input.width());
    for (std::int64_t c = 0; c < input.width(); ++c) values[c] = static_cast<float>(input.at(r, c));
    if (model::is_fp8(format)) {
      std::ranges::transform(values, expected.row(r).begin(), [&](float value) {
        return static_cast<std::byte>(model::fp8_code(format, value));
      });
    } else {
      model::pack(format, model::quantize(format, values), expected.row(r).data());
    }
  }
  in_context(describe(input, format),
             [&] { apply(quantize, input, format, layout, executions).check_same_bits(expected); });
  return expected;
}

void check_dequantize(const Array& input, Format format, Layout layout,
                      const Executions& executions) {
  model::Grid expected(input.rows());
  for (std::int64_t r = 0; r < input.rows(); ++r) {
    if (model::is_fp8(input.format())) {
      for (const std::byte code : input.row(r))
        expected[r].emplace_back(model::fp8_value(input.format(), std::to_integer<int>(code)));
      continue;
    }
    const auto row = model::unpack(input.format(), input.width(), input.row(r).data());
    for (const int code : row.codes) {
      expected[r].push_back(model::rounded(row.scale * code + row.bias));
    }
  }
  in_context(describe(input, format),
             [&] { apply(dequantize, input, format, layout, executions).check_close(expected); });
}

void check_every_fp8_code(Format format, std::int64_t width, Layout layout,
                          const Executions& executions) {
  // Twice, so that each code lies in an even column and in an odd one.
  const Array codes(format, 513 / width + 1, width, layout);
  for (std::int64_t i = 0; i < codes.rows() * width; ++i)
    codes.row(i / width)[i % width] = static_cast<std::byte>(i % 257);
  check_dequantize(codes, Format::fp32, layout, executions);

  std::vector<double> sizes{0x1p-140, model::fp8_largest(format)};
  for (int code = 0; model::fp8_value(format, code) < model::fp8_largest(format); ++code) {
    const double value = model::fp8_value(format, code);
    const auto tie = static_cast<float>((value + model::fp8_value(format, code + 1)) / 2);
    sizes.insert(sizes.end(), {value, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 1e9F)});
  }
  model::Grid values = model::zeros(2 * std::ssize(sizes) / width + 1, width);
  for (std::int64_t i = 0; i < 2 * std::ssize(sizes); ++i)
    values[i / width][i % width] = i % 2 == 0 ? sizes[i / 2] : -sizes[i / 2];
  check_quantize(Array(Format::fp32, values, width, layout), format, layout, executions);
}

}  // namespace bagjit::test
