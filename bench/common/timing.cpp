#include "timing.hpp"

#include <emmintrin.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <numeric>
#include <utility>

#include "split_mix.hpp"

namespace bench {

namespace {

// The mean of the samples between two quantiles.
double mean_between(Samples samples, double low, double high) {
  std::sort(samples.begin(), samples.end());
  const auto size = static_cast<double>(samples.size());
  const auto first = samples.begin() + static_cast<std::ptrdiff_t>(low * size);
  const auto last = samples.begin() + static_cast<std::ptrdiff_t>(std::ceil(high * size));
  return std::accumulate(first, last, 0.0) / static_cast<double>(last - first);
}

double clock_cost() {
  Samples samples(256);
  for (double& seconds : samples) seconds = seconds_of([] {});
  return mean_between(std::move(samples), 0, 0.9);
}

}  // namespace

// Not inlined, so that an empty call costs what any other does.
[[gnu::noinline]] double seconds_of(const Action& work) {
  _mm_mfence();
  const auto start = std::chrono::steady_clock::now();
  _mm_lfence();
  work();
  _mm_lfence();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double cpu_seconds_of(const Action& work) {
  const auto now = [] {
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  const double start = now();
  work();
  return now() - start;
}

Rival timed(std::string peer, std::string setting, Action work) {
  return {std::move(peer), std::move(setting),
          [work = std::move(work)] { return seconds_of(work); }};
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double smooth_median(const Samples& samples) { return mean_between(samples, 0.4, 0.6); }

double ratio(const Samples& top, const Samples& bottom) {
  std::vector<double> ratios(top.size());
  std::transform(top.begin(), top.end(), bottom.begin(), ratios.begin(), std::divides{});
  return median(std::move(ratios));
}

Budget Budget::times(double effort) const {
  const auto scale = [&](int rounds) { return std::max(3, static_cast<int>(rounds * effort)); };
  return {scale(min_rounds), scale(max_rounds), seconds * effort};
}

void take_turns(std::size_t count, const Budget& budget,
                const std::function<void(std::size_t)>& turn) {
  std::vector<std::size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  Random random(count);
  double spent = 0;
  for (int round = 0;
       round < budget.min_rounds || (round < budget.max_rounds && spent < budget.seconds);
       ++round) {
    random.shuffle(std::span(order));
    spent += seconds_of([&] {
      for (const auto i : order) turn(i);
    });
  }
}

std::vector<Samples> interleave(const std::vector<Rival>& rivals, const Action& refresh,
                                const Budget& budget) {
  std::vector<Samples> samples(rivals.size());
  // In a short sample, reloading what the rival before evicted would outweigh the work itself.
  refresh();
  rivals.front().sample();
  refresh();
  const bool short_samples = rivals.front().sample() < 100e-6;
  take_turns(rivals.size(), budget, [&](std::size_t i) {
    if (short_samples) {
      refresh();
      rivals[i].sample();
    }
    refresh();
    samples[i].push_back(rivals[i].sample());
  });
  return samples;
}

Samples time_each(const Action& call, const Action& refresh, int count) {
  // The least of several, since the first may run on a core that has just woken.
  static const double overhead = std::min({clock_cost(), clock_cost(), clock_cost(), clock_cost()});
  Samples samples(count);
  for (double& seconds : samples) {
    refresh();
    seconds = std::max(1e-9, seconds_of(call) - overhead);
  }
  return samples;
}

Latency latency_of(Samples samples) {
  std::sort(samples.begin(), samples.end());
  return {smooth_median(samples), samples[(samples.size() * 99 - 1) / 100], std::ssize(samples)};
}

std::vector<Latency> time_requests(const std::vector<Action>& rivals, const Action& refresh,
                                   int turn, const Budget& budget) {
  std::vector<Samples> samples(rivals.size());
  take_turns(rivals.size(), budget, [&](std::size_t i) {
    const int untimed = turn > 1 ? 1 : 0;
    const auto own = time_each(rivals[i], refresh, untimed + turn);
    samples[i].insert(samples[i].end(), own.begin() + untimed, own.end());
  });
  std::vector<Latency> latencies(rivals.size());
  std::transform(samples.begin(), samples.end(), latencies.begin(), latency_of);
  return latencies;
}

Rival fastest(std::vector<Rival> settings, const Action& refresh) {
  // A knockout: each stage keeps the faster third, judged by their best sample so far.
  std::vector<std::pair<double, std::size_t>> best;
  for (std::size_t i = 0; i < settings.size(); ++i) best.emplace_back(1e9, i);
  while (best.size() > 1) {
    for (int repeat = 0; repeat < 2; ++repeat) {
      for (auto& [seconds, i] : best) {
        refresh();
        seconds = std::min(seconds, settings[i].sample());
      }
    }
    std::sort(best.begin(), best.end());
    best.resize((best.size() + 2) / 3);
  }
  return std::move(settings[best.front().second]);
}

}  // namespace bench
