// The benchmark's method, without any peer.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstring>
#include <map>
#include <numeric>
#include <thread>
#include <utility>

#include "limit.hpp"
#include "requests.hpp"
#include "simulation.hpp"
#include "timing.hpp"
#include "workload.hpp"

namespace bench::peers {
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
  EXPECT_NE(fingerprint(cells_of("grid", 1)), fingerprint(cells_of("grid")));
}

TEST(Requests, AreTheOnesFixedBeforeTuning) {
  std::uint64_t hash = 0;
  const auto cells = request_cells();
  ASSERT_EQ(cells.size(), 720U);
  for (const RequestCell& cell : std::span(cells).first(480)) {
    std::int64_t bytes = 0;
    for (const FeatureShape& shape : shapes_of(cell)) {
      for (const auto field : {shape.rows, shape.width, shape.length, cell.batch}) {
        hash = Random(hash + field).next() + static_cast<int>(cell.format);
      }
      bytes += shape.rows * bagjit::row_bytes(cell.format, shape.width);
    }
    EXPECT_LT(bytes, 4 * gib);
  }
  EXPECT_EQ(hash, 10714225316289836737U);
}

std::uint64_t fingerprint_of_inputs(std::span<const RequestCell> cells) {
  std::uint64_t hash = 0;
  for (const RequestCell& cell : cells) {
    RequestArrays arrays(cell, 0);
    arrays.refresh();
    hash += static_cast<int>(cell.format) + shapes_of(cell).back().width;
    for (const auto offset : arrays.offsets) hash = hash * 31 + offset;
    for (const auto index : std::span(arrays.indices).first(arrays.offsets.back())) {
      hash = hash * 31 + index;
    }
  }
  return hash;
}

TEST(Requests, HaveTheInputsFixedBeforeTuning) {
  const auto cells = request_cells();
  EXPECT_EQ(fingerprint_of_inputs(std::span(cells).first(480)), 7315382156945865449U);
  EXPECT_EQ(fingerprint_of_inputs(std::span(cells).subspan(480)), 4819751334744458555U);
}

// Geometric lengths are empty with a chance of 1 / (1 + mean).
void expect_geometric(std::span<const std::int32_t> offsets, double mean) {
  const auto bags = static_cast<double>(offsets.size() - 1);
  double empty = 0;
  for (std::size_t bag = 1; bag < offsets.size(); ++bag) empty += offsets[bag] == offsets[bag - 1];
  EXPECT_TRUE(std::ranges::is_sorted(offsets));
  EXPECT_NEAR((offsets.back() - offsets.front()) / bags, mean, 0.05 * mean);
  EXPECT_NEAR(empty / bags, 1 / (1 + mean), 0.02);
}

TEST(Requests, HaveFreshGeometricLengthsWhenRagged) {
  const RequestCell cell{.tables = 8, .lengths = Lengths::ragged, .batch = 16'384};
  RequestArrays arrays(cell, 0);
  const auto before = arrays.offsets;
  arrays.refresh();
  EXPECT_NE(arrays.offsets, before);
  EXPECT_EQ(arrays.flat().indices.size, arrays.offsets.back());
  for (std::size_t f = 0; const double mean : {0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 0.5, 1.0}) {
    expect_geometric(std::span(arrays.offsets).subspan(f++ * cell.batch, cell.batch + 1), mean);
  }
}

TEST(Ragged, IsTheSuiteFixedBeforeTuning) {
  const auto cells = cells_of("ragged");
  ASSERT_EQ(cells.size(), 270U);
  EXPECT_EQ(fingerprint(cells), 4668354782390317905U);
  EXPECT_EQ(std::ranges::count(cells, true, &Cell::weighted), 90);
  for (const Cell& cell : cells) {
    EXPECT_EQ(cell.mean_length, (std::array{0.5, 1.0, 2.0, 5.0, 15.0}[cell.id % 5]));
  }
}

TEST(Ragged, HasFreshGeometricLengthsInEverySample) {
  for (const double mean : {0.5, 15.0}) {
    Batches batches({.bags = 16'384, .weighted = true, .mean_length = mean}, {});
    const auto before = batches.total_lookups();
    batches.refresh();
    EXPECT_NE(batches.total_lookups(), before);
    for (std::int64_t call = 0; call < batches.calls; ++call) {
      expect_geometric(batches.offsets(call), mean);
      EXPECT_EQ(batches.describe(call).sample_weights.size, std::ssize(batches.indices(call)));
    }
  }
}

TEST(Ragged, StaysWithinItsRoom) {
  std::vector<std::int32_t> offsets(100);
  Random random(0);
  draw_offsets(15, 40, offsets, random);
  EXPECT_EQ(std::ranges::max(offsets), 40);
}

TEST(Requests, AreFreshValidAndSkewed) {
  const RequestCell cell{.lengths = Lengths::dlrm, .batch = 256};
  RequestArrays arrays(cell, 0);
  const auto before = arrays.indices;
  arrays.refresh();
  EXPECT_NE(arrays.indices, before);
  EXPECT_EQ(arrays.offsets.back(), std::ssize(arrays.indices));
  for (std::size_t f = 0; const FeatureShape& shape : shapes_of(cell)) {
    const std::span own(&arrays.indices[arrays.offsets[f * cell.batch]], cell.batch * shape.length);
    EXPECT_EQ(arrays.fixed_lengths().by_feature[f++].indices.data, own.data());
    EXPECT_GE(std::ranges::min(own), 0);
    EXPECT_LT(std::ranges::max(own), shape.rows);
    if (shape.length < 100) continue;
    // A million rows are 20 doublings, and the hottest row has the first to itself.
    std::map<std::int32_t, double> shares;
    for (const auto index : own) shares[index] += 1.0 / static_cast<double>(own.size());
    const auto share = [](const auto& entry) { return entry.second; };
    EXPECT_NEAR(std::ranges::max_element(shares, {}, share)->second, 0.05, 0.01);
    EXPECT_GT(shares.size(), own.size() / 4);
  }
}

TEST(Timing, GivesEveryRequestFreshIndicesAndEveryRivalAsManyRequests) {
  int fresh = 0;
  const Action serve = [&] { EXPECT_EQ(std::exchange(fresh, 0), 1); };
  for (const Latency& latency :
       time_requests({serve, serve, serve}, [&] { ++fresh; }, 8, {.max_rounds = 11})) {
    EXPECT_EQ(latency.count, 88);
  }
}

TEST(Timing, FindsPercentiles) {
  Samples samples(200);
  std::iota(samples.rbegin(), samples.rend(), 1);
  EXPECT_EQ(latency_of(samples).p50, 100.5);
  EXPECT_EQ(latency_of(samples).p99, 198);
  EXPECT_EQ(latency_of({7}).p50, 7);
  EXPECT_EQ(latency_of({7}).p99, 7);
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

// Finds the first address at or past `fence` that `work` uses in a way that `allowed` forbids.
class Tripwire {
 public:
  static constexpr std::int64_t reach = 256 * kib;  // of the memory on each side of the fence

  Tripwire() {
    fence = static_cast<char*>(mmap(nullptr, 2 * reach, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) +
            reach;
    struct sigaction action {};
    action.sa_flags = SA_SIGINFO;
    action.sa_sigaction = [](int /*signal*/, siginfo_t* info, void* /*context*/) {
      if (tripped_.exchange(static_cast<char*>(info->si_addr)) != nullptr) std::abort();
      mprotect(fence, reach, PROT_READ | PROT_WRITE);
    };
    sigaction(SIGSEGV, &action, &earlier_);
  }
  Tripwire(const Tripwire&) = delete;
  Tripwire& operator=(const Tripwire&) = delete;
  ~Tripwire() {
    sigaction(SIGSEGV, &earlier_, nullptr);
    munmap(fence - reach, 2 * reach);
  }

  static const void* first_use(int allowed, const Action& work) {
    mprotect(fence, reach, allowed);
    work();
    return tripped_.exchange(nullptr);
  }

  static inline char* fence = nullptr;

 private:
  static inline std::atomic<char*> tripped_ = nullptr;
  struct sigaction earlier_ {};
};

TEST(Limit, ReachesEveryLineOfARowAndNoMore) {
  const Tripwire wire;
  constexpr std::int32_t row = 21;
  for (const std::int64_t width : {3, 16, 50, 1100}) {
    const std::int64_t end = (row + 1) * width * 4;
    for (std::int64_t line = row * width * 4 / 64 * 64; line < end + 64; line += 64) {
      const bagjit::MutableMatrix table(Tripwire::fence - line, Format::fp32, row + 1, width);
      const void* expected = line < end ? Tripwire::fence : nullptr;
      // Lookups near the end have nothing to prefetch, and take another loop.
      for (const int position : {0, 299}) {
        std::vector<std::int32_t> indices(300);
        indices[position] = row;
        for (const auto prefetch : prefetch_settings()) {
          const auto rewrite = [&] { rewrite_rows(table, indices, prefetch); };
          const auto read = [&] { read_rows(table, indices, prefetch); };
          ASSERT_EQ(Tripwire::first_use(PROT_READ, rewrite), expected) << width << " " << line;
          // The compiler may reorder loads.
          ASSERT_EQ(Tripwire::first_use(PROT_NONE, read) != nullptr, line < end);
        }
      }
    }
  }
}

TEST(Limit, RewritingChangesNoValue) {
  const Tripwire wire;
  for (const std::int64_t width : {3, 16, 50, 1100}) {
    const OwnedMatrix table(Format::fp32, 40, width);
    const auto before = to_floats(table.view);
    std::vector<std::int32_t> indices(300);
    Random random(width);
    draw_indices(Pattern::uniform, table.view.rows, indices, random);
    std::memcpy(Tripwire::fence, table.view.data, before.size() * sizeof(float));
    const bagjit::MutableMatrix copy(Tripwire::fence, Format::fp32, table.view.rows, width);
    for (const auto prefetch : prefetch_settings()) {
      EXPECT_NE(Tripwire::first_use(PROT_READ, [&] { rewrite_rows(copy, indices, prefetch); }),
                nullptr);
    }
    EXPECT_EQ(to_floats(copy), before);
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
}  // namespace bench::peers
