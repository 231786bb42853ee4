// Stochastic rounding. Each count must lie within 5 standard deviations of its mean, which a fair
// source misses once in 1.7 million tries. The seeds are fixed, so no test is flaky.
#include <gtest/gtest.h>

#include <numeric>

#include "model/numbers.hpp"
#include "support/examples.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

constexpr std::int64_t side = 64;
constexpr std::int64_t cells = side * side;

// One SGD step on a square of equal weights.
struct Step {
  Format format = Format::bf16;
  double weight = 1.5;
  double spacings = 0.25;  // how far the step goes, away from zero
  std::uint64_t seed = 0;
  std::int64_t steps = 0;
  std::int64_t id = 0;
  std::int64_t first_row = 0;
  Rounding rounding = Rounding::stochastic;
};

void descend(const TrainedTable& table, double by, Optimizer optimizer,
             const Execution& execution) {
  Ints rows(table.weight.rows);
  std::iota(rows.begin(), rows.end(), 0);
  const std::vector<float> ones(table.weight.width, by < 0 ? -1 : 1);
  optimizer.lr = std::abs(by);
  train_step(table,
             {{.indices = rows, .pooling = Pooling::none},
              {ones.data(), table.weight.rows, table.weight.width, 0}},
             optimizer, execution);
}

using Moves = std::vector<bool>;

// Which weights moved. Each must be where it was or at its neighbour.
Moves moves(const Step& step) {
  const double spacing = std::copysign(model::spacing(step.format, step.weight), step.weight);
  const Array table = same_bits_on(every_isa(), [&](const Execution& execution) {
    const Array weights = uniform_rows(step.format, Values(side, step.weight), side);
    std::int64_t steps = step.steps;
    descend({weights.matrix(), {}, {}, &steps, step.id, step.first_row}, -step.spacings * spacing,
            {.rounding = step.rounding, .seed = step.seed}, execution);
    return Arrays{weights};
  })[0];
  Moves moved;
  for (std::int64_t i = 0; i < cells; ++i) {
    const double value = table.at(i / side, i % side);
    require(value == step.weight || value == step.weight + spacing, "a weight jumped to ", value);
    moved.push_back(value != step.weight);
  }
  return moved;
}

double count(const Moves& moved) { return std::accumulate(moved.begin(), moved.end(), 0.0); }

void expect_binomial(double successes, double trials, double p) {
  EXPECT_NEAR(successes, trials * p, 5 * std::sqrt(trials * p * (1 - p)));
}

// Centred products of independent quarter-chances have mean 0 and deviation 3/16.
void expect_unrelated(const Moves& a, const Moves& b, std::int64_t shift = 0) {
  double total = 0;
  for (std::int64_t i = 0; i < cells; ++i) total += (a[i] - 0.25) * (b[(i + shift) % cells] - 0.25);
  EXPECT_NEAR(total, 0, 5 * 0.1875 * std::sqrt(cells)) << "shift " << shift;
}

TEST(StochasticRounding, AQuarterStepMovesAQuarterOfTheWeights) {
  const Moves moved = moves({});
  expect_binomial(count(moved), cells, 0.25);  // 1,024 within 139
  for (std::int64_t line = 0; line < side; ++line) {
    double in_row = 0;
    double in_column = 0;
    for (std::int64_t i = 0; i < side; ++i) {
      in_row += moved[line * side + i];
      in_column += moved[i * side + line];
    }
    expect_binomial(in_row, side, 0.25);
    expect_binomial(in_column, side, 0.25);
  }
}

TEST(StochasticRounding, IsUnbiasedForEverySignSizeAndFraction) {
  const auto check = [](Format format, double weight) {
    for (const double fraction : {1.0 / 128, 0.25, 0.5, 0.75, 127.0 / 128}) {
      SCOPED_TRACE(text(name(format), " ", weight, " by ", fraction));
      expect_binomial(count(moves({format, weight, fraction, 7})), cells, fraction);
    }
  };
  for (const double weight : {1.5, -1.5, 2 - 0x1p-7, 0x1p100, 0x1p-110})
    check(Format::bf16, weight);
  // The last three are subnormal or zero.
  for (const double weight : {1.5, -1.5, 2 - 0x1p-10, 49152.0, 0x1p-16, -0x1p-24, 0.0}) {
    check(Format::fp16, weight);
  }
}

TEST(StochasticRounding, IsUnrelatedAcrossRowsAndColumns) {
  for (const Format format : half_formats) {
    const Moves moved = moves({.format = format});
    for (const std::int64_t distance : {1, 2, 3, 4, 8, 16, 31}) {
      expect_unrelated(moved, moved, distance);
      expect_unrelated(moved, moved, distance * side);
      expect_unrelated(moved, moved, distance * (side + 1));
      expect_unrelated(moved, moved, distance * (side - 1));
    }
  }
}

TEST(StochasticRounding, IsUnrelatedAcrossStepsSeedsAndTables) {
  constexpr std::int64_t far = 1LL << 32;
  const std::vector<Step> steps{{},           {.seed = 1},           {.seed = far},
                                {.steps = 1}, {.steps = 2},          {.steps = far},
                                {.id = 1},    {.first_row = far / 2}};
  std::vector<Moves> all;
  for (const Step& step : steps) {
    SCOPED_TRACE(text("seed ", step.seed, ", steps ", step.steps, ", id ", step.id, ", first row ",
                      step.first_row));
    const Moves moved = moves(step);
    for (const Moves& other : all) {
      for (const std::int64_t shift : Ints{0, 1, side, cells - 1, cells - side}) {
        expect_unrelated(moved, other, shift);
      }
    }
    all.push_back(moved);
  }
}

TEST(StochasticRounding, AShardRoundsAsTheWholeTableWould) {
  const Moves whole = moves({.id = 3});
  const Moves shard = moves({.id = 3, .first_row = 40});
  EXPECT_TRUE(std::equal(whole.begin() + 40 * side, whole.end(), shard.begin()));
}

// Its rows would draw the same random bits as the first rows of the table.
TEST(StochasticRounding, AShardPastTheLargestTableIsRefused) {
  const Array weights = uniform_rows(Format::bf16, {1, 1}).seal();
  std::int64_t steps = 0;
  check_refused(ErrorCode::too_large, {"first_row"}, [&] {
    descend({.weight = weights.matrix(), .steps = &steps, .first_row = max_rows - 1}, 1, {}, {});
  });
}

TEST(StochasticRounding, AnExactValueDoesNotMove) {
  for (const Format format : half_formats) {
    EXPECT_EQ(count(moves({.format = format, .spacings = 0})), 0);
    EXPECT_EQ(count(moves({.format = format, .spacings = 1})), cells);
    EXPECT_EQ(count(moves({.format = format, .rounding = Rounding::nearest})), 0);
  }
}

TEST(StochasticRounding, KeepsNanAndInfinity) {
  for (const Format format : half_formats) {
    const Values result = result_of(uniform_rows(format, {INFINITY, -INFINITY, NAN}),
                                    [](const MutableMatrix& table, const Execution& execution) {
                                      std::int64_t steps = 0;
                                      descend({.weight = table, .steps = &steps}, 1, {}, execution);
                                    });
    EXPECT_EQ(result[0], INFINITY);
    EXPECT_EQ(result[1], -INFINITY);
    EXPECT_TRUE(std::isnan(result[2]));
  }
}

// Each step is a quarter of the spacing, 2^-8, so a weight's moves are binomial: 64 with a variance
// of 48. Steps that were related would leave the mean as it is, but not the variance.
TEST(StochasticRounding, SmallStepsAddUp) {
  const Array table = uniform_rows(Format::bf16, Values(side, 1), side);
  std::int64_t steps = 0;
  while (steps < 256)
    descend({.weight = table.matrix(), .steps = &steps}, 0x1p-10, {}, on_threads(1));
  double total = 0;
  double squares = 0;
  for (std::int64_t i = 0; i < cells; ++i) {
    const double moved = (1 - table.at(i / side, i % side)) * 256;
    total += moved;
    squares += (moved - 64) * (moved - 64);
  }
  expect_binomial(total, 256 * cells, 0.25);  // a mean weight of 0.75 within 0.0022
  EXPECT_NEAR(squares / cells, 48, 5 * 48 * std::sqrt(2.0 / cells));
}

}  // namespace
}  // namespace bagjit::test
