#include <gtest/gtest.h>

#include "model/optimizers.hpp"
#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

class EachRule : public testing::TestWithParam<Rule> {
 protected:
  // Each rule meets other cases.
  static int first_seed() { return 100 * static_cast<int>(GetParam()); }
};

TEST_P(EachRule, FollowsTheModelForTwentySteps) {
  for (const Format format : float_formats) {
    // The second is wider than all the vector registers together.
    for (const std::int64_t width : {19, 531}) {
      BagTester(first_seed())
          .table({.rows = 5, .width = width, .format = format})
          .bags(3, 3)
          .check_training({.rule = GetParam(), .lr = 0.05, .weight_decay = 0.01}, case_count(20));
    }
  }
}

TEST_P(EachRule, RandomCasesMatchTheModel) {
  for (int seed = first_seed(); seed < first_seed() + case_count(32); ++seed) {
    BagTester::random(seed, {.many_tables = seed % 3 == 0, .several_batches = true})
        .check_training(random_optimizer(seed, GetParam()), 2);
  }
}

TEST_P(EachRule, ThreadsShareAHotRowOfATableWithEveryPooling) {
  BagTester(first_seed())
      .tables({{.rows = 3, .width = 40, .format = Format::bf16}, {.rows = 900, .width = 24}})
      .features({{.table = 0, .pooling = Pooling::mean},
                 {.table = 1},
                 {.table = 0, .pooling = Pooling::max},
                 {.table = 0, .padding_idx = 1}})
      .bags(300, 16)
      .batches(2)
      .hot_share(0.6)
      .check_training(random_optimizer(first_seed(), GetParam()), 2);
}

TEST_P(EachRule, ARateOfZeroMovesNoRow) {
  const Ints indices{0, 1, 2, 3, 4};
  const Array ones = uniform_rows(Format::fp32, Values(5, 1));
  const std::array batch{Batch{{.indices = indices, .pooling = Pooling::none}, ones.matrix()}};
  const Optimizer optimizer{.rule = GetParam(), .lr = 0, .weight_decay = 0.1, .max_row_norm = 1};
  for (const Format format : float_formats) {
    for (const Execution& execution : every_isa()) {
      Trainee trainee({powers_of_two(format)}, GetParam());
      trainee.step(batch, optimizer, execution);
      EXPECT_EQ(row_values(trainee.arrays[0]), (Values{1, 2, 4, 8, 16}));
    }
  }
}

TEST_P(EachRule, WidestRows) {
  BagTester()
      .table({.rows = 2, .width = max_width - 1, .format = Format::bf16})
      .bags(2, 3)
      .on(every_isa())
      .check_training({.rule = GetParam(), .max_row_norm = 100}, 1);
}

TEST_P(EachRule, StateHasTheDocumentedSize) {
  const StateSize size = state_size(GetParam(), 7, 5);
  EXPECT_EQ(size.first_moment, 7 * model::first_moment_width(GetParam(), 5));
  EXPECT_EQ(size.second_moment, 7 * model::second_moment_width(GetParam(), 5));
}

TEST_P(EachRule, NewNumbersMakeNoKernel) {
  const Workload work(BagTester().table({.format = Format::bf16}).spec());
  for (const Execution& execution : every_isa()) {
    Trainee trainee(work.arrays, GetParam());
    const auto step_with = [&](double x) {
      trainee.step(work.batches,
                   {GetParam(), x, x, x, x, x, x, x, Decay::l2, x, x, x, false,
                    Rounding::stochastic, static_cast<std::uint64_t>(100 * x)},
                   execution);
    };
    step_with(0.5);
    const std::int64_t misses = cache_stats().misses;
    for (const double x : {0.25, 0.01, 0.9}) step_with(x);
    EXPECT_EQ(cache_stats().misses, misses);
  }
}

TEST_P(EachRule, TwoBatchesAreTheirConcatenation) {
  const Workload work(BagTester().pooling(Pooling::none).bags(3000, 1).hot_share(0.5).spec());
  const Ints& indices = work.model_batches[0].indices;
  std::array halves{work.batches[0], work.batches[0]};
  halves[0].lookups.indices = std::span(indices).first(1001);
  halves[0].grad_output.rows = 1001;
  halves[1].lookups.indices = std::span(indices).subspan(1001);
  halves[1].grad_output.rows = 1999;
  halves[1].grad_output.data = static_cast<const float*>(halves[0].grad_output.data) + 1001 * 19;
  Trainee whole(work.arrays, GetParam());
  Trainee split = whole.clone();
  whole.step(work.batches, {.rule = GetParam()}, on_threads(1));
  split.step(halves, {.rule = GetParam()}, on_threads(3));
  split.check_same_bits(whole);
}

TEST_P(EachRule, ASplitTableHoldsTheBitsOfAnFp32Table) {
  const WorkloadSpec small{.tables = {{.rows = 6, .width = 37}}, .bags = 3, .longest_bag = 3};
  check_split_training(small, {.rule = GetParam(), .weight_decay = 0.01}, case_count(1000),
                       every_isa());
  for (int seed = first_seed(); seed < first_seed() + case_count(6); ++seed) {
    WorkloadSpec spec = BagTester::random(seed, {.several_batches = true}).spec();
    spec.tables[0].format = Format::fp32;
    check_split_training(spec, random_optimizer(seed, GetParam()), 1, every_execution());
  }
}

INSTANTIATE_TEST_SUITE_P(Train, EachRule, testing::ValuesIn(rules),
                         [](const auto& info) { return name(info.param); });

// Gradients of 1 sum exactly, so a single lost hit shows in the first moment.
TEST(Train, PartialRowwiseAdamWithOneRowHitAHundredThousandTimes) {
  const Ints indices(100'000, 3);
  const Optimizer optimizer{.rule = Rule::partial_rowwise_adam};
  for (int width = 1; width <= 32; width += sanitized ? 13 : 1) {
    model::Row gradient;
    for (int c = 0; c < width; ++c) gradient.emplace_back(c % 2 == 0 ? c + 1 : -c);
    const Array grad_output(Format::bf16, {gradient}, width);
    const Batch batch{{indices, Bags::fixed(1, 100'000)}, grad_output.matrix()};
    const Array table = uniform_rows(Format::fp32, {1, 2, 4, 8, 16}, width);
    const Arrays result = same_bits_on(every_execution(), [&](const Execution& execution) {
      Trainee trainee({table}, optimizer.rule);
      trainee.step({&batch, 1}, optimizer, execution);
      return trainee.arrays;
    });
    for (model::Bounded& g : gradient) g = g.value * 100'000;
    model::Trained expected{table.values(), model::zeros(5, width), model::zeros(5, 1)};
    model::update(expected, {{3, gradient}}, optimizer, 1);
    result[0].check_close(expected.weight);
    result[1].check_close(expected.first_moment);
    result[2].check_close(expected.second_moment);
  }
}

TEST(Train, TheTrustRatioIsOneWhereANormIsZero) {
  const Ints indices{0, 1};
  const Array grad_output = uniform_rows(Format::fp32, {2, 0});
  const Batch batch{{.indices = indices, .pooling = Pooling::none}, grad_output.matrix()};
  for (const Rule rule : {Rule::lamb, Rule::partial_rowwise_lamb, Rule::lars}) {
    for (const Execution& execution : every_isa()) {
      Trainee trainee({uniform_rows(Format::fp32, {0, 3})}, rule);
      trainee.step({&batch, 1}, {.rule = rule, .lr = 0.25}, execution);
      const Values weights = row_values(trainee.arrays[0]);
      EXPECT_NEAR(weights[0], rule == Rule::lars ? -0.5 : -0.25, 1e-6) << name(rule);
      EXPECT_EQ(weights[1], 3) << name(rule);
    }
  }
}

// The one weight of a table that starts at 1, after a step with each gradient.
double weight_after(const Optimizer& optimizer, const Values& gradients) {
  const Ints indices{0};
  Trainee trainee({uniform_rows(Format::fp32, {1})}, optimizer.rule);
  for (const double gradient : gradients) {
    const Array grad_output = uniform_rows(Format::fp32, {gradient});
    const Batch batch{{.indices = indices, .pooling = Pooling::none}, grad_output.matrix()};
    trainee.step({&batch, 1}, optimizer, {});
  }
  return row_values(trainee.arrays[0])[0];
}

TEST(Train, EachSettingHasItsKnownEffect) {
  const Optimizer momentum{.rule = Rule::momentum_sgd, .lr = 1, .momentum = 0.5};
  EXPECT_EQ(weight_after(momentum, {1, 1}), -1.5);
  Optimizer varied = momentum;
  varied.dampening = 0.25;
  EXPECT_EQ(weight_after(varied, {1, 1}), -1.25);
  varied = momentum;
  varied.nesterov = true;
  EXPECT_EQ(weight_after(varied, {1, 1}), -2.25);
  EXPECT_EQ(weight_after({.lr = 1, .momentum = 0.5}, {1, 1}), -1);  // sgd has no momentum
  EXPECT_EQ(weight_after({.lr = 1, .weight_decay = 0.5, .maximize = true}, {2}), 2.5);
  EXPECT_EQ(weight_after({.rule = Rule::adagrad, .lr = 1, .initial_accumulator_value = 7}, {3}),
            0.25);
  EXPECT_EQ(weight_after({.rule = Rule::adagrad, .lr = 1, .lr_decay = 3}, {0, 2}), 0.75);

  // Away from 0, the step is g / ((beta + |g|) / lr + l2). One that just passes 0 stops there.
  EXPECT_EQ(weight_after({.rule = Rule::ftrl, .lr = 0.5, .eps = 3, .l1 = 1, .l2 = 2}, {4}), 0.75);
  EXPECT_EQ(weight_after({.rule = Rule::ftrl, .lr = 2, .eps = 1, .l1 = 1}, {4}), 0);
  EXPECT_EQ(weight_after({.rule = Rule::ftrl, .eps = 0}, {0}), 1);
  EXPECT_TRUE(std::isnan(weight_after({.rule = Rule::ftrl}, {NAN})));
}

TEST(Train, ASettingThatItsRuleLacksIsRefused) {
  const auto check = [](const char* phrase, const Optimizer& optimizer) {
    check_refused(ErrorCode::invalid_argument, {phrase}, [&] { weight_after(optimizer, {1}); });
  };
  check("dampening = 0.5", {.dampening = 0.5});
  check("nesterov", {.rule = Rule::lars, .nesterov = true});
  check("eps_before_correction", {.rule = Rule::adagrad, .eps_before_correction = true});
  check("initial_accumulator_value", {.rule = Rule::adam, .initial_accumulator_value = 1});
  check("lr_decay", {.rule = Rule::ftrl, .lr_decay = 1});
  check("l1 = 1", {.l1 = 1});
  check("l2 = -1", {.rule = Rule::ftrl, .l2 = -1});
  check("with nesterov", {.rule = Rule::momentum_sgd, .dampening = 0.5, .nesterov = true});
  check("decoupled", {.rule = Rule::ftrl, .weight_decay = 1, .decay = Decay::decoupled});
}

TEST(Train, LowHalvesMustFitABf16Table) {
  const auto check = [](const char* phrase, Format format, std::size_t count, bool apart = true) {
    Trainee trainee({powers_of_two(format)}, Rule::sgd);
    std::vector<std::uint16_t> low(count);
    TrainedTable table = trainee.views()[0];
    table.low_halves = {apart ? low.data() : static_cast<std::uint16_t*>(table.weight.data), count};
    check_refused(ErrorCode::invalid_argument, {"low_halves", phrase}, [&] {
      train_step({&table, 1}, {}, {});
    });
  };
  check("only for bf16", Format::fp16, 5 * example_width);
  check("one for each weight", Format::bf16, 5);
  check("overlap", Format::bf16, 5 * example_width, false);
}

// Most of these rows are hit once, and so are not sorted.
TEST(Train, RowsHitOnceAndRowsHitAgainMixInALargeTable) {
  for (const std::int64_t bags : {12, 2000}) {
    BagTester tester(bags);
    tester.table({.rows = 40'000, .width = 3}).bags(bags, 12).hot_share(0.1);
    tester.check_training({.rule = Rule::rowwise_adagrad}, 1);
    tester.weights(Format::fp32).check_sparse_backward();
  }
}

TEST(Train, AStepWithoutLookupsOnlyCounts) {
  BagTester().bags(0, 0).check_training({.rule = Rule::adam}, 2);
}

}  // namespace
}  // namespace bagjit::test
