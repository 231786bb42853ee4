// Short bags of varying length, which are dealt into hands of one length, 64 bags at a time.
#include <gtest/gtest.h>

#include <limits>
#include <numeric>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

TEST(RaggedBags, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(240); ++seed) {
    const Variety variety{.many_tables = seed % 4 == 0,
                          .quantized = seed % 3 == 0,
                          .pruned = true,
                          .fp64 = seed % 3 != 0,
                          .special_values = true,
                          .large_share = 0,
                          .fp8 = seed % 9 == 0};
    Random random(seed);
    BagTester tester = BagTester::random(seed, variety);
    std::vector<TableSpec> tables = tester.spec().tables;
    for (TableSpec& table : tables)
      table.width = random.pick({1, 2, 3, 4, 7, 8, 16, 24, 33, 64, 128});
    tester.tables(tables)
        .form(random.pick({Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths}))
        .bags(random.pick({32, 33, 40, 63, 64, 65, 128, 131}), random.pick({2, 5, 18}))
        .lengths(Lengths::mostly_short)
        .check_forward();
  }
}

// Past the inner caches, the library's own choice prefetches one deal ahead.
TEST(RaggedBags, ALargeTableIsPrefetched) {
  BagTester tester;
  tester.table({.rows = 70'000, .width = 16}).bags(300, 9).lengths(Lengths::mostly_short);
  tester.on(every_isa()).check_forward();
}

TEST(RaggedBags, OneFeatureIsSharedAmongThreads) {
  Pool pool(3);
  BagTester tester;
  tester.table({.rows = 300, .width = 16}).bags(9000, 9).lengths(Lengths::mostly_short);
  tester.on({on_threads(1, Isa::portable), {.executor = &pool}});
  for (const Pooling pooling : {Pooling::sum, Pooling::max})
    tester.pooling(pooling).check_forward();
  EXPECT_GE(pool.tasks_run(), 4);
}

// Lengths of 0, 1 and 2 in turn, and one bag that is too long for a byte.
Ints ragged_lengths() {
  Ints lengths(330);
  for (std::size_t bag = 0; bag < lengths.size(); ++bag) lengths[bag] = static_cast<int>(bag % 3);
  lengths[70] = 257;
  return lengths;
}

TEST(RaggedBags, ALongBagAmongShortOnesIsWhole) {
  const Ints lengths = ragged_lengths();
  const Ints indices(std::reduce(lengths.begin(), lengths.end()), 0);
  const Array table = uniform_rows(Format::fp32, {1}, 4);
  const Values sums =
      result_of(uniform_rows(Format::fp32, Values(lengths.size(), -1), 4),
                [&](const MutableMatrix& output, const Execution& execution) {
                  forward(table.matrix(), {indices, Bags::lengths(lengths)}, output, {}, execution);
                });
  EXPECT_EQ(sums, Values(lengths.begin(), lengths.end()));
}

TEST(RaggedBags, WeightsByPositionStartAgainInEachBag) {
  Ints lengths = ragged_lengths();
  lengths[70] = 5;
  const Ints indices(std::reduce(lengths.begin(), lengths.end()), 0);
  const std::vector<float> weights{1, 2, 4, 8, 16};
  const Array start = uniform_rows(Format::fp32, Values(lengths.size(), -1), 4);
  const Array table = uniform_rows(Format::fp32, {1}, 4);
  const auto first_positions = [&](std::size_t count) {
    return Lookups{.indices = indices,
                   .bags = Bags::lengths(lengths),
                   .sample_weights = std::span(weights).first(count),
                   .weights_by_position = true};
  };
  const Values sums = result_of(start, [&](const MutableMatrix& output, const Execution& on) {
    forward(table.matrix(), first_positions(5), output, {}, on);
  });
  Values expected;
  for (const std::int64_t length : lengths) expected.push_back((1 << length) - 1);
  EXPECT_EQ(sums, expected);
  check_refused(invalid, {"bags[70]"},
                [&] { forward(table.matrix(), first_positions(4), start.matrix()); });
}

TEST(RaggedBags, EveryBadOffsetLengthAndIndexIsNamed) {
  const Ints lengths = ragged_lengths();
  Ints offsets{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  const Ints indices(offsets.back(), 0);
  const Array table = uniform_rows(Format::fp32, {1}, 4);
  const Array output(Format::fp32, std::ssize(lengths), 4);
  const auto with = [](Ints values, std::size_t place, std::int64_t value) {
    values[place] = value;
    return values;
  };
  for (const Execution& execution : every_isa()) {
    const auto refuses = [&](ErrorCode code, const std::string& phrase, const Ints& rows,
                             Bags bags) {
      check_refused(code, {phrase}, [&] {
        forward(table.matrix(), {rows, bags}, output.matrix(), {}, execution);
      });
    };
    for (std::size_t bag = 3; bag < lengths.size(); ++bag) {
      const std::int64_t wrapped = std::int64_t{1} << 32;
      for (const std::int64_t bad :
           {std::int64_t{-1}, offsets[bag - 1] - 1, offsets.back() + 1, offsets[bag] + wrapped,
            std::numeric_limits<std::int64_t>::min()})
        refuses(invalid, text("offsets[", bag, "]"), indices,
                Bags::offsets(with(offsets, bag, bad)));
      for (const std::int64_t bad : {std::int64_t{-1}, lengths[bag] + wrapped})
        refuses(invalid, text("lengths[", bag, "]"), indices,
                Bags::lengths(with(lengths, bag, bad)));
    }
    for (std::size_t place = 0; place < indices.size(); ++place) {
      refuses(ErrorCode::bad_index, text("indices[", place, "]"), with(indices, place, 1),
              Bags::offsets(offsets));
    }
  }
}

}  // namespace
}  // namespace bagjit::test
