#include <gtest/gtest.h>

#include "support/bag_tester.hpp"

namespace bagjit::test {
namespace {

BagTester random_case(int seed) {
  return BagTester::random(seed, {.many_tables = seed % 4 == 3,
                                  .fp64 = true,
                                  .special_values = true,
                                  .several_batches = true});
}

TEST(Backward, RandomDenseCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(200); ++seed) {
    random_case(seed).check_backward({.scale_grad_by_freq = seed % 5 == 0});
  }
}

TEST(Backward, RandomAccumulatingCasesMatchTheModel) {
  for (int seed = 1000; seed < 1000 + case_count(150); ++seed) {
    random_case(seed).check_backward({.accumulate = true, .scale_grad_by_freq = seed % 5 == 0});
  }
}

TEST(Backward, RandomSparseCasesMatchTheModel) {
  for (int seed = 2000; seed < 2000 + case_count(150); ++seed) {
    random_case(seed).check_sparse_backward({.scale_grad_by_freq = seed % 5 == 0});
  }
}

TEST(Backward, RandomSampleWeightCasesMatchTheModel) {
  for (int seed = 3000; seed < 3000 + case_count(120); ++seed) {
    const Format format = Random(seed).pick(float_formats);
    random_case(seed).pooling(Pooling::sum).weights(format).check_sample_weights_backward();
  }
}

TEST(Backward, EveryTailOfEveryFormat) {
  for (const Format format : float_formats) {
    for (int width = 0; width <= 66; ++width) {
      BagTester tester(width);
      tester.table({.width = width, .format = format}).output(format).on(every_isa());
      tester.pooling(Pooling::max).check_sparse_backward();
      tester.pooling(Pooling::mean).check_backward({.accumulate = true});
      tester.pooling(Pooling::sum).weights(format).check_backward();
      tester.check_sample_weights_backward();
    }
  }
}

TEST(Backward, WidestRows) {
  for (const std::int64_t width : {max_width - 1, max_width}) {
    BagTester tester;
    tester.table({.rows = 3, .width = width}).output(Format::bf16).bags(2, 3).on(every_isa());
    tester.pooling(Pooling::max).check_backward();
    tester.pooling(Pooling::sum).weights(Format::fp32).check_sparse_backward();
    tester.check_sample_weights_backward();
  }
}

TEST(Backward, HotRowsAroundTheEndOfARun) {
  for (const int hits : {511, 512, 513, 1024, 1025, 20'000}) {
    for (const Pooling pooling : poolings) {
      BagTester tester;
      tester.pooling(pooling).form(Bags::Form::fixed).bags(hits, 1).hot_share(1).check_backward();
    }
  }
}

TEST(Backward, RowNumbersThatNeedSeveralSortingPasses) {
  for (const std::int64_t rows : {255, 257, 2049, 70'000}) {
    BagTester(rows).table({.rows = rows, .width = 2}).bags(2000, 20).check_sparse_backward();
  }
}

TEST(Backward, OneTableWithEveryPooling) {
  BagTester tester;
  tester.table({.rows = 9, .width = 37}).weights(Format::fp32).bags(400, 12).batches(2);
  tester.features({{.pooling = Pooling::max, .weighted = false},
                   {.pooling = Pooling::sum, .padding_idx = 3},
                   {.pooling = Pooling::mean, .weighted = false},
                   {.pooling = Pooling::sum, .weighted = false}});
  tester.check_backward();
  tester.check_sparse_backward({.scale_grad_by_freq = true});
  tester.check_sample_weights_backward();
}

TEST(Backward, OnlyLargeCallsLeaveTheCallingThread) {
  Pool pool(3);
  BagTester tester;
  tester.on({{.executor = &pool}}).check_backward();
  EXPECT_EQ(pool.tasks_run(), 0);
  tester.table({.rows = 300, .width = 32}).bags(1000, 24).check_backward();
  EXPECT_GE(pool.tasks_run(), 2);
}

}  // namespace
}  // namespace bagjit::test
