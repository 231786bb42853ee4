// bagjit_soak [SECONDS]: 64 threads run checked operations of every kind against a cache that is
// always evicting. It fails on a wrong result, or if resident memory grows.
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iostream>
#include <mutex>
#include <shared_mutex>
#include <thread>

#include "support/check.hpp"
#include "support/mixed_work.hpp"

namespace bagjit::test {
namespace {

constexpr int threads = 64;
constexpr int samples = 20;
constexpr std::int64_t cache_limit = 128 << 10;
constexpr double allowed_growth_mib = 4;

class Soak {
 public:
  void work(int thread) {
    Workspace& workspace = workspaces_[thread];
    while (!done_) {
      const std::shared_lock running = enter();
      const std::uint64_t seed = operations_++;
      Pool pool(2);
      Execution execution = on_threads(1 + static_cast<int>(seed % 3),
                                       supported_isas()[seed / 4 % supported_isas().size()]);
      if (seed % 5 == 0) execution.executor = &pool;
      if (seed % 2 == 0) execution.workspace = &workspace;
      try {
        check_random_operation(seed, execution);
      } catch (const std::exception& failure) {
        std::cerr << text("operation ", seed, ": ", failure.what(), "\n");
        ++failures_;
      }
    }
  }

  // Returns the resident MiB at each sample.
  std::vector<double> watch(std::chrono::duration<double> duration) {
    std::vector<double> resident;
    const auto start = std::chrono::steady_clock::now();
    for (int sample = 1; sample <= samples; ++sample) {
      std::this_thread::sleep_until(start + duration * sample / samples);
      resident.push_back(resident_mib_at_rest());
      const CacheStats stats = cache_stats();
      std::cout << text(sample, "/", samples, ": ", operations_.load(), " operations, ",
                        stats.misses, " kernels made, ", stats.evictions, " evicted, ",
                        resident.back(), " MiB resident")
                << std::endl;
    }
    done_ = true;
    return resident;
  }

  [[nodiscard]] std::int64_t failures() const { return failures_; }

 private:
  std::shared_lock<std::shared_mutex> enter() {
    const std::lock_guard turn(turnstile_);
    return std::shared_lock(running_);
  }

  // The model's arrays and the workspaces come and go by the megabyte, so a sample leaves them out.
  double resident_mib_at_rest() {
    const std::lock_guard turn(turnstile_);
    const std::lock_guard rest(running_);
    workspaces_ = {};
    malloc_trim(0);
    return static_cast<double>(resident_bytes()) / (1 << 20);
  }

  std::array<Workspace, threads> workspaces_;
  std::mutex turnstile_;
  std::shared_mutex running_;
  std::atomic<bool> done_ = false;
  std::atomic<std::uint64_t> operations_ = 0;
  std::atomic<std::int64_t> failures_ = 0;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

bool soak(double seconds) {
  // By default each malloc arena may keep megabytes of freed memory, which malloc_trim leaves
  // alone.
  mallopt(M_TRIM_THRESHOLD, 128 << 10);
  set_cache_limit(cache_limit);
  Soak soak;
  std::vector<double> resident;
  run_together(threads + 1, [&](int thread) {
    if (thread < threads) return soak.work(thread);
    resident = soak.watch(std::chrono::duration<double>(seconds));
  });
  // The first quarter is the warm-up.
  const auto quarter = [&](int n) {
    return median({resident.begin() + n * samples / 4, resident.begin() + (n + 1) * samples / 4});
  };
  const double growth = quarter(3) - quarter(1);
  std::cout << soak.failures() << " wrong results; resident memory grew by " << growth
            << " MiB from the second quarter to the last\n";
  return soak.failures() == 0 && growth < allowed_growth_mib;
}

}  // namespace
}  // namespace bagjit::test

int main(int argc, char** argv) {
  return bagjit::test::soak(argc > 1 ? std::stod(argv[1]) : 600) ? 0 : 1;
}
