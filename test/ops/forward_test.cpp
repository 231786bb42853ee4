#include <gtest/gtest.h>

#include "support/bag_tester.hpp"

namespace bagjit::test {
namespace {

TEST(Forward, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(400); ++seed) {
    BagTester::random(seed, {.pruned = true, .fp64 = true, .special_values = true}).check_forward();
  }
}

TEST(Forward, RandomManyTableCasesMatchTheModel) {
  const Variety variety{.many_tables = true, .pruned = true, .fp64 = true, .special_values = true};
  for (int seed = 0; seed < case_count(120); ++seed) {
    BagTester::random(seed, variety).check_forward();
  }
}

TEST(Forward, EveryTailOfEveryFormat) {
  for (const Format format : float_formats) {
    for (int width = 0; width <= 66; ++width) {
      BagTester tester(width);
      tester.table({.width = width, .format = format}).output(format).on(every_isa());
      for (const Pooling pooling : poolings) tester.pooling(pooling).check_forward();
    }
  }
}

TEST(Forward, WidestRows) {
  for (const std::int64_t width : {max_width - 1, max_width}) {
    BagTester tester;
    tester.table({.rows = 3, .width = width, .format = Format::bf16}).bags(2, 3).on(every_isa());
    for (const Pooling pooling : poolings) tester.pooling(pooling).check_forward();
  }
}

TEST(Forward, NoBagsNoLookupsOrNoRows) {
  for (const Pooling pooling : poolings) {
    BagTester().pooling(pooling).bags(0, 0).check_forward();
    BagTester().pooling(pooling).bags(5, 0).check_forward();
    BagTester().pooling(pooling).table({.rows = 0}).bags(0, 0).check_forward();
  }
}

TEST(Forward, OnlyLargeCallsLeaveTheCallingThread) {
  Pool pool(3);
  BagTester tester;
  tester.on({{.executor = &pool}}).check_forward();
  EXPECT_EQ(pool.tasks_run(), 0);
  // No larger than the least of the random cases that are meant to be split.
  tester.table({.rows = 300, .width = 32}).bags(1000, 24).check_forward();
  EXPECT_GE(pool.tasks_run(), 2);
}

TEST(Renorm, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(100); ++seed) {
    Random random(seed);
    BagTester::random(seed, {.fp64 = true})
        .check_renorm({.max_norm = random.pick({0.3, 0.95, 2.7, 11.0}),
                       .norm_type = random.pick<double>({2, 2, 1, 0.5, 3, INFINITY})});
  }
}

}  // namespace
}  // namespace bagjit::test
