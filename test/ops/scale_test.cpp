// Calls with very many batches, tables or rows.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <map>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

// No measure of speed: the work takes a fraction of a second, and a check of every pair minutes.
void within_a_cpu_limit(const std::function<void()>& body) {
  in_fresh_process([&] {
    const rlimit seconds{sanitized ? 100U : 10U, RLIM_INFINITY};
    setrlimit(RLIMIT_CPU, &seconds);
    body();
  });
}

TEST(Scale, ManyBatchesShareTheirArrays) {
  within_a_cpu_limit([] {
    const Ints indices{1};
    const Ints offsets{0, 1};
    const float one = 1;
    const std::vector batches(case_count(150'000),
                              Batch{{indices, Bags::offsets(offsets)}, {&one, 1, 1}});
    std::array<float, 2> weight{};
    std::int64_t steps = 0;
    const std::array tables{TrainedTable{.weight = {weight.data(), 2, 1}, .steps = &steps}};
    train_step(tables, batches, {.lr = 1});
    require(weight[1] == -static_cast<float>(batches.size()), "the row is ", weight[1]);
  });
}

TEST(Scale, ManyTablesAreColumnsOfOneMatrix) {
  within_a_cpu_limit([] {
    const std::int64_t count = case_count(max_tables);
    std::vector<float> matrix(2 * count, 1);
    std::vector<MutableMatrix> columns;
    for (std::int64_t t = 0; t < count; ++t) columns.emplace_back(&matrix[t], 2, 1, 4 * count);
    for (int round = 0; round < 4; ++round) backward(columns, {});
    require(matrix == std::vector<float>(2 * count), "a gradient was not cleared");
  });
}

// Views of random columns and rows of one matrix are refused just if a written byte is shared.
TEST(Scale, TheOverlapCheckAgreesWithCountingBytes) {
  constexpr std::int64_t stride = 24;
  int refusals = 0;
  for (int seed = 0; seed < 2000; ++seed) {
    Random random(seed);
    std::vector<float> matrix(8 * stride);
    std::vector<int> uses(matrix.size());
    const auto draw = [&](std::int64_t width, int weight) {
      const std::int64_t first = random.between(0, 4) * stride + random.between(0, stride - 1);
      for (std::int64_t c = 0; c < 2 * width; ++c)
        uses[first + c / width * stride + c % width] += weight;
      return MutableMatrix(&matrix[first], 2, width, 4 * stride);
    };
    constexpr int written = 100;
    const std::array tables{draw(3, written), draw(2, written), draw(1, written)};
    const Ints indices{0, 1};
    const Lookups lookups{.indices = indices, .pooling = Pooling::none};
    const std::array batches{Batch{lookups, draw(3, 1)}, Batch{lookups, draw(3, 1)}};
    if (std::ranges::max(uses) > written) {
      ++refusals;
      check_refused(ErrorCode::invalid_argument, {"overlaps"}, [&] { backward(tables, batches); });
      continue;
    }
    // Views that share no byte may still be refused, if they share columns in other rows.
    std::vector<int> columns(stride);
    for (std::size_t i = 0; i < uses.size(); ++i) columns[i % stride] += uses[i];
    if (std::ranges::max(columns) <= 2 * written) backward(tables, batches);
  }
  EXPECT_GT(refusals, 100);
  EXPECT_LT(refusals, 1900);
}

// The sort takes up to four passes: few lookups use digits of 8 bits, and many of 11.
TEST(Scale, RowsOfHugeTablesAreSortedAndSummed) {
  for (const std::int64_t table_rows : {1L << 16, 1L << 23, 1L << 25, max_rows}) {
    for (const std::int64_t lookups : {33, 1000, 6000, 80'000}) {
      Random random(table_rows + lookups);
      Ints indices{0, table_rows - 1};
      std::vector<float> values{1, 2};
      while (std::ssize(indices) < lookups) {
        // Some rows repeat, and some differ from an earlier one in a single bit.
        const std::int64_t near = indices[random.next() % indices.size()];
        const std::int64_t bit = random.chance(0.5) ? 1L << random.between(0, 31) : 0;
        indices.push_back(random.chance(0.3) ? (near ^ bit) % table_rows
                                             : random.between(0, table_rows - 1));
        values.push_back(static_cast<float>(random.uniform()));
      }
      std::map<std::int64_t, float> sums;
      for (std::int64_t i = 0; i < lookups; ++i) sums[indices[i]] += values[i];

      for (const int threads : {1, 3}) {
        Ints rows(lookups);
        std::vector<float> found(lookups);
        SparseGradient gradient{table_rows, rows, {found.data(), lookups, 1}};
        sparse_backward(
            gradient, {{.indices = indices, .pooling = Pooling::none}, {values.data(), lookups, 1}},
            {}, on_threads(threads));
        ASSERT_EQ(gradient.count, std::ssize(sums));
        for (std::int64_t i = 0; const auto& [row, sum] : sums) {
          ASSERT_TRUE(rows[i] == row && found[i] == sum) << table_rows << " rows, entry " << i;
          ++i;
        }
      }
    }
  }
}

}  // namespace
}  // namespace bagjit::test
