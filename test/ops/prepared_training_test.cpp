// What is special to prepared training. Its bits are compared with train_step's in every test of
// training: see support/training.cpp.
#include <gtest/gtest.h>

#include <cmath>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

class PreparedSteps : public testing::Test {
 protected:
  static constexpr Optimizer adam{.rule = Rule::adam, .lr = 0.25};

  void check_step_refused(const Signature& signature, const Request& given,
                          const std::vector<std::string>& phrases,
                          const StepOptions& options = {}) {
    PreparedTraining training(trainee.views(), {}, adam, signature);
    const Trainee before = trainee.clone();
    check_refused(invalid, phrases, [&] { training.step(given, gradient.matrix(), options); });
    trainee.check_same_bits(before);
  }

  Trainee trainee{{powers_of_two(), powers_of_two(Format::bf16)}, adam.rule};
  Array gradient = uniform_rows(Format::fp32, {1, -3}, 2 * example_width);
  Ints indices{0, 1, 4, 1};
  Request request{indices, Bags::fixed(4, 1)};
  std::array<FeatureInput, 2> inputs{{{std::span(indices).first(2), Bags::fixed(2, 1)},
                                      {std::span(indices).last(2), Bags::fixed(2, 1)}}};
};

TEST_F(PreparedSteps, FollowTheRateAndTheCountOfSteps) {
  Trainee right = trainee.clone();
  const std::array features{Feature{0}, Feature{1}};
  const std::array batch{
      Batch{{.indices = indices, .bags = request.bags, .features = features}, gradient.matrix()}};
  PreparedTraining made(trainee.views(), {}, adam, {});
  PreparedTraining training = std::move(made);
  for (const std::optional<double> lr : {std::optional(0.5), {}, {0}, {0.125}, {}}) {
    Optimizer optimizer = adam;
    optimizer.lr = lr.value_or(adam.lr);
    right.step(batch, optimizer, {});
    training.step(request, gradient.matrix(), {.lr = lr});
    trainee.check_same_bits(right);
    trainee.steps[1] = right.steps[1] += 100;
  }
}

TEST_F(PreparedSteps, BadSettingsAreRefusedWhenItIsMade) {
  std::vector<TrainedTable> tables = trainee.views();
  const auto refused = [&](const std::vector<std::string>& phrases,
                           const std::vector<Feature>& features = {},
                           const Optimizer& optimizer = adam, const Signature& signature = {},
                           const Execution& execution = {}) {
    check_refused(invalid, phrases,
                  [&] { PreparedTraining(tables, features, optimizer, signature, execution); });
  };
  refused({"features[1].table = 2"}, {{0}, {2}});
  refused({"beta1"}, {}, {.rule = Rule::adam, .beta1 = 1});
  refused({"tables[0].first_moment"}, {}, {.rule = Rule::sgd});
  refused({"features[0].pooling"}, {{0, Pooling::mean}}, adam, {.sample_weights = Format::fp32});
  refused({"fp64"}, {}, adam, {.output = Format::fp64});
  refused({"fp64"}, {}, adam, {.sample_weights = Format::fp64});
  refused({"signature.index_type"}, {}, adam, {.index_type = static_cast<IndexType>(3)});
  Workspace workspace;
  refused({"workspace"}, {}, adam, {}, {.workspace = &workspace});
  tables[1].first_moment = tables[0].first_moment;
  refused({"overlaps"});
  tables[0].weight.stride_bytes = example_width;
  refused({"stride_bytes = 37"});
  tables.clear();
  refused({"tables"});
}

TEST_F(PreparedSteps, ABadRequestChangesNothing) {
  const std::vector<float> weights(4, 1);
  check_step_refused({.index_type = IndexType::int32}, request, {"indices", "signature"});
  check_step_refused({.index_type = IndexType::int32}, {.by_feature = inputs},
                     {"by_feature[0].indices", "signature"});
  check_step_refused({.output = Format::bf16}, request, {"grad_output", "bf16", "signature"});
  check_step_refused({}, {indices, request.bags, weights}, {"sample_weights", "signature"});
  check_step_refused({.sample_weights = Format::fp32}, request, {"sample_weights", "signature"});
  check_step_refused({}, request, {"lr"}, {.lr = NAN});
  check_step_refused({}, {indices, Bags::fixed(2, 2)}, {"grad_output has shape"});
  check_step_refused({}, {.by_feature = std::span(inputs).first(1)}, {"by_feature", "2"});
  check_step_refused({}, {.indices = indices, .by_feature = inputs}, {"by_feature", "indices"});
  inputs[1].bags = Bags::fixed(1, 2);
  check_step_refused({}, {.by_feature = inputs}, {"by_feature[1]", "bags"});
  inputs[0].bags = inputs[1].bags;
  check_step_refused({}, {.by_feature = inputs}, {"grad_output has shape"});
  inputs = {};
  inputs[0].bags = inputs[1].bags = Bags::fixed(2, 0);
  inputs[1].indices = {trainee.arrays[0].matrix().data, IndexType::int64, 2};
  check_step_refused({}, {.by_feature = inputs}, {"overlaps by_feature[1].indices"});
}

TEST_F(PreparedSteps, GoOnAfterABadIndex) {
  PreparedTraining training(trainee.views(), {}, adam, {});
  const Trainee before = trainee.clone();
  indices[3] = 5;
  check_refused(ErrorCode::bad_index, {"by_feature[1].indices[1] = 5", "tables[1]"},
                [&] { training.step({.by_feature = inputs}, gradient.matrix()); });
  trainee.check_same_bits(before);
  indices[3] = 1;
  training.step({.by_feature = inputs}, gradient.matrix());
  EXPECT_NEAR(trainee.arrays[0].at(1, 0), 2.25, 1e-6);
  EXPECT_EQ(trainee.steps, (Ints{1, 1}));
}

}  // namespace
}  // namespace bagjit::test
