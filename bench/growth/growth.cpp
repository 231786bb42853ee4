// bagjit-growth: checks that time and memory grow no faster than the job.
#include <malloc.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <deque>
#include <stdexcept>
#include <string>
#include <utility>

#include "job.hpp"
#include "timing.hpp"

namespace bench::growth {
namespace {

constexpr int factor = 10;
constexpr double limit = 15;
constexpr double memory_floor_mib = 2;  // one huge page: less is the allocator's noise

struct Operation {
  const char* name;
  void (Job::*call)();
};

struct Case {
  const char* name;
  Sizes usual;
  std::int64_t Sizes::*grown;
  std::vector<Operation> operations;
};

std::vector<Case> cases() {
  const std::vector<Operation> of_batches{{"backward", &Job::backward},
                                          {"sparse_backward", &Job::sparse_backward},
                                          {"train_step", &Job::train_step}};
  std::vector<Operation> all{{"forward", &Job::forward},
                             {"PreparedForward", &Job::prepare_and_run},
                             {"sample_weights_backward", &Job::sample_weights_backward}};
  for (const Operation& operation : of_batches) all.push_back(operation);
  return {{"tables", {.tables = 100}, &Sizes::tables, all},
          {"features of a table", {.features = 100}, &Sizes::features, all},
          {"bags", {.bags = 2048}, &Sizes::bags, all},
          {"tables with a batch each",
           {.tables = 100, .batch_for_each_table = true},
           &Sizes::tables,
           of_batches},
          {"batches", {.bags = 1, .batches = 3000}, &Sizes::batches, of_batches},
          {"batches that share offsets",
           {.bags = 1, .batches = 3000, .shared_offsets = true},
           &Sizes::batches,
           of_batches},
          {"accumulated calls",
           {.calls = 1000},
           &Sizes::calls,
           {{"backward", &Job::accumulating_backward}}}};
}

struct Cost {
  double seconds = 0;
  double mib = 0;  // by which the calls raise the peak, over the job's own arrays
};

double peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

// The cost of one job, where so many take turns.
Cost measure(const Sizes& sizes, int count, const Operation& operation) {
  // Or else only the larger size would pass malloc's thresholds, and take page faults in each call.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  std::deque<Job> jobs;
  for (int seed = 0; seed < count; ++seed) jobs.emplace_back(sizes, seed);
  const Action calls = [&] {
    for (Job& job : jobs) {
      for (std::int64_t call = 0; call < sizes.calls; ++call) (job.*operation.call)();
    }
  };
  const double before = peak_mib();
  calls();  // generates the kernels
  Samples seconds;
  take_turns(1, {.min_rounds = 3, .max_rounds = 100},
             [&](std::size_t /*rival*/) { seconds.push_back(cpu_seconds_of(calls)); });
  return {median(seconds) / count, peak_mib() - before};
}

// A new process has a peak of its own, and no memory left over from an earlier job.
Cost measure_in_child(const Sizes& sizes, int count, const Operation& operation) {
  int ends[2];
  if (pipe(ends) != 0) throw std::runtime_error("cannot open a pipe");
  Cost cost;
  const pid_t child = fork();
  if (child == 0) {
    cost = measure(sizes, count, operation);
    _exit(write(ends[1], &cost, sizeof cost) == sizeof cost ? 0 : 1);
  }
  close(ends[1]);
  const bool received = read(ends[0], &cost, sizeof cost) == sizeof cost;
  close(ends[0]);
  if (child > 0) waitpid(child, nullptr, 0);
  if (!received) throw std::runtime_error(std::string(operation.name) + " did not finish");
  return cost;
}

// Prints one line, and returns whether it is within the limit.
bool check(const std::string& name, const Case& job, const Operation& operation) {
  Sizes grown = job.usual;
  grown.*job.grown *= factor;
  // One small job alone would stay in a cache and a branch predictor that the large one outgrows.
  std::array<std::pair<Cost, Cost>, 9> pairs;
  for (auto& [small, big] : pairs) {
    small = measure_in_child(job.usual, factor, operation);
    big = measure_in_child(grown, 1, operation);
  }
  // A shared host changes its speed, so only neighbours in time are compared.
  std::ranges::sort(pairs, {},
                    [](const auto& pair) { return pair.second.seconds / pair.first.seconds; });
  const auto [usual, large] = pairs[pairs.size() / 2];
  const double time = large.seconds / usual.seconds;
  const double memory =
      std::max(large.mib, memory_floor_mib) / std::max(usual.mib, memory_floor_mib);
  const bool within = time <= limit && memory <= limit;
  std::printf("%-46s %6ld %9.3f %9.3f %6.1fx %7.1f %7.1f %6.1fx%s\n", name.c_str(),
              job.usual.*job.grown, 1e3 * usual.seconds, 1e3 * large.seconds, time, usual.mib,
              large.mib, memory, within ? "" : "  TOO FAST A GROWTH");
  std::fflush(stdout);
  return within;
}

int run(const std::vector<std::string>& words) {
  int lines = 0;
  int failed = 0;
  for (const Case& job : cases()) {
    for (const Operation& operation : job.operations) {
      const std::string name = std::string(job.name) + ": " + operation.name;
      const auto missing = [&](const std::string& word) {
        return name.find(word) == std::string::npos;
      };
      if (std::ranges::any_of(words, missing)) continue;
      if (lines++ == 0) {
        std::printf("%-46s %6s %9s %9s %7s %7s %7s %7s\n", "what grows tenfold", "from", "CPU ms",
                    "then", "growth", "MiB", "then", "growth");
        std::fflush(stdout);
      }
      failed += static_cast<int>(!check(name, job, operation));
    }
  }
  if (lines == 0) {
    std::fputs("usage: bagjit-growth [WORD]...\nWords choose the lines that contain them all.\n",
               stderr);
    return 2;
  }
  std::printf("%d of %d grew more than %g-fold\n", failed, lines, limit);
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace bench::growth

int main(int argc, char** argv) {
  try {
    return bench::growth::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bagjit-growth: %s\n", error.what());
    return 1;
  }
}
