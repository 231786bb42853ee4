#include "support/quantizing.hpp"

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
    model::pack(format, model::quantize(format, values), expected.row(r).data());
  }
  in_context(describe(input, format),
             [&] { apply(quantize, input, format, layout, executions).check_same_bits(expected); });
  return expected;
}

void check_dequantize(const Array& input, Format format, Layout layout,
                      const Executions& executions) {
  model::Grid expected(input.rows());
  for (std::int64_t r = 0; r < input.rows(); ++r) {
    const auto row = model::unpack(input.format(), input.width(), input.row(r).data());
    for (const int code : row.codes) {
      expected[r].push_back(model::rounded(row.scale * code + row.bias));
    }
  }
  in_context(describe(input, format),
             [&] { apply(dequantize, input, format, layout, executions).check_close(expected); });
}

}  // namespace bagjit::test
