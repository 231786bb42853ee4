// Steps in which most rows are looked up once. Those skip the sort, and share their bag's values.
#include <gtest/gtest.h>

#include <numeric>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

TEST(LoneRows, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(90); ++seed) {
    Random random(seed);
    BagTester tester = BagTester::random(
        seed, {.many_tables = seed % 4 == 0, .several_batches = true, .large_share = 0});
    std::vector<TableSpec> tables = tester.spec().tables;
    for (TableSpec& table : tables) {
      table.rows = random.pick({130, 600});
      table.width = random.pick({1, 7, 16, 32, 40, 64, 130});
    }
    tester.tables(tables).bags(random.between(34, 70), 3).lengths(Lengths::random);
    if (seed % 3 == 0) {
      tester.check_backward({.accumulate = seed % 2 == 0, .scale_grad_by_freq = seed % 5 == 0});
    } else {
      const Rule rule = seed % 3 == 1 ? Rule::rowwise_adagrad : rules.at(seed % rules.size());
      tester.check_training({.rule = rule}, 1);
    }
  }
}

// With a stride of 0, bags of different lengths have one gradient row, and must not share its mean.
TEST(LoneRows, MeansOfOneBroadcastGradientStayApart) {
  Ints lengths;
  Values expected;
  for (int bag = 0; bag < 30; ++bag) {
    const int length = lengths.emplace_back(1 << bag % 3);
    expected.insert(expected.end(), length, 16.0 / length / length);
  }
  Ints indices(expected.size());
  std::iota(indices.begin(), indices.end(), 0);
  expected.resize(500);
  const Array gradient = uniform_rows(Format::fp32, {4}, 16);
  Matrix broadcast = gradient.matrix();
  broadcast.rows = std::ssize(lengths);
  broadcast.stride_bytes = 0;
  for (const Execution& execution : every_isa()) {
    const Array table = uniform_rows(Format::fp32, Values(500), 16);
    std::vector<float> sums(500);
    std::int64_t steps = 0;
    train_step({.weight = table.matrix(), .second_moment = sums, .steps = &steps},
               {{indices, Bags::lengths(lengths), Pooling::mean}, broadcast},
               {.rule = Rule::rowwise_adagrad}, execution);
    EXPECT_EQ(Values(sums.begin(), sums.end()), expected);
  }
}

// Wherever a row's two lookups lie, and however many there are in all, it is updated once.
TEST(LoneRows, ARepeatIsFoundAtEveryPlace) {
  const Array gradient = uniform_rows(Format::fp32, Values(1, 1), 1);
  for (const std::int64_t count : {33, 36, 39, 40, 43, 44, 255, 256, 260, 263}) {
    for (std::int64_t place = 1; place < count; ++place) {
      Ints indices(count);
      std::iota(indices.begin(), indices.end(), 0);
      const std::int64_t repeated = indices[place] = place % 2 == 0 ? 0 : place - 1;
      std::vector<float> weights(2000);
      std::vector<float> sums(2000);
      std::int64_t steps = 0;
      train_step({.weight = {weights.data(), 2000, 1}, .second_moment = sums, .steps = &steps},
                 {{indices, Bags::fixed(1, count)}, gradient.matrix()},
                 {.rule = Rule::rowwise_adagrad});
      std::vector<float> expected(count, 1);
      expected.resize(2000);
      expected[place] = 0;
      expected[repeated] = 4;
      ASSERT_EQ(sums, expected) << count << " lookups, with a repeat at " << place;
    }
  }
}

}  // namespace
}  // namespace bagjit::test
