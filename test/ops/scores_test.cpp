// Scores: each index's row times its bag's query, and every row times every query.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

// On rows of `example_width` equal values, and queries whose first value is all they have.
Values scores_of(const Table& table, const Lookups& lookups, const Values& firsts) {
  model::Grid grid = model::zeros(std::ssize(firsts), example_width);
  for (std::size_t bag = 0; bag < firsts.size(); ++bag) grid[bag][0] = firsts[bag];
  const Array queries(Format::fp32, grid, example_width);
  return result_of({Format::fp32, lookups.indices.size, 1}, [&](const MutableMatrix& out,
                                                                const Execution& execution) {
    score(table, lookups, queries.matrix(), {out.data, out.format, out.rows}, execution);
  });
}

TEST(Scores, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(120); ++seed) {
    const Variety variety{.quantized = seed % 2 == 0,
                          .pruned = seed % 7 != 0,
                          .fp64 = seed % 2 != 0,
                          .special_values = seed % 2 != 0,
                          .large_share = 0.03,
                          .fp8 = seed % 6 == 0};
    BagTester tester = BagTester::random(seed, variety);
    if (seed % 7 == 0) tester.translated();
    tester.pooling(Pooling::sum).weights({}).check_scores();
  }
}

// Whole vectors have loads of their own, and the query may or may not fit the registers.
TEST(Scores, OfEveryFormatInWholeVectorsMatchTheModel) {
  std::vector<Format> formats(float_formats.begin(), float_formats.end());
  formats.insert(formats.end(), quantized_formats.begin(), quantized_formats.end());
  formats.insert(formats.end(), fp8_formats.begin(), fp8_formats.end());
  for (const Format format : formats) {
    for (const std::int64_t width : {32, 256, 800}) {
      BagTester tester(width);
      tester.table({.rows = 6, .width = width, .format = format})
          .form(Bags::Form::fixed)
          .bags(2, 7);
      tester.output(width == 256 ? Format::bf16 : Format::fp32).on(every_isa()).check_scores();
    }
  }
}

TEST(Scores, AreEachRowTimesItsBagsQuery) {
  const Array table = powers_of_two();
  const Ints indices{0, 4, 2, 1, 3, 3, 0, 1}, offsets{0, 5, 5, 7};
  EXPECT_EQ(scores_of(table.matrix(), {indices, Bags::offsets(offsets)}, {1, 7, -3}),
            (Values{1, 16, 4, 2, 8, -24, -3, 0}));
}

// numerics.md's order, on which the gradients of sample weights have always relied too.
TEST(Scores, AreSummedInSixteenLanes) {
  constexpr int width = 75;
  Random random(1);
  const Array table(Format::fp32, random_values(random, 5, width), width);
  const Array query(Format::fp32, random_values(random, 1, width), width);
  std::vector<float> expected;
  for (int row = 0; row < 5; ++row) {
    std::array<float, 16> lanes{};
    for (int c = 0; c < width; ++c)
      lanes[c % 16] = std::fma(table.floats()[row * width + c], query.floats()[c], lanes[c % 16]);
    for (int half = 8; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    expected.push_back(lanes[0]);
  }
  const Ints indices{0, 1, 2, 3, 4};
  for (const Execution& execution : every_isa()) {
    const Lookups lookups{indices, Bags::fixed(1, 5)};
    std::vector<float> scores(5), gradients(5);
    score(table.matrix(), lookups, query.matrix(), scores, execution);
    sample_weights_backward(table.matrix(), {lookups, query.matrix()}, gradients, execution);
    EXPECT_EQ(scores, expected);
    EXPECT_EQ(gradients, expected);
  }
}

// Long enough for several blocks of ids and several threads, whose cuts fall within bags.
TEST(Scores, OfRawIdsAreThoseOfTheirRows) {
  constexpr std::int64_t length = 9001;
  const Array weight = powers_of_two();
  IdMap map(5);
  Ints rows(4);
  map.admit(Ints{-7, 1LL << 40, 12, 99}, rows);
  Random random(2);
  Ints ids(3 * length);
  for (std::int64_t& id : ids) id = random.pick<std::int64_t>({-7, 1LL << 40, 12, 99, 5});
  const Ints starts{0, length, 2 * length};
  for (const bool hashed : {false, true}) {
    Table table = weight.matrix();
    table.hashed = hashed;
    table.ids = hashed ? nullptr : &map;
    rows.resize(ids.size());
    hashed ? hash_ids(ids, 5, rows, {12}) : map.find(ids, rows, {12});
    Values expected;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const auto score = rows[i] < 0 ? 0 : (1 << rows[i]) * (1 + i / length);
      expected.push_back(static_cast<double>(score));
    }
    for (const Bags& bags : {Bags::fixed(3, length), Bags::starts(starts)})
      EXPECT_EQ(scores_of(table, {.indices = ids, .bags = bags, .padding_idx = 12}, {1, 2, 3}),
                expected);
    const Array ones = uniform_rows(Format::fp32, {1});
    std::vector<float> all(5);
    EXPECT_EQ(score(table, {Ints{5, 99, 6, 5, 12}, Bags::fixed(1, 5)}, ones.matrix(), all).unknown,
              hashed ? 0 : 3);
    score_all(table, ones.matrix(), {all.data(), 1, 5});
    EXPECT_EQ(all, (std::vector<float>{37, 74, 148, 296, 592}));
  }
}

TEST(Scores, OfEveryRowAreSharedAmongThreadsByRowsOrByQueries) {
  for (const auto& [rows, count] : {std::pair{20'000, 1}, {3000, 7}, {9, 3000}}) {
    Values values(rows), factors(count);
    std::iota(values.begin(), values.end(), 1);
    std::iota(factors.begin(), factors.end(), 1);
    const Array table = uniform_rows(Format::fp32, values, 4),
                queries = uniform_rows(Format::fp32, factors, 4);
    Pool pool(3);
    std::vector<float> scores(rows * count), expected;
    score_all(table.matrix(), queries.matrix(), {scores.data(), count, rows}, {.executor = &pool});
    for (const double factor : factors) {
      for (const double value : values) expected.push_back(static_cast<float>(4 * factor * value));
    }
    EXPECT_EQ(scores, expected);
    EXPECT_GT(pool.tasks_run(), 1);
  }
}

TEST(Scores, OfATableWithoutColumnsAreZero) {
  const Matrix table(nullptr, Format::fp32, 3, 0), queries(nullptr, Format::fp32, 1, 0);
  std::vector<float> some(3, 1), all(3, 1);
  score(table, {Ints{2, 0, 1}, Bags::fixed(1, 3)}, queries, some);
  score_all(table, queries, {all.data(), 1, 3});
  EXPECT_EQ(some, std::vector<float>(3));
  EXPECT_EQ(all, some);
  check_refused(ErrorCode::bad_index, {"indices[1] = 3"}, [&] {
    score(table, {Ints{2, 3, 1}, Bags::fixed(1, 3)}, queries, some);
  });
}

TEST(Scores, NameABadIndexOrOffsetWhereverItIs) {
  const Array table = powers_of_two();
  for (const Execution& execution : every_execution()) {
    for (const std::int64_t length : {7, 6000}) {
      const Array queries = uniform_rows(Format::fp32, {1, 1, 1, 1});
      const Array scores(Format::fp32, 1, 4 * length);
      const auto run = [&](const Ints& indices, const Ints& offsets) {
        score(table.matrix(), {indices, Bags::offsets(offsets)}, queries.matrix(), scores.vector(),
              execution);
      };
      for (const std::int64_t place : Ints{0, 3, 6, 4 * length - 1}) {
        Ints indices(4 * length, 1);
        indices[place] = Ints{5, -1, (1LL << 32) + 1, -2}[place % 4];
        check_refused(ErrorCode::bad_index, {text("indices[", place, "] = ", indices[place])}, [&] {
          run(indices, {0, length, 2 * length, 3 * length, 4 * length});
        });
      }
      for (const std::int64_t bad : Ints{-1, length - 1, 4 * length + 1}) {
        check_refused(invalid, {text("offsets[2] = ", bad)}, [&] {
          run(Ints(4 * length, 1), {0, length, bad, 3 * length, 4 * length});
        });
      }
    }
  }
}

TEST(Scores, RefuseWhatTheyCannotHonour) {
  const Array table = powers_of_two();
  const Array queries = uniform_rows(Format::fp32, {1, 1});
  const Ints indices{0, 1};
  std::vector<float> scores(2), all(10);
  const Lookups good{indices, Bags::fixed(2, 1)};
  const auto refuses = [&](const char* phrase, const Lookups& lookups, const Matrix& given,
                           const MutableVector& out) {
    check_refused(invalid, {phrase}, [&] { score(table.matrix(), lookups, given, out); });
  };
  refuses("pooling", {indices, good.bags, Pooling::mean}, queries.matrix(), scores);
  refuses("sample_weights", {indices, good.bags, Pooling::sum, all}, queries.matrix(), scores);
  refuses("padding_idx = 5", {.indices = indices, .bags = good.bags, .padding_idx = 5},
          queries.matrix(), scores);
  refuses("queries.rows = 2", {indices, Bags::fixed(1, 2)}, queries.matrix(), scores);
  refuses("queries", good, {queries.floats().data(), 2, 36}, scores);
  refuses("scores", good, queries.matrix(), all);
  refuses("scores", good, queries.matrix(), table.floats().first(2));
  refuses("scores", good, queries.matrix(), queries.floats().first(2));
  check_refused(invalid, {"scores"}, [&] {
    score_all(table.matrix(), queries.matrix(), {all.data(), 2, 4});
  });
  const std::vector<std::int32_t> map{0, -1, 5, 1, 2};
  check_refused(ErrorCode::bad_index, {"row_map[2] = 5"}, [&] {
    score_all({table.matrix(), map}, queries.matrix(), {all.data(), 2, 5});
  });

  const PreparedScores narrow(table.matrix(), {.index_type = IndexType::int32});
  check_refused(invalid, {"indices.type = int64"},
                [&] { narrow.run(indices, good.bags, queries.matrix(), scores); });
  const PreparedScores halves(table.matrix(), {.output = Format::bf16});
  check_refused(invalid, {"queries.format = fp32"}, [&] {
    halves.run_all(queries.matrix(), {all.data(), 2, 5});
  });
  check_refused(invalid, {"signature.winners"},
                [&] { PreparedScores(table.matrix(), {.winners = true}); });
}

}  // namespace
}  // namespace bagjit::test
