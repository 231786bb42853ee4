#include "support/conversions.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "bagjit/convert.hpp"
#include "model/numbers.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

constexpr std::uint32_t block = 1 << 14;
using Halves = std::array<std::uint16_t, block>;

std::uint16_t narrowed(Format format, std::uint32_t pattern) {
  return model::to_bits(format, std::bit_cast<float>(pattern));
}

// Rounding is monotonic, so patterns between two that round alike round that way too.
void fill_expected(Format format, std::uint32_t first, std::span<std::uint16_t> expected) {
  const auto count = static_cast<std::uint32_t>(expected.size());
  const std::uint16_t low = narrowed(format, first);
  if (low == narrowed(format, first + count - 1)) {
    std::fill(expected.begin(), expected.end(), low);
    return;
  }
  fill_expected(format, first, expected.first(count / 2));
  fill_expected(format, first + count / 2, expected.subspan(count / 2));
}

void check_block(Format format, std::uint32_t first, const Halves& actual, const Halves& expected) {
  if (actual == expected) return;
  const std::uint16_t infinity = model::to_bits(format, INFINITY);
  for (std::uint32_t i = 0; i < block; ++i) {
    const bool both_nan = (actual[i] & 0x7fff) > infinity && (expected[i] & 0x7fff) > infinity;
    if (both_nan || actual[i] == expected[i]) continue;
    throw Mismatch(text("fp32 0x", std::hex, first + i, " became ", name(format), " 0x", actual[i],
                        ", not 0x", expected[i]));
  }
}

void check_converted(const Array& input, Format to, Placement placement,
                     const Executions& executions) {
  input.seal();
  same_bits_on(executions,
               [&](const Execution& execution) {
                 const Array output(to, 1, input.width(), {placement});
                 convert(input.vector(), output.vector(), execution);
                 return Arrays{output};
               })[0]
      .check_close(input.values());
}

}  // namespace

std::int64_t check_narrowing(const Executions& executions, int stride) {
  std::array<std::uint32_t, block> input{};
  Halves expected{};
  Halves actual{};
  std::int64_t checked = 0;
  for (std::int64_t start = 0; start <= UINT32_MAX; start += std::int64_t{block} * stride) {
    const auto first = static_cast<std::uint32_t>(start);
    std::iota(input.begin(), input.end(), first);
    for (const Format format : half_formats) {
      fill_expected(format, first, expected);
      for (const Execution& execution : executions) {
        // A call that wrote nothing must not pass on the previous one's result.
        actual.fill(std::isfinite(model::from_bits(format, expected[0])) ? 0x7fff : 0);
        convert({input.data(), Format::fp32, block}, {actual.data(), format, block}, execution);
        check_block(format, first, actual, expected);
      }
    }
    checked += block;
  }
  return checked;
}

void check_every_pattern(Format from, Format to, const Executions& executions) {
  const Array input(from, 1, 1 << 16);
  auto* patterns = static_cast<std::uint16_t*>(input.vector().data);
  std::iota(patterns, patterns + input.width(), std::uint16_t{0});
  in_context(text(name(from), " to ", name(to)),
             [&] { check_converted(input, to, Placement::before_guard, executions); });
}

void check_conversion(Format from, Format to, std::int64_t size, Placement placement,
                      const Executions& executions) {
  Random random(size);
  const Array input(from, random_values(random, 1, size, true), size, {placement});
  in_context(text(size, " values from ", name(from), " to ", name(to)),
             [&] { check_converted(input, to, placement, executions); });
}

}  // namespace bagjit::test
