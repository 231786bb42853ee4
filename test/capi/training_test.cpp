// C's backward passes and optimizers give the bits of their C++ namesakes.
#include "fixture.hpp"

namespace bagjit::c_test {
namespace {

TEST_F(CApi, BackwardOfTwoBatches) {
  for (const bool accumulate : {false, true}) {
    Pair gradient(rows, width, 5);
    const std::vector batches{batch, batch};
    const std::vector c_batches{c_batch, c_batch};
    const bagjit_backward_options options{sizeof options, accumulate, !accumulate};
    ASSERT_OK(bagjit_backward(address(gradient.actual.out()), 1, c_batches.data(), 2, &options,
                              nullptr, &report));
    backward({address(gradient.expected.cpp()), 1}, batches,
             {.accumulate = accumulate, .scale_grad_by_freq = !accumulate});
    EXPECT_TRUE(gradient.changed_alike());
    EXPECT_EQ(report.skipped, 2);
  }
}

TEST_F(CApi, SparseBackwardIntoTheSecondTable) {
  Pair values(rows, width, 5);
  std::vector<std::int64_t> found(rows, -1);
  std::vector<std::int64_t> spare(rows);
  c_lookups.table = 1;
  Array unused(rows, width, 6);
  std::vector<bagjit_sparse_gradient> gradients{
      {sizeof(bagjit_sparse_gradient), rows, spare.data(), rows, unused.out(), -1},
      {sizeof(bagjit_sparse_gradient), rows, found.data(), rows, values.actual.out(), -1}};
  ASSERT_OK(bagjit_sparse_backward(gradients.data(), 2, &c_batch, 1, nullptr, nullptr, nullptr));
  SparseGradient gradient{.table_rows = rows, .rows = spare, .values = values.expected.cpp()};
  sparse_backward(gradient, batch);
  EXPECT_TRUE(values.changed_alike());
  EXPECT_EQ(gradients[0].count, 0);
  found.resize(gradients[1].count);
  EXPECT_EQ(found, (std::vector<std::int64_t>{0, 2, 3, 6}));
}

TEST_F(CApi, SampleWeightsBackward) {
  Pair gradient(1, 8, 5);
  ASSERT_OK(bagjit_sample_weights_backward(address(table.in()), 1, &c_batch,
                                           address(gradient.actual.flat_out()), nullptr, nullptr));
  sample_weights_backward(table.cpp(), batch, gradient.expected.values);
  EXPECT_TRUE(gradient.changed_alike());
}

TEST_F(CApi, TrainStepWithEveryRule) {
  for (bagjit_rule rule = BAGJIT_RULE_SGD; rule <= BAGJIT_RULE_LARS; ++rule) {
    SCOPED_TRACE(bagjit_rule_name(rule));
    const int odd = rule % 2;
    const Optimizer optimizer{Rule(rule), 0.3,  0.02, 0.8, 0.7,  0.6,           0.5, 0.1,
                              Decay(odd), 0.75, 1.5,  2.4, true, Rounding(odd), 77};
    const bagjit_optimizer c_optimizer{sizeof c_optimizer,
                                       rule,
                                       0.3,
                                       0.02,
                                       0.8,
                                       0.7,
                                       0.6,
                                       0.5,
                                       1.5,
                                       0.1,
                                       odd,
                                       1,
                                       0.75,
                                       1,
                                       2.4,
                                       1,
                                       odd,
                                       77};
    bagjit_state_size size{sizeof size};
    ASSERT_OK(bagjit_get_state_size(rule, rows, width, &size));

    struct Side {
      std::vector<std::uint16_t> weight;
      Floats first, second;
      std::int64_t steps = 4;
      bool operator==(const Side&) const = default;
    };
    Side c{std::vector<std::uint16_t>(rows * width), Floats(size.first_moment, 0.25F),
           Floats(size.second_moment, 0.5F)};
    ASSERT_OK(bagjit_convert(
        address(table.flat_in()),
        address(bagjit_mutable_vector{c.weight.data(), BAGJIT_FORMAT_BF16, rows * width}),
        nullptr));
    Side cpp = c;
    const auto before = c.weight;
    const bagjit_trained_table trained{
        .struct_size = sizeof trained,
        .weight = {c.weight.data(), BAGJIT_FORMAT_BF16, rows, width, BAGJIT_DENSE},
        .first_moment = c.first.data(),
        .first_moment_size = size.first_moment,
        .second_moment = c.second.data(),
        .second_moment_size = size.second_moment,
        .steps = &c.steps,
        .has_id = 1,
        .id = 9,
        .first_row = 1000};
    ASSERT_OK(bagjit_train_step(&trained, 1, &c_batch, 1, &c_optimizer, nullptr, nullptr));
    const MutableMatrix weight(cpp.weight.data(), Format::bf16, rows, width);
    train_step({weight, cpp.first, cpp.second, &cpp.steps, 9, 1000}, batch, optimizer);
    EXPECT_TRUE(c == cpp);
    EXPECT_NE(c.weight, before);
    EXPECT_EQ(c.steps, 5);
  }
}

TEST_F(CApi, EachRulesOwnSettings) {
  for (const Optimizer& optimizer :
       {Optimizer{.rule = Rule::momentum_sgd, .dampening = 0.25, .maximize = true},
        Optimizer{.rule = Rule::momentum_sgd, .nesterov = true},
        Optimizer{.rule = Rule::adam, .eps = 0.1, .eps_before_correction = true},
        Optimizer{.rule = Rule::adagrad, .initial_accumulator_value = 0.5, .lr_decay = 2},
        Optimizer{.rule = Rule::ftrl, .l1 = 0.25, .l2 = 3}}) {
    bagjit_optimizer c_optimizer = bagjit_default_optimizer();
    c_optimizer.rule = static_cast<bagjit_rule>(optimizer.rule);
    c_optimizer.eps = optimizer.eps;
    c_optimizer.dampening = optimizer.dampening;
    c_optimizer.nesterov = optimizer.nesterov ? 1 : 0;
    c_optimizer.maximize = optimizer.maximize ? 1 : 0;
    c_optimizer.eps_before_correction = optimizer.eps_before_correction ? 1 : 0;
    c_optimizer.initial_accumulator_value = optimizer.initial_accumulator_value;
    c_optimizer.lr_decay = optimizer.lr_decay;
    c_optimizer.l1 = optimizer.l1;
    c_optimizer.l2 = optimizer.l2;

    Pair weight(rows, width, 4);
    const auto [first_size, second_size] = state_size(optimizer.rule, rows, width);
    Floats first(first_size), second(second_size), c_first = first, c_second = second;
    std::int64_t steps = 1, c_steps = 1;
    const bagjit_trained_table c_table{sizeof c_table, weight.actual.out(), c_first.data(),
                                       first_size,     c_second.data(),     second_size,
                                       &c_steps};
    ASSERT_OK(bagjit_train_step(&c_table, 1, &c_batch, 1, &c_optimizer, nullptr, nullptr));
    train_step({weight.expected.cpp(), first, second, &steps}, batch, optimizer);
    EXPECT_TRUE(weight.changed_alike()) << name(optimizer.rule);
  }
}

}  // namespace
}  // namespace bagjit::c_test
