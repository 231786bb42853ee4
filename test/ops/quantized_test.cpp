#include "model/quantized.hpp"

#include <gtest/gtest.h>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/quantizing.hpp"

namespace bagjit::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

void check_bytes(Format format, const std::vector<float>& values, const Bytes& right) {
  const std::int64_t width = std::ssize(values);
  ASSERT_EQ(row_bytes(format, width), std::ssize(right));
  for (const Execution& execution : every_isa()) {
    Bytes bytes(right.size());
    quantize({values.data(), 1, width}, {bytes.data(), format, 1, width}, execution);
    EXPECT_EQ(bytes, right) << name(format) << ", " << describe(execution);
  }
}

Array quantized(const Array& input, Format format) {
  return check_quantize(input, format, {}, every_isa()).seal();
}

TEST(Quantized, PyTorchsLayoutByteByByte) {
  check_bytes(Format::int8, {0, 0.5, 1.5, 2.5, 255},
              {0x00, 0x00, 0x02, 0x02, 0xff, 0x00, 0x00, 0x80, 0x3f, 0x00, 0x00, 0x00, 0x00});
  check_bytes(Format::int4, {1, 2, 3.5, 4.5, 5.5, 16}, {0x10, 0x42, 0xf4, 0x00, 0x3c, 0x00, 0x3c});
  check_bytes(Format::int2, {1, 2, 3, 4, 1.5, 2.5, 3.5, 1}, {0xe4, 0x28, 0x00, 0x3c, 0x00, 0x3c});
}

TEST(Quantized, TheTableBatchedLayoutByteByByte) {
  check_bytes(Format::int8_tbe, {2, 2.5, 3.5, 257},
              {0x00, 0x3c, 0x00, 0x40, 0x00, 0x00, 0x02, 0xff});
  check_bytes(Format::int4_tbe, {2, 3, 4.5, 17}, {0x00, 0x3c, 0x00, 0x40, 0x10, 0xf2});
  check_bytes(Format::int2_tbe, {2, 3, 4, 5}, {0x00, 0x3c, 0x00, 0x40, 0xe4});
}

TEST(Quantized, RandomRowsGiveTheModelsBytesAndComeBack) {
  for (int seed = 0; seed < case_count(150); ++seed) {
    Random random(seed);
    const Format format = random.pick(quantized_formats);
    const bool large = seed % 15 == 0;
    const std::int64_t width = packable_width(format, large ? 66 : random.width());
    model::Grid values = random_values(random, large ? 5000 : random.between(0, 9), width);
    for (model::Row& row : values) {
      const double spread = random.pick({1.0, 1.0, 0.0, 1e-7, 1e-4, 3e4});
      const double centre = random.pick({0.0, 0.0, -0.7, 1000.0});
      for (model::Bounded& x : row) x = centre + spread * x.value + 0.0;
    }
    const Array input(random.pick(float_formats), values, width, Layout::random(random));
    const Array table = check_quantize(input, format, Layout::random(random), every_execution());
    check_dequantize(table, random.pick(float_formats), Layout::random(random), every_execution());
  }
}

TEST(Quantized, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(250); ++seed) {
    BagTester::random(seed, {.quantized = true, .pruned = true}).check_forward();
  }
}

TEST(Quantized, RandomMixesWithFloatTablesMatchTheModel) {
  for (int seed = 0; seed < case_count(80); ++seed) {
    BagTester::random(seed, {.many_tables = true, .quantized = true, .pruned = true})
        .check_forward();
  }
}

TEST(Quantized, EveryTailOfEveryFormat) {
  for (const Format format : quantized_formats) {
    for (int width = 1; width <= 132; ++width) {
      if (packable_width(format, width) != width) continue;
      Random random(width);
      const Layout layout{random.pick({Placement::before_guard, Placement::after_guard})};
      BagTester tester(width);
      tester.table({.rows = 2, .width = width, .format = format}).layout(layout).on(every_isa());
      for (const Pooling pooling : poolings) tester.pooling(pooling).check_forward();
      const Array input(Format::fp32, random_values(random, 2, width), width, layout);
      check_dequantize(quantized(input, format), Format::bf16, layout, every_isa());
    }
  }
}

TEST(Quantized, MeanAndMaxAreNotTheSumAndPrunedRowsAreZeros) {
  const std::vector<std::int32_t> row_map{4, -1, 0, 1};
  const Ints indices{0, 1, 2, 3};
  for (const Format format : quantized_formats) {
    const Array table = quantized(uniform_rows(Format::fp32, {-1, -2, 4, 8, -17}, 36), format);
    const auto pooled = [&](const Table& source, Pooling pooling) {
      return result_of(Array(Format::fp32, 1, 36),
                       [&](const MutableMatrix& out, const Execution& e) {
                         forward(source, {indices, Bags::fixed(1, 4), pooling}, out, {}, e);
                       })[0];
    };
    EXPECT_EQ(pooled(table.matrix(), Pooling::sum), 9);
    EXPECT_EQ(pooled(table.matrix(), Pooling::mean), 2.25);
    EXPECT_EQ(pooled(table.matrix(), Pooling::max), 8);
    EXPECT_EQ(pooled({table.matrix(), row_map}, Pooling::mean), -5);
    EXPECT_EQ(pooled({table.matrix(), row_map}, Pooling::max), 0);
  }
}

TEST(Quantized, ABadMapEntryIsLikeABadIndex) {
  const Array table = quantized(uniform_rows(Format::fp32, {1, 2}, 36), Format::int4);
  const Array output(Format::fp32, 2, 36);
  for (const std::int32_t bad : {2, -2, INT32_MAX, INT32_MIN}) {
    const Buffer map = Buffer::of<std::int32_t>({1, bad}, Placement::before_guard);
    const Table pruned(table.matrix(), map.as<const std::int32_t>());
    for (const Execution& execution : every_execution()) {
      const auto look_up = [&](const Ints& indices, Pooling pooling, bool skip = false) {
        const Lookups lookups{indices, Bags::fixed(2, 1), pooling, {}, {}, skip};
        return forward(pruned, lookups, output.matrix(), {}, execution);
      };
      for (const Pooling pooling : poolings) {
        check_refused(ErrorCode::bad_index, {text("row_map[1] = ", bad)}, [&] {
          look_up({0, 1}, pooling);
        });
        check_refused(ErrorCode::bad_index, {"indices[1] = 2"}, [&] { look_up({0, 2}, pooling); });
        EXPECT_EQ(look_up({0, 1}, pooling, true).skipped, 1);
        EXPECT_EQ(row_values(output), (Values{2, 0}));
      }
    }
  }
}

TEST(Quantized, ARowThatCannotBeRepresentedIsNamed) {
  const auto check = [](Format format, std::int64_t column, double value) {
    model::Grid values = model::zeros(4, 36);
    values[2][column] = values[3][column] = value;
    const Array input(Format::fp32, values, 36);
    const Array output(format, 4, 36);
    for (const Execution& execution : every_execution()) {
      check_refused(ErrorCode::unrepresentable, {"row 2"},
                    [&] { quantize(input.matrix(), output.matrix(), execution); });
    }
  };
  for (const Format format : quantized_formats) {
    for (const std::int64_t column : {0, 17, 35}) {
      for (const double value : Values{NAN, INFINITY, -INFINITY}) check(format, column, value);
      if (format == Format::int8) continue;
      check(format, column, -1e5);
      check(format, column, 1e8);
    }
  }
}

TEST(Quantized, AWidthThatCannotBePackedIsNamed) {
  check_refused(ErrorCode::invalid_argument, {"width", "7"}, [] { row_bytes(Format::int4, 7); });
  check_refused(ErrorCode::invalid_argument, {"width", "6"}, [] { row_bytes(Format::int2, 6); });
}

TEST(Fp8, KnownBytes) {
  const std::vector<float> values{0, -0.0, 1, -1.5, 0x1p-9, 17, 19, 240};
  check_bytes(Format::fp8_e4m3, values, {0x00, 0x80, 0x38, 0xbc, 0x01, 0x58, 0x5a, 0x77});
  check_bytes(Format::fp8_tbe, values, {0x00, 0x80, 0x38, 0xbc, 0x01, 0x58, 0x5a, 0x77});
  check_bytes(Format::fp8_e5m2, values, {0x00, 0x80, 0x3c, 0xbe, 0x18, 0x4c, 0x4d, 0x5c});
  EXPECT_EQ(model::fp8_value(Format::fp8_e4m3, 0x7e), 448);
  EXPECT_EQ(model::fp8_value(Format::fp8_tbe, 0xff), -480);
}

TEST(Fp8, EveryCodeInEveryTail) {
  for (const Format format : fp8_formats) {
    for (int width = 1; width <= 66; width += sanitized ? 13 : 1) {
      const Layout layout{width % 2 == 0 ? Placement::before_guard : Placement::after_guard};
      check_every_fp8_code(format, width, layout, every_isa());
      BagTester tester(width);
      tester.table({.rows = 2, .width = width, .format = format}).layout(layout).on(every_isa());
      for (const Pooling pooling : poolings)
        tester.pooling(pooling).check_forward(Routes::one_call);
    }
  }
}

TEST(Fp8, EveryCodePoolsToItsValueTimesTheScale) {
  const Ints indices{0};
  for (const Format format : fp8_formats) {
    const Array codes(format, 1, 513);
    model::Row expected;
    for (std::byte& code : codes.row(0)) {
      code = static_cast<std::byte>(expected.size() % 257);
      expected.emplace_back(0.75 * model::fp8_value(format, std::to_integer<int>(code)));
    }
    Table table = codes.seal().matrix();
    table.scale = 0.75;
    for (const Pooling pooling : {Pooling::none, Pooling::max, Pooling::sum, Pooling::mean}) {
      // A sum starts from +0.
      if (pooling == Pooling::sum) expected[128] = expected[257 + 128] = 0;
      for (const Format type : {Format::fp32, Format::bf16, Format::fp64}) {
        same_bits_on(
            every_isa(),
            [&](const Execution& execution) {
              const Array output(type, 1, 513);
              forward(table, {indices, Bags::fixed(1, 1), pooling}, output.matrix(), {}, execution);
              return Arrays{output};
            })[0]
            .check_close({expected});
      }
    }
  }
}

TEST(Fp8, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(120); ++seed) {
    const Variety variety{.many_tables = seed % 3 == 0,
                          .quantized = true,
                          .pruned = true,
                          .special_values = true,
                          .fp8 = true};
    BagTester::random(seed, variety).check_forward();
  }
}

TEST(Fp8, TheScaleIsTheLeastPowerOfTwoThatHoldsTheTable) {
  for (const Format format : fp8_formats) {
    const double largest = model::fp8_largest(format);
    for (const Format type : float_formats) {
      const auto scale_of = [&](double value) {
        return fp8_scale(uniform_rows(type, {0, value, value / 2}).matrix(), format);
      };
      EXPECT_EQ(scale_of(-largest / 64), 0x1p-6);
      EXPECT_EQ(scale_of(largest / 64 * 1.01), 0x1p-5);
      EXPECT_EQ(scale_of(0), 1);
    }
    const Array values = uniform_rows(Format::fp32, {0x1p40, -0x1.8p38, 0});
    const Array codes(format, 3, example_width);
    const float scale = fp8_scale(values.matrix(), format);
    EXPECT_EQ(result_of(Array(Format::fp32, 3, example_width),
                        [&](const MutableMatrix& output, const Execution& execution) {
                          quantize_scaled(values.matrix(), scale, codes.matrix(), execution);
                          dequantize_scaled(codes.matrix(), scale, output, execution);
                        }),
              row_values(values));
  }
}

TEST(Fp8, AValuePastTheLargestOrABadScaleIsNamed) {
  for (const Format format : fp8_formats) {
    const Array codes(format, 3, example_width);
    const double largest = model::fp8_largest(format);
    for (const double value : Values{NAN, INFINITY, 1.08 * largest, -2 * largest, 3e38}) {
      for (const Execution& execution : every_isa()) {
        check_refused(ErrorCode::unrepresentable, {"row 1"}, [&] {
          quantize(uniform_rows(Format::fp32, {0, value, 1}).matrix(), codes.matrix(), execution);
        });
      }
    }
    const Array values = uniform_rows(Format::fp32, {0, 1, 2});
    for (const float scale : {0.0F, -1.0F, NAN, 0x1p101F}) {
      check_refused(ErrorCode::invalid_argument, {"scale", "2^100"},
                    [&] { quantize_scaled(values.matrix(), scale, codes.matrix()); });
    }
  }
  Table table = Matrix(nullptr, Format::int8, 0, 4);
  table.scale = 2;
  check_refused(ErrorCode::invalid_argument, {"scale = 2", "must be 1 for int8"}, [&] {
    PreparedForward({&table, 1}, {}, {});
  });
}

}  // namespace
}  // namespace bagjit::test
