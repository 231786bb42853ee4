// Results that can be written down, most of which some other library gets wrong.
#include "model/numbers.hpp"

#include <gtest/gtest.h>
#include <sys/mman.h>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

Values pooled(const Array& table, const Lookups& lookups, std::int64_t rows = 1) {
  return result_of(Array(table.format(), rows, table.width()),
                   [&](const MutableMatrix& output, const Execution& execution) {
                     forward(table.matrix(), lookups, output, {}, execution);
                   });
}

double one_bag(const Array& table, const Ints& indices, Pooling pooling,
               std::optional<std::int64_t> padding = {}) {
  return pooled(table, {.indices = indices,
                        .bags = Bags::fixed(1, std::ssize(indices)),
                        .pooling = pooling,
                        .padding_idx = padding})[0];
}

Values gradient(const Array& start, const Batch& batch, const BackwardOptions& options = {}) {
  return result_of(start, [&](const MutableMatrix& table, const Execution& execution) {
    backward(table, batch, options, execution);
  });
}

TEST(Numbers, OneRowHitTenThousandTimes) {
  const Ints indices(10'000, 1);
  for (const auto& [format, right] : {std::pair{Format::bf16, 9984.0}, {Format::fp16, 10000.0}}) {
    const Array ones = uniform_rows(format, {1});
    const Batch batch{{.indices = indices, .bags = Bags::fixed(1, 10'000)}, ones.matrix()};
    EXPECT_EQ(gradient(powers_of_two(format), batch), (Values{0, right, 0, 0, 0}));
  }
}

TEST(Numbers, SumsRoundOnceWithTiesToEven) {
  const Array table = uniform_rows(Format::bf16, {1, 0x1p-8, 1 + 0x1p-7, 0});
  EXPECT_EQ(one_bag(table, {0, 1}, Pooling::sum), model::from_bits(Format::bf16, 0x3f80));
  EXPECT_EQ(one_bag(table, {0, 3, 1}, Pooling::sum, 3), 1);
  EXPECT_EQ(one_bag(table, {2, 1}, Pooling::sum), 1 + 0x1p-6);
  EXPECT_EQ(one_bag(table, {0, 1, 1}, Pooling::sum), 1 + 0x1p-7);
}

TEST(Numbers, MeansNeitherOverflowNorStall) {
  EXPECT_EQ(one_bag(uniform_rows(Format::fp16, {40000}), {0, 0}, Pooling::mean), 40000);
  EXPECT_EQ(one_bag(uniform_rows(Format::fp16, {0.5}), Ints(70'000), Pooling::mean), 0.5);
  EXPECT_EQ(one_bag(uniform_rows(Format::bf16, {1}), Ints(257), Pooling::mean), 1);
}

TEST(Numbers, MeanIsATrueDivision) {
  const Array ones = uniform_rows(Format::fp32, {1});
  // In fp32, n * (1 / n) is not 1 for these.
  for (const int count : {41, 47, 55}) EXPECT_EQ(one_bag(ones, Ints(count), Pooling::mean), 1);
}

TEST(Numbers, SumsFollowTheOrderOfTheLookups) {
  const Array table = uniform_rows(Format::fp32, {0x1p24, 1, -0x1p24});
  EXPECT_EQ(one_bag(table, {0, 1, 1, 1, 1, 2}, Pooling::sum), 0);
  EXPECT_EQ(one_bag(table, {1, 1, 1, 1, 0, 2}, Pooling::sum), 4);
  EXPECT_EQ(one_bag(table, {0, 1, 2, 1}, Pooling::sum), 1);
}

TEST(Numbers, WeightedSumsUseOneFusedMultiplyAdd) {
  const Ints indices{0, 1};
  const std::vector<float> weights{-1, 1 + 0x1p-12F};
  EXPECT_EQ(pooled(uniform_rows(Format::fp32, {1, 1 + 0x1p-12}),
                   {.indices = indices, .bags = Bags::fixed(1, 2), .sample_weights = weights}),
            Values{0x1p-11 + 0x1p-24});
}

TEST(Numbers, GradientsSumInRunsOf512) {
  Values terms(1024, 1);
  terms[0] = 0x1p24;  // absorbs the ones of its own run, but not the next run's sum
  const Ints indices(terms.size());
  const Array grad_output = uniform_rows(Format::fp32, terms);
  const Batch batch{{.indices = indices, .pooling = Pooling::none}, grad_output.matrix()};
  EXPECT_EQ(gradient(uniform_rows(Format::fp32, {0}), batch), Values{0x1p24 + 512});
}

TEST(Numbers, AccumulationRoundsOnce) {
  const Ints indices{0, 0, 0};
  const Array grad_output = uniform_rows(Format::fp32, {0x1p-9, 0x1p-9, 0x1p-20});
  const Batch batch{{.indices = indices, .pooling = Pooling::none}, grad_output.matrix()};
  EXPECT_EQ(gradient(uniform_rows(Format::bf16, {1, 5}), batch, {.accumulate = true}),
            (Values{1 + 0x1p-7, 5}));
}

TEST(Numbers, MaxNoticesNanAnywhere) {
  for (const Format format : float_formats) {
    const Array table = uniform_rows(format, {2, NAN, -INFINITY});
    for (const Ints& indices : {Ints{0, 1}, Ints{1, 0}, Ints{0, 1, 0}}) {
      EXPECT_TRUE(std::isnan(one_bag(table, indices, Pooling::max)));
    }
    EXPECT_EQ(one_bag(table, {2, 2}, Pooling::max), -INFINITY);
  }
}

TEST(Numbers, TheEarliestOfEqualMaximaTakesTheWholeGradient) {
  const Array table = uniform_rows(Format::fp32, {7, 7, 3});
  const Ints indices{2, 1, 0, 1};
  const Lookups lookups{.indices = indices, .bags = Bags::fixed(1, 4), .pooling = Pooling::max};
  const Array grad_output = uniform_rows(Format::fp32, {5});
  std::vector<std::int32_t> winners(example_width);
  EXPECT_EQ(
      result_of(table,
                [&](const MutableMatrix& grad_table, const Execution& execution) {
                  const Array output(Format::fp32, 1, example_width);
                  forward(table.matrix(), lookups, output.matrix(), {winners}, execution);
                  backward(grad_table, {lookups, grad_output.matrix(), winners}, {}, execution);
                }),
      (Values{0, 5, 0}));
}

TEST(Numbers, NegativeZeroSurvivesACopyButNotASum) {
  for (const Format format : float_formats) {
    const Array table = uniform_rows(format, {-0.0});
    EXPECT_TRUE(std::signbit(one_bag(table, {0}, Pooling::none)));
    EXPECT_FALSE(std::signbit(one_bag(table, {0}, Pooling::sum)));
  }
}

TEST(Numbers, ANanInThePaddingRowOrItsWeightDoesNotLeak) {
  const Array table = uniform_rows(Format::bf16, {NAN, 2, 4});
  const Ints indices{0, 1, 0, 2};
  EXPECT_EQ(one_bag(table, indices, Pooling::sum, 0), 6);
  EXPECT_EQ(one_bag(table, indices, Pooling::mean, 0), 3);
  EXPECT_EQ(one_bag(table, indices, Pooling::max, 0), 4);
  EXPECT_EQ(one_bag(table, {0, 0}, Pooling::mean, 0), 0);
  const std::vector<float> weights{NAN, 1, NAN, 2};
  Lookups lookups{
      .indices = indices, .bags = Bags::fixed(1, 4), .sample_weights = weights, .padding_idx = 0};
  EXPECT_EQ(pooled(table, lookups), Values{10});
}

TEST(Numbers, AZeroWeightIsNotSkipped) {
  const Ints indices{0};
  const std::vector<float> weights{0};
  EXPECT_TRUE(std::isnan(
      pooled(uniform_rows(Format::fp32, {INFINITY}),
             {.indices = indices, .bags = Bags::fixed(1, 1), .sample_weights = weights})[0]));
}

TEST(Numbers, LookupsPastTheLastOffsetBelongToNoBag) {
  const Ints indices{0, 1, 2, 3};
  const Ints offsets{0, 2};
  const Array ones = uniform_rows(Format::fp32, {1});
  const std::vector<std::int32_t> winners(example_width, 1);
  const auto check = [&](Pooling pooling, double output, const Values& grad_table) {
    const Lookups lookups{.indices = indices, .bags = Bags::offsets(offsets), .pooling = pooling};
    EXPECT_EQ(pooled(powers_of_two(), lookups), Values{output});
    EXPECT_EQ(gradient(powers_of_two(), {lookups, ones.matrix(), winners}), grad_table);
  };
  check(Pooling::sum, 3, {1, 1, 0, 0, 0});
  check(Pooling::mean, 1.5, {0.5, 0.5, 0, 0, 0});
  check(Pooling::max, 2, {0, 1, 0, 0, 0});
}

TEST(Numbers, IndicesWithoutBagsGiveAnEmptyOutput) {
  const Ints indices{1, 2};
  const Ints starts;
  for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
    const Lookups lookups{.indices = indices, .bags = Bags::starts(starts), .pooling = pooling};
    EXPECT_EQ(pooled(powers_of_two(), lookups, 0), Values{});
  }
}

TEST(Numbers, StridedRowsAtAnOddAddress) {
  const Ints indices{4, 0, 1, 2};
  const Array table = uniform_rows(Format::fp32, {1, 2, 4, 8, 16}, 3,
                                   {.placement = Placement::odd_address, .gap = 5 * sizeof(float)});
  EXPECT_EQ(pooled(table, {.indices = indices, .bags = Bags::fixed(2, 2)}, 2), (Values{17, 6}));
}

// Mapped but untouched, but for its last row: it has over 2^31 elements and over 2^32 bytes.
TEST(Numbers, TheLastRowOfAHugeTable) {
  constexpr std::int64_t rows = (1 << 25) + 2;
  constexpr std::int64_t width = 64;
  constexpr std::size_t bytes = rows * width * sizeof(bf16);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  const MutableMatrix table(static_cast<bf16*>(memory), rows, width);
  const Array ones = uniform_rows(Format::bf16, {1}, width);
  const std::vector<std::int32_t> indices{rows - 1};
  const Batch batch{{.indices = indices, .bags = Bags::fixed(1, 1)}, ones.matrix()};
  for (const Execution& execution : every_isa()) {
    std::fill_n(static_cast<bf16*>(memory) + (rows - 1) * width, width, bf16{0x4040});  // 3
    backward(table, batch, {.accumulate = true}, execution);
    std::int64_t steps = 0;
    train_step({.weight = table, .steps = &steps}, batch, {.lr = 0.5}, execution);
    const Array output(Format::fp32, 1, width);
    forward(table, batch.lookups, output.matrix(), {}, execution);
    EXPECT_EQ(row_values(output), Values{3 + 1 - 0.5}) << describe(execution);
  }
  munmap(memory, bytes);
}

// With a stride of 0 the largest table takes one row of memory.
TEST(Numbers, RowNumbersAboveTwoToThe31) {
  const Array row = uniform_rows(Format::fp32, {3});
  const Matrix table(row.matrix().data, Format::fp32, max_rows, example_width, 0);
  const Ints indices{max_rows - 1, 5, 1LL << 31, max_rows - 1};
  const Batch batch{{.indices = indices, .bags = Bags::fixed(1, 4)}, row.matrix()};
  for (const Execution& execution : every_isa()) {
    const Array output(Format::fp32, 1, example_width);
    forward(table, batch.lookups, output.matrix(), {}, execution);
    EXPECT_EQ(row_values(output), Values{12});
    Ints rows(3);
    const Array values(Format::fp32, 3, example_width);
    SparseGradient sparse{.table_rows = max_rows, .rows = rows, .values = values.matrix()};
    sparse_backward(sparse, batch, {}, execution);
    EXPECT_EQ(rows, (Ints{5, 1LL << 31, max_rows - 1}));
    EXPECT_EQ(row_values(values), (Values{3, 3, 6}));
  }
}

}  // namespace
}  // namespace bagjit::test
