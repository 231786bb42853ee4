// The benchmark's method, without any peer.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <thread>

#include "limit.hpp"
#include "simulation.hpp"
#include "timing.hpp"
#include "workload.hpp"

namespace peers {
namespace {

using bagjit::Format;

std::uint64_t fingerprint(const std::vector<Cell>& cells) {
  std::uint64_t hash = 0;
  for (const Cell& cell : cells) {
    for (const std::int64_t field : std::initializer_list<std::int64_t>{
             static_cast<int>(cell.format), cell.width, cell.table_bytes, cell.bags, cell.length,
             cell.ragged, static_cast<int>(cell.pattern), cell.weighted, cell.threads}) {
      hash = Random(hash + field).next();
    }
  }
  return hash;
}

TEST(Grid, IsTheOneFixedBeforeTuning) {
  EXPECT_EQ(fingerprint(cells_of("grid")), 15660567844235288668U);
  EXPECT_EQ(fingerprint(cells_of("confirm")), 13887261352137549160U);
}

TEST(Batches, AreFreshAndValidInEverySample) {
  for (const auto pattern : {Pattern::uniform, Pattern::zipf}) {
    Batches batches({.bags = 128, .length = 10, .ragged = true, .pattern = pattern}, {});
    const std::vector before(batches.indices(0).begin(), batches.indices(0).end());
    batches.refresh();
    EXPECT_FALSE(std::ranges::equal(before, batches.indices(0)));
    for (std::int64_t call = 0; call < batches.calls; ++call) {
      EXPECT_GE(std::ranges::min(batches.indices(call)), 0);
      EXPECT_LT(std::ranges::max(batches.indices(call)), batches.rows);
      EXPECT_TRUE(std::ranges::is_sorted(batches.offsets(call)));
      EXPECT_EQ(batches.offsets(call).back(), batches.lookups);
    }
  }
}

TEST(Agreement, FailsOnOneWrongOrMissingValue) {
  const std::vector<float> ours{1, 2, 3, 4};
  const auto check = [&](float last) {
    const std::vector<float> theirs{1, 2, 3, last};
    require_agreement({ours.data(), 2, 2}, {theirs.data(), 2, 2}, "a peer");
  };
  EXPECT_NO_THROW(check(4.00001F));
  EXPECT_THROW(check(4.01F), std::runtime_error);
  EXPECT_THROW(check(NAN), std::runtime_error);
}

TEST(Limit, RewritingChangesNoValue) {
  for (const std::int64_t width : {3, 16, 50, 1100}) {
    const OwnedMatrix table(Format::fp32, 40, width);
    const auto before = to_floats(table.view);
    std::vector<std::int32_t> indices(300);
    Random random(width);
    draw_indices(Pattern::uniform, table.view.rows, indices, random);
    for (const auto prefetch : prefetch_settings()) rewrite_rows(table.view, indices, prefetch);
    EXPECT_EQ(to_floats(table.view), before);
  }
}

TEST(Timing, ChoosesTheFastestSetting) {
  std::vector<Rival> settings;
  for (const double seconds : {5, 4, 1, 3, 2}) {
    settings.push_back({"peer", "", [seconds] { return seconds; }});
  }
  EXPECT_EQ(fastest(settings, [] {}).sample(), 1);
  const auto samples = interleave(settings, [] {}, {});
  EXPECT_EQ(ratio(samples[0], samples[4]), 2.5);
}

TEST(Simulation, CountsSerialPartsAndUnsplitWorkInFull) {
  const auto nap = [](void* /*context*/, std::int64_t /*index*/) noexcept {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  };
  const auto unsplit = simulate(16, 3, [&](bagjit::Executor& pool) {
    nap(nullptr, 0);
    pool.parallel_for(1, nap, nullptr);
  });
  EXPECT_GE(unsplit.serial, 1e-3);
  EXPECT_DOUBLE_EQ(unsplit.makespan, unsplit.work);
  const auto split =
      simulate(16, 3, [&](bagjit::Executor& pool) { pool.parallel_for(16, nap, nullptr); });
  EXPECT_GE(split.work - split.makespan, 15e-3);
}

}  // namespace
}  // namespace peers
