// FTRL goes on from the weights in the table, whatever wrote them and whatever its settings were.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

constexpr std::array trained_formats{Format::fp32, Format::bf16, Format::fp16};

void step_every_row(Trainee& trainee, const Array& gradient, const Optimizer& optimizer,
                    const Execution& execution) {
  Ints rows;
  for (std::int64_t r = 0; r < gradient.rows(); ++r) rows.push_back(r);
  const Batch batch{{.indices = rows, .pooling = Pooling::none}, gradient.matrix()};
  trainee.step({&batch, 1}, optimizer, execution);
}

// One step on (w - target)^2 / 2, for a table of one row.
void step_toward(Trainee& trainee, double target, const Optimizer& optimizer,
                 const Execution& execution) {
  model::Grid gradient = trainee.arrays[0].values();
  for (model::Bounded& each : gradient[0]) each.value -= target;
  step_every_row(trainee, {Format::fp32, gradient, example_width}, optimizer, execution);
}

Optimizer drawn_ftrl(Random& random) {
  return {.rule = Rule::ftrl,
          .lr = random.pick({0.0, 0.01, 0.5}),
          .eps = random.pick({0.0, 1e-8, 1.0}),
          .rounding = random.pick({Rounding::stochastic, Rounding::nearest}),
          .initial_accumulator_value = random.pick({0.0, 0.1}),
          .l1 = random.pick({0.0, 0.3}),
          .l2 = random.pick({0.0, 2.0})};
}

TEST(Ftrl, AZeroGradientMovesNoWeight) {
  for (int seed = 0; seed < 24; ++seed) {
    for (const Execution& execution : every_isa()) {
      Random random(seed);
      const auto draw = [&](Format format) {
        return Array(format, random_values(random, 3, example_width), example_width);
      };
      Trainee trainee({draw(trained_formats[seed % 3])}, Rule::ftrl);
      for (int step = 0; step < 4; ++step) {
        const Array before = trainee.arrays[0].clone();
        Optimizer resting = drawn_ftrl(random);
        if (seed % 2 == 0) resting.max_row_norm = 1e4;
        step_every_row(trainee, uniform_rows(Format::fp32, {0, 0, 0}), resting, execution);
        trainee.arrays[0].check_same_bits(before);
        step_every_row(trainee, draw(Format::fp32), drawn_ftrl(random), execution);
      }
    }
  }
}

TEST(Ftrl, AStepStartsFromTheTableUnderAnyEarlierSettings) {
  for (int seed = 0; seed < 24; ++seed) {
    for (const Execution& execution : every_isa()) {
      Random random(seed);
      const auto draw = [&](Format format) {
        return Array(format, random_values(random, 3, example_width), example_width);
      };
      const Format format = trained_formats[seed % 3];
      Trainee trainee({draw(format)}, Rule::ftrl);
      for (int step = 0; step < 6; ++step) {
        if (step == 4) trainee.arrays[0] = draw(format);  // as when weights alone are loaded
        const Array before = trainee.arrays[0].clone();
        const Array gradient = draw(Format::fp32);
        const Optimizer o = drawn_ftrl(random);
        step_every_row(trainee, gradient, o, execution);
        for (std::int64_t i = 0; i < 3 * example_width; ++i) {
          const auto at = [&](const Array& a) {
            return a.at(i / example_width, i % example_width);
          };
          const double root =
              std::sqrt(std::abs(at(trainee.arrays[2])) + o.initial_accumulator_value);
          const double free = at(before) - at(gradient) * o.lr / (o.eps + root + o.l2 * o.lr);
          // l1 only holds back a weight that is at 0 or passes it.
          const bool is_free = o.l1 == 0 || free * at(before) > 0;
          const double slack = (format == Format::fp32 ? 1e-5 : 0.02) * (1 + std::abs(free));
          ASSERT_GE(at(trainee.arrays[0]), (is_free ? free : std::min(free, 0.0)) - slack) << seed;
          ASSERT_LE(at(trainee.arrays[0]), (is_free ? free : std::max(free, 0.0)) + slack) << seed;
        }
      }
    }
  }
}

TEST(Ftrl, NoScheduleRescalesWhatWasLearnt) {
  for (const Format format : trained_formats) {
    // The last is far below what 16 bits resolve in one step.
    for (const auto& [factor, steps] : {std::pair(0.1, 2), {0.9, 20}, {0.9995, 600}}) {
      for (const std::optional<double> cap : {std::optional<double>(), {100}}) {
        Trainee trainee({uniform_rows(format, {0})}, Rule::ftrl);
        Optimizer optimizer{.rule = Rule::ftrl, .lr = 1, .eps = 1, .max_row_norm = cap, .l1 = 0.01};
        for (int step = 0; step < 50; ++step) step_toward(trainee, 2, optimizer, {});
        for (int step = 0; step < steps; ++step) {
          optimizer.lr *= factor;
          step_every_row(trainee, uniform_rows(Format::fp32, {1e-6}), optimizer, {});
        }
        for (std::int64_t c = 0; c < example_width; ++c)
          ASSERT_NEAR(trainee.arrays[0].at(0, c), 2, 0.04) << name(format) << ", " << factor;
      }
    }
  }
}

// As version 1 of the state has it: a positive n, and a z that gives a weight of 2 at this rate.
void give_older_state(Trainee& trainee, double lr) {
  trainee.arrays[0] = uniform_rows(trainee.arrays[0].format(), {2});
  std::ranges::fill(trainee.arrays[1].floats(), static_cast<float>(-2 * (1 + 3) / lr));
  std::ranges::fill(trainee.arrays[2].floats(), 9.F);
}

TEST(Ftrl, NoScheduleRescalesAnOlderState) {
  for (const Format format : {Format::bf16, Format::fp16}) {
    for (const int period : {1, 3}) {
      Trainee trainee({uniform_rows(format, {0})}, Rule::ftrl);
      give_older_state(trainee, 1);
      Optimizer optimizer{.rule = Rule::ftrl, .lr = 1, .eps = 1, .rounding = Rounding::nearest};
      for (int step = 1; step <= 600; ++step) {
        step_every_row(trainee, uniform_rows(Format::fp32, {1e-6}), optimizer, {});
        if (step % period == 0) optimizer.lr *= 0.9997;
      }
      EXPECT_EQ(row_values(trainee.arrays[0]), Values{2}) << name(format) << ", " << period;
    }
  }
}

TEST(Ftrl, AnOlderStateKeepsItsFormInTheMemoryOfAnother) {
  Trainee trainee({uniform_rows(Format::bf16, {0})}, Rule::ftrl);
  for (const double lr : {1.0, 0.5, 0.25}) {
    const double gradient = lr == 0.5 ? 1e-4 : 0.01;  // the smaller one leaves n as it was
    give_older_state(trainee, lr);
    for (int step = 0; step < 3; ++step) {
      step_every_row(trainee, uniform_rows(Format::fp32, {gradient}),
                     {.rule = Rule::ftrl, .lr = lr, .eps = 1}, {});
    }
    EXPECT_GE(std::ranges::min(trainee.arrays[2].floats()), 9) << lr;
  }
}

TEST(Ftrl, EverySettingAtOnceFitsInTheRegisters) {
  const Optimizer optimizer{.rule = Rule::ftrl,
                            .weight_decay = 0.1,
                            .clip = 0.5,
                            .grad_scale = 0.5,
                            .max_row_norm = 2,
                            .scale_grad_by_freq = true,
                            .l1 = 0.1};
  for (const Format format : trained_formats) {
    for (const std::int64_t width : {1, 37, 531}) {
      BagTester(1)
          .table({.rows = 5, .width = width, .format = format})
          .bags(3, 3)
          .check_training(optimizer, 2);
    }
  }
}

TEST(Ftrl, StepsTooSmallForSixteenBitsAddUp) {
  for (const Execution& execution : every_isa()) {
    Trainee trainee({uniform_rows(Format::bf16, {1})}, Rule::ftrl);
    const Optimizer optimizer{
        .rule = Rule::ftrl, .lr = 1024, .eps = 0x1p20, .rounding = Rounding::nearest};
    for (int step = 0; step < 256; ++step)
      step_every_row(trainee, uniform_rows(Format::fp32, {1}), optimizer, execution);
    EXPECT_EQ(row_values(trainee.arrays[0]), Values{0.75});
  }
}

}  // namespace
}  // namespace bagjit::test
