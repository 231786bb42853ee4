// C's prepared operations give the bits of C++'s calls.
#include "fixture.hpp"

namespace bagjit::c_test {
namespace {

// The fixture's lookups as a request, flat and by feature.
class CApiPrepared : public CApi {
 protected:
  bagjit_feature feature{.struct_size = sizeof feature, .has_padding_idx = 1, .padding_idx = 1};
  bagjit_signature signature{sizeof signature,   BAGJIT_FORMAT_FP32,
                             BAGJIT_INDEX_INT32, 1,
                             BAGJIT_INDEX_INT16, 1,
                             BAGJIT_FORMAT_FP32, 1};
  bagjit_feature_input input{sizeof input, c_lookups.indices, c_lookups.bags,
                             c_lookups.sample_weights};
  std::vector<bagjit_request> requests{
      {sizeof(bagjit_request), input.indices, input.bags, input.sample_weights},
      {.struct_size = sizeof(bagjit_request), .by_feature = &input, .feature_count = 1}};
  bagjit_table c_table{sizeof c_table, table.in()};
  bagjit_prepared_forward* prepared = nullptr;

  void TearDown() override { bagjit_prepared_forward_destroy(prepared); }
};

TEST_F(CApiPrepared, ForwardAndItsTunedForm) {
  bagjit_prepared_forward* plain = nullptr;
  ASSERT_OK(bagjit_prepared_forward_create(&c_table, 1, &feature, 1, &signature, nullptr, &plain));
  const auto check = [&](const bagjit_prepared_forward* operation) {
    EXPECT_EQ(bagjit_prepared_forward_output_width(operation), width);
    for (const bagjit_request& request : requests) {
      Pair output(4, width, 4);
      report.skipped = -1;
      ASSERT_OK(bagjit_prepared_forward_run(operation, &request, address(output.actual.out()),
                                            nullptr, &report));
      forward(table.cpp(), lookups, output.expected.cpp());
      EXPECT_TRUE(output.changed_alike());
      EXPECT_EQ(report.skipped, 1);
    }
  };
  check(plain);
  ASSERT_OK(bagjit_prepared_forward_tuned(plain, requests.data(), 2, &prepared));
  bagjit_prepared_forward_destroy(plain);
  check(prepared);
}

TEST_F(CApiPrepared, ForwardKeepsItsExecutorAndRecordsWinners) {
  constexpr std::int64_t bags = 20'000;
  int calls = 0;
  bagjit_executor executor{sizeof executor, &calls, 2,
                           [](void* pool, std::int64_t count, bagjit_task task, void* context) {
                             ++*static_cast<int*>(pool);
                             while (count-- > 0) task(context, count);
                           }};
  const bagjit_execution execution{.struct_size = sizeof execution, .executor = &executor};
  feature.pooling = BAGJIT_POOLING_MAX;
  signature = {.struct_size = sizeof signature, .index_type = BAGJIT_INDEX_INT32, .winners = 1};
  ASSERT_OK(
      bagjit_prepared_forward_create(&c_table, 1, &feature, 1, &signature, &execution, &prepared));
  executor = {};

  const std::vector<std::int32_t> sixes(bags, 6);
  std::vector<std::int32_t> winners(bags * width);
  Array output(bags, width, 0);
  const bagjit_request request{
      sizeof request, {sixes.data(), BAGJIT_INDEX_INT32, bags}, {BAGJIT_BAGS_FIXED, {}, bags, 1}};
  const bagjit_forward_options options{sizeof options, winners.data(), bags * width};
  ASSERT_OK(
      bagjit_prepared_forward_run(prepared, &request, address(output.out()), &options, nullptr));
  EXPECT_EQ(calls, 1);
  EXPECT_EQ(winners, std::vector<std::int32_t>(bags * width, 6));
  EXPECT_EQ(output.values.back(), table.values.back());
}

TEST_F(CApiPrepared, Training) {
  Pair weight(rows, width, 5);
  std::int64_t steps = 0;
  std::int64_t c_steps = 0;
  const bagjit_trained_table trained{
      .struct_size = sizeof trained, .weight = weight.actual.out(), .steps = &c_steps};
  bagjit_prepared_training* training = nullptr;
  ASSERT_OK(bagjit_prepared_training_create(&trained, 1, &feature, 1,
                                            address(bagjit_default_optimizer()), &signature,
                                            nullptr, &training));
  const bagjit_step_options faster{sizeof faster, 1, 0.5};
  ASSERT_OK(bagjit_prepared_training_step(training, requests.data(), address(grad.in()), &faster,
                                          nullptr));
  ASSERT_OK(
      bagjit_prepared_training_step(training, &requests[1], address(grad.in()), nullptr, &report));
  bagjit_prepared_training_destroy(training);
  for (const double lr : {0.5, 0.01})
    train_step({.weight = weight.expected.cpp(), .steps = &steps}, batch, {.lr = lr});
  EXPECT_TRUE(weight.changed_alike());
  EXPECT_EQ(c_steps, 2);
  EXPECT_EQ(report.skipped, 1);
}

TEST_F(CApiPrepared, NamesWhatIsWrong) {
  const auto refused = [](bagjit_status status, const std::string& start) {
    EXPECT_NE(status, BAGJIT_OK) << start;
    EXPECT_TRUE(std::string(bagjit_last_error()).starts_with(start)) << bagjit_last_error();
  };
  Array output(4, width, 0);
  const auto run = [&](const void* request) {
    return bagjit_prepared_forward_run(prepared, static_cast<const bagjit_request*>(request),
                                       address(output.out()), nullptr, nullptr);
  };
  refused(run(requests.data()), "prepared = NULL");
  refused(
      bagjit_prepared_training_step(nullptr, requests.data(), address(grad.in()), nullptr, nullptr),
      "prepared = NULL");
  refused(bagjit_prepared_forward_create(&c_table, 1, nullptr, 0, &signature, nullptr, nullptr),
          "prepared = NULL");
  auto* stale = reinterpret_cast<bagjit_prepared_forward*>(&output);
  refused(bagjit_prepared_forward_create(&c_table, 1, nullptr, 0, nullptr, nullptr, &stale),
          "signature = NULL");
  EXPECT_EQ(stale, nullptr);
  EXPECT_EQ(bagjit_prepared_forward_output_width(nullptr), 0);
  bagjit_prepared_training_destroy(nullptr);

  ASSERT_OK(
      bagjit_prepared_forward_create(&c_table, 1, nullptr, 0, &signature, nullptr, &prepared));
  refused(run(nullptr), "request = NULL");
  struct {
    bagjit_request known;
    std::int64_t later_field;
  } newer{requests[1], 0};
  newer.known.struct_size = sizeof newer;
  ASSERT_OK(run(&newer));
  newer.later_field = 1;
  refused(run(&newer), "request.struct_size");
  input.indices.type = 256;
  refused(run(&requests[1]), "request.by_feature[0].indices.type = 256");
  requests[1].feature_count = -1;
  refused(run(&requests[1]), "request.feature_count = -1");
}

}  // namespace
}  // namespace bagjit::c_test
