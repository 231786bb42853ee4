#include "bagjit/convert.hpp"

#include <gtest/gtest.h>

#include <bit>

#include "model/numbers.hpp"
#include "support/conversions.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

constexpr std::array all_floats{Format::fp32, Format::bf16, Format::fp16, Format::fp64};

Values converted(Format from, double value, Format to) {
  const Array input = uniform_rows(from, {value});
  return result_of(Array(to, 1, example_width), [&](const MutableMatrix& out, const Execution& e) {
    convert(input.vector(), {out.data, to, out.width}, e);
  });
}

TEST(Model, KnowsTheSixteenBitFormats) {
  EXPECT_EQ(model::to_bits(Format::bf16, 1), 0x3f80);
  EXPECT_EQ(model::to_bits(Format::bf16, 1 + 0x1p-8), 0x3f80);
  EXPECT_EQ(model::to_bits(Format::bf16, -1 - 0x3p-8), 0xbf82);
  EXPECT_EQ(model::to_bits(Format::fp16, 65519), 0x7bff);
  EXPECT_EQ(model::to_bits(Format::fp16, 65520), 0x7c00);
  EXPECT_EQ(model::to_bits(Format::fp16, 0x1p-25), 0);
  EXPECT_EQ(model::from_bits(Format::fp16, 1), 0x1p-24);
  for (std::uint32_t bits = 0; bits <= 0x7f80; ++bits) {
    ASSERT_EQ(model::from_bits(Format::bf16, bits), std::bit_cast<float>(bits << 16));
  }
}

TEST(Model, RefusesTheNeighbourOfTheRightValue) {
  const model::Grid right{{model::Bounded(1) + 0x1p-9}};
  uniform_rows(Format::bf16, {1}, 1).check_close(right);
  for (const double wrong : Values{1 + 0x1p-7, 1 - 0x1p-8, NAN, INFINITY}) {
    EXPECT_THROW(uniform_rows(Format::bf16, {wrong}, 1).check_close(right), Mismatch);
  }
  EXPECT_THROW(uniform_rows(Format::fp32, {1 + 0x1p-9 + 0x1p-22}, 1).check_close(right), Mismatch);
  EXPECT_THROW(
      uniform_rows(Format::fp32, {0.0}).check_same_bits(uniform_rows(Format::fp32, {-0.0})),
      Mismatch);
}

TEST(Convert, GeneratedCodeNarrowsEveryFp32Value) {
  if (sanitized) GTEST_SKIP() << "sanitizers cannot see inside generated code";
  Executions generated = every_isa();
  generated.erase(generated.begin());
  if (generated.empty()) GTEST_SKIP() << "the host has no instruction set to generate for";
  EXPECT_EQ(check_narrowing(generated, 1), 1LL << 32);
}

TEST(Convert, PortableCodeNarrowsASampleOfFp32Values) {
  EXPECT_GT(check_narrowing({on_threads(1, Isa::portable)}, sanitized ? 1021 : 61), 1 << 22);
}

TEST(Convert, EverySixteenBitValue) {
  for (const Format from : half_formats) {
    for (const Format to : all_floats) check_every_pattern(from, to, every_isa());
  }
}

TEST(Convert, EveryTailOfEveryPair) {
  for (const Format from : all_floats) {
    for (const Format to : all_floats) {
      for (int size = 0; size <= 70; ++size) {
        check_conversion(from, to, size, static_cast<Placement>(size % 3), every_isa());
      }
    }
  }
}

TEST(Convert, ArraysLongerThanAnyRow) {
  check_conversion(Format::fp32, Format::bf16, 400'003, Placement::before_guard, every_execution());
}

TEST(Convert, NanStaysNanAndSubnormalsSurvive) {
  for (const Execution& execution : every_isa()) {
    const std::array<std::uint32_t, 3> patterns{0x7fffffff, 0x7f800001, 0x00400000};
    std::array<bf16, 3> output{};
    convert({patterns.data(), Format::fp32, 3}, output, execution);
    EXPECT_TRUE(std::isnan(model::from_bits(Format::bf16, output[0].bits)));
    EXPECT_TRUE(std::isnan(model::from_bits(Format::bf16, output[1].bits)));
    EXPECT_EQ(output[2].bits, 0x0040);
  }
}

// By way of fp32 each would become a tie, and then round down.
TEST(Convert, Fp64RoundsOnce) {
  EXPECT_EQ(converted(Format::fp64, 1 + 0x1p-8 + 0x1p-40, Format::bf16), Values{1 + 0x1p-7});
  EXPECT_EQ(converted(Format::fp64, 1 + 0x1p-11 + 0x1p-40, Format::fp16), Values{1 + 0x1p-10});
}

TEST(Convert, SizesMustAgree) {
  const std::vector<float> input(4);
  std::vector<bf16> output(3);
  check_refused(ErrorCode::invalid_argument, {"output"}, [&] { convert(input, output); });
}

}  // namespace
}  // namespace bagjit::test
