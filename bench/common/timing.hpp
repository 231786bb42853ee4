// The timer of every C++ benchmark. Rivals take turns, since a machine's speed drifts.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace bench {

using Action = std::function<void()>;

struct Rival {
  std::string peer;
  std::string setting;
  std::function<double()> sample;  // does the work once and returns the seconds that it took
};

// Earlier work has ended before the clock starts, and `work` has before it stops.
double seconds_of(const Action& work);

// The time that this process spends on a processor, which other programs hardly change.
double cpu_seconds_of(const Action& work);

// A rival that is timed from outside.
Rival timed(std::string peer, std::string setting, Action work);

double median(std::vector<double> values);

// One rival's seconds in each round.
using Samples = std::vector<double>;

// The mean of the middle fifth: a median that does not move in the clock's steps.
double smooth_median(const Samples& samples);

// The median over the rounds of top / bottom.
double ratio(const Samples& top, const Samples& bottom);

// A cell under this ratio, won or lost, is measured again with three times the rounds.
inline constexpr double recheck_below = 1.25;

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

// Calls turn(i) for each i under `count` once a round, in a new order each round.
void take_turns(std::size_t count, const Budget& budget,
                const std::function<void(std::size_t)>& turn);

// Runs every rival once a round, in a new order each round, with `refresh` before every sample.
// Where samples are short, each follows an untimed one of the same rival.
std::vector<Samples> interleave(const std::vector<Rival>& rivals, const Action& refresh,
                                const Budget& budget);

// The seconds of each of `count` calls, with `refresh` before each and the clock's own cost
// removed.
Samples time_each(const Action& call, const Action& refresh, int count);

// Of single calls, in seconds.
struct Latency {
  double p50 = 0;
  double p99 = 0;
  std::int64_t count = 0;
};

Latency latency_of(Samples samples);

// The rivals take turns of `turn` calls. A turn of several follows an untimed call, which reloads
// the rival's code.
std::vector<Latency> time_requests(const std::vector<Action>& rivals, const Action& refresh,
                                   int turn, const Budget& budget);

// The fastest of one peer's settings. The samples that choose it are used for nothing else.
Rival fastest(std::vector<Rival> settings, const Action& refresh);

}  // namespace bench
