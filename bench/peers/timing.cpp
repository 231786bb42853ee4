#include "timing.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <utility>

#include "random.hpp"

namespace peers {

double seconds_of(const Action& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Rival timed(std::string peer, std::string setting, Action work) {
  return {std::move(peer), std::move(setting),
          [work = std::move(work)] { return seconds_of(work); }};
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

double ratio(const Samples& top, const Samples& bottom) {
  std::vector<double> ratios(top.size());
  std::transform(top.begin(), top.end(), bottom.begin(), ratios.begin(), std::divides{});
  return median(std::move(ratios));
}

Budget Budget::times(double effort) const {
  const auto scale = [&](int rounds) { return std::max(3, static_cast<int>(rounds * effort)); };
  return {scale(min_rounds), scale(max_rounds), seconds * effort};
}

std::vector<Samples> interleave(const std::vector<Rival>& rivals, const Action& refresh,
                                const Budget& budget) {
  std::vector<Samples> samples(rivals.size());
  std::vector<std::size_t> order(rivals.size());
  std::iota(order.begin(), order.end(), 0);
  Random random(rivals.size());
  // In a short sample, reloading what the rival before evicted would outweigh the work itself.
  refresh();
  rivals.front().sample();
  refresh();
  const bool short_samples = rivals.front().sample() < 100e-6;
  double spent = 0;
  for (int round = 0;
       round < budget.min_rounds || (round < budget.max_rounds && spent < budget.seconds);
       ++round) {
    random.shuffle(std::span(order));
    spent += seconds_of([&] {
      for (const auto i : order) {
        if (short_samples) {
          refresh();
          rivals[i].sample();
        }
        refresh();
        samples[i].push_back(rivals[i].sample());
      }
    });
  }
  return samples;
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

}  // namespace peers
