// Timing rivals against each other on a machine whose speed drifts.
#pragma once

#include <cmath>
#include <functional>
#include <string>
#include <vector>

namespace peers {

using Action = std::function<void()>;

struct Rival {
  std::string peer;
  std::string setting;
  std::function<double()> sample;  // does the work once and returns the seconds that it took
};

double seconds_of(const Action& work);

// A rival that is timed from outside.
Rival timed(std::string peer, std::string setting, Action work);

double median(std::vector<double> values);

// One rival's seconds in each round.
using Samples = std::vector<double>;

// The median over the rounds of top / bottom.
double ratio(const Samples& top, const Samples& bottom);

struct GeometricMean {
  double logs = 0;
  int count = 0;

  void add(double value) {
    logs += std::log(value);
    ++count;
  }
  [[nodiscard]] double value() const { return count == 0 ? NAN : std::exp(logs / count); }
};

struct Budget {
  int min_rounds = 11;
  int max_rounds = 41;
  double seconds = 0.05;

  [[nodiscard]] Budget times(double effort) const;
};

// Runs every rival once a round, in a new order each round, with `refresh` before every sample.
// Where samples are short, each follows an untimed one of the same rival.
std::vector<Samples> interleave(const std::vector<Rival>& rivals, const Action& refresh,
                                const Budget& budget);

// The fastest of one peer's settings. The samples that choose it are used for nothing else.
Rival fastest(std::vector<Rival> settings, const Action& refresh);

// Runs work(thread) for each thread, on the OpenMP pool that bagjit also uses.
template <class Work>
void on_threads(int threads, const Work& work) {
  if (threads == 1) return work(0);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int thread = 0; thread < threads; ++thread) work(thread);
}

}  // namespace peers
