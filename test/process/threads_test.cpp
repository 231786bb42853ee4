// Many threads at once: shared inputs, guard pages, the cache and the floating-point mode.
#include <gtest/gtest.h>
#include <omp.h>
#include <xmmintrin.h>

#include <thread>

#include "support/examples.hpp"
#include "support/families.hpp"
#include "support/fresh_process.hpp"
#include "support/mixed_work.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

constexpr int crowd = 32;

// Starts a test with an empty cache, and puts the limit back after it.
class Cache : public testing::Test {
 protected:
  void SetUp() override {
    if (default_isa() == Isa::portable) GTEST_SKIP() << "no kernel is generated here";
    set_cache_limit(0);
    set_cache_limit(limit_);
    before = cache_stats();
  }
  void TearDown() override { set_cache_limit(limit_); }

  CacheStats before;

 private:
  std::int64_t limit_ = cache_stats().limit;
};

TEST(Threads, ShareInputsInReadOnlyPages) {
  for (const Format format : float_formats) {
    for (const Pooling pooling : poolings) {
      BagTester tester;
      tester.table({.width = 37, .format = format}).output(format).pooling(pooling).bags(20, 9);
      if (pooling == Pooling::sum) tester.weights(format).padding(2).bad_indices();
      const Workload shared(tester.spec());
      run_together(crowd, [&](int) {
        for (int round = 0; round < case_count(4); ++round) {
          check_forward(shared, every_isa());
          check_backward(shared, {}, every_isa());
        }
      });
    }
  }
}

TEST(Threads, MakeParallelCallsAtTheSameTime) {
  const Workload shared(large_call(32).spec());
  run_together(8, [&](int thread) {
    check_forward(shared, {on_threads(2 + thread % 3)});
    check_backward(shared, {}, {on_threads(2 + thread % 3)});
  });
}

TEST(Threads, EveryBufferTouchesAGuardPageWhilePrefetchLooksAhead) {
  Executions executions;
  for (const Isa isa : supported_isas()) {
    executions.push_back({.threads = 1, .isa = isa, .prefetch = Prefetch{.distance = 4}});
  }
  executions.push_back({.threads = 1, .prefetch = Prefetch{.distance = 1024}});
  std::vector<Variant> variants;
  for (const std::int64_t width : {1, 3, 7, 17, 33}) {
    for (const Format format : float_formats) {
      variants.push_back({width, format, Placement::before_guard});
      variants.push_back({width, format, Placement::after_guard});
    }
  }
  variants.resize(case_count(std::ssize(variants)));
  run_together(crowd, [&](int thread) {
    for (std::size_t i = thread; i < families().size() * variants.size(); i += crowd) {
      families()[i / variants.size()].check(variants[i % variants.size()], executions);
    }
  });
}

TEST(Threads, AllFollowTheCallersFloatingPointMode) {
  constexpr unsigned flush_to_zero = 0x8040;  // results and inputs
  const Array table = uniform_rows(Format::fp32, {0x1p-130, 0x1p-130});
  Ints indices(40'000);
  for (std::size_t i = 0; i < indices.size(); i += 32) indices[i] = 1;  // equal bags need no thread
  const auto sums = [&](unsigned mode) {
    return result_of(Array(Format::fp32, 2500, example_width), [&](const MutableMatrix& output,
                                                                   const Execution& execution) {
      const unsigned saved = _mm_getcsr();
      _mm_setcsr(saved | mode);
      forward(table.matrix(), {indices, Bags::fixed(2500, 16)}, output, {}, execution);
      _mm_setcsr(saved);
    });
  };
  EXPECT_EQ(sums(0), Values(2500, 0x1p-126));  // this starts OpenMP's pool
  EXPECT_EQ(sums(flush_to_zero), Values(2500, 0));
  EXPECT_EQ(sums(0), Values(2500, 0x1p-126));
}

TEST(Threads, ACallInsideAParallelRegionWritesEveryBag) {
  if (thread_sanitized) GTEST_SKIP() << "ThreadSanitizer cannot see into libgomp";
  const Workload shared(large_call(32).spec());
  for (const int levels : {1, 2}) {
    const int saved = omp_get_max_active_levels();
    omp_set_max_active_levels(levels);
#pragma omp parallel num_threads(3)
    {
      EXPECT_NO_THROW(check_forward(shared, {{.threads = 4}, {}}));
      EXPECT_NO_THROW(check_backward(shared, {}, {{.threads = 4}, {}}));
    }
    omp_set_max_active_levels(saved);
  }
}

TEST(Threads, ATeamSmallerThanAskedForWritesEveryBag) {
  for (const char* limit : {"1", "2"}) {
    in_fresh_process(
        [] {
          large_call(32).on({on_threads(8)}).check_forward();
          large_call(32).on({on_threads(8)}).check_training({.rule = Rule::adagrad}, 1);
        },
        {{"OMP_THREAD_LIMIT", limit}});
  }
}

TEST_F(Cache, GeneratesEachKeyOnceWhenManyThreadsWantIt) {
  constexpr int shared_widths = 40;
  std::vector<std::unique_ptr<Workload>> work;
  for (int width = 1; width <= shared_widths + crowd; ++width) {
    work.push_back(std::make_unique<Workload>(small_call(width).spec()));
  }
  for (int round = 0; round < case_count(8); ++round) {
    SetUp();
    run_together(crowd, [&](int thread) {
      for (int i = 0; i < shared_widths; ++i) {
        check_forward(*work[i], {Execution{}}, Routes::one_call);
        if (i == thread)
          check_forward(*work[shared_widths + thread], {Execution{}}, Routes::one_call);
      }
    });
    const CacheStats after = cache_stats();
    EXPECT_EQ(after.misses - before.misses, shared_widths + crowd);
    EXPECT_EQ(after.hits - before.hits, shared_widths * (crowd - 1));
    EXPECT_EQ(after.kernels, shared_widths + crowd);
    EXPECT_GT(after.bytes, 0);
  }
}

TEST_F(Cache, AThousandShortLivedThreadsLeaveNothingBehind) {
  const auto run_threads = [](int count) {
    for (int i = 0; i < count; i += 10) {
      run_together(10, [](int thread) { small_call(1 + thread).check_forward(Routes::one_call); });
    }
  };
  run_threads(200);
  const std::int64_t resident = resident_bytes();
  run_threads(case_count(1000));
  EXPECT_EQ(cache_stats().misses - before.misses, 10);
  // Sanitizers hold on to freed memory.
  EXPECT_TRUE(sanitized || resident_bytes() - resident < 1 << 20) << resident_bytes() - resident;
}

TEST_F(Cache, StaysWithinItsLimit) {
  constexpr std::int64_t limit = 64 << 10;
  set_cache_limit(limit);
  for (int width = 1; width <= 200; ++width) {
    small_call(width).check_forward();
    ASSERT_LE(cache_stats().bytes, limit);
  }
  EXPECT_GT(cache_stats().evictions, before.evictions);
  EXPECT_GT(cache_stats().kernels, 0);
  set_cache_limit(0);
  small_call(1).check_forward();
  EXPECT_EQ(cache_stats().kernels, 0);
  EXPECT_EQ(cache_stats().bytes, 0);
  check_refused(ErrorCode::invalid_argument, {"-1"}, [] { set_cache_limit(-1); });
}

// Threads spend most of their time inside kernels, while one empties the cache under them.
TEST_F(Cache, NeverFreesAKernelInUse) {
  const Array table = uniform_rows(Format::fp32, {2, 2}).seal();
  Ints indices(200'000);
  for (std::size_t i = 0; i < indices.size(); i += 20'000) indices[i] = 1;  // so that none repeats
  std::jthread evictor([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      set_cache_limit(0);
      set_cache_limit(before.limit);
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  });
  run_together(8, [&](int thread) {
    const Array output(Format::fp32, 20, example_width);
    for (int round = 0; round < case_count(60); ++round) {
      forward(table.matrix(), {indices, Bags::fixed(20, 10'000)}, output.matrix(), {},
              on_threads(1 + thread % 2));
      require(row_values(output) == Values(20, 20'000), "a sum is wrong");
    }
  });
  EXPECT_GT(cache_stats().evictions, before.evictions);
}

TEST_F(Cache, MixedWorkSurvivesConstantEviction) {
  set_cache_limit(32 << 10);
  run_together(crowd, [](int thread) {
    for (int i = 0; i < case_count(12); ++i) {
      check_random_operation(1000 * thread + i, on_threads(1 + i % 3));
    }
  });
  EXPECT_GT(cache_stats().evictions, before.evictions + crowd);
}

}  // namespace
}  // namespace bagjit::test
