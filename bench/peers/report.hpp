// Results, as a table on stdout and as JSON, and the cells that guests get as JSON.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cells.hpp"
#include "entry.hpp"
#include "requests.hpp"
#include "timing.hpp"
#include "workload.hpp"

namespace bench::peers {

struct Timing {
  std::string peer;
  std::string setting;
  double ns = 0;     // a lookup
  double ratio = 0;  // its time over bagjit's
};

struct CellResult {
  std::string suite;
  Cell cell;  // with the sizes that really ran
  double ns = 0;
  Timing fbgemm_default;
  Timing limit;
  std::vector<Timing> peers;              // each in its best setting, the fastest first
  std::optional<double> recheck{};        // the ratio again, if under `recheck_below`
  std::optional<Timing> best_prefetch{};  // bagjit's own, on request

  // What decides whether the cell is lost.
  [[nodiscard]] double settled_ratio() const { return recheck.value_or(peers.front().ratio); }

  // Where a kernel beats the loop, that kernel is the limit.
  [[nodiscard]] double share_of_limit() const {
    return std::min({limit.ratio, peers.front().ratio, 1.0});
  }
};

// A cell of the `ragged` or `adagrad` suite.
struct RaceResult {
  std::string suite;
  Cell cell;
  double ns = 0;
  std::vector<Timing> peers{};  // the fastest first
  std::optional<double> over_release{};
};

// A prepared request under this ratio is measured again with three times the rounds.
inline constexpr double clear_loss = 0.95;

struct RequestResult {
  struct Form {
    std::string name;
    Latency latency{};
  };

  // The speed of the first form, at p50.
  struct Speed {
    double over_fbgemm = 0;
    std::optional<double> over_release{};
  };

  RequestCell cell;
  std::string fbgemm_prefetch;
  Latency fbgemm{};
  std::vector<Form> forms{};  // bagjit's; ragged cells lack the last
  std::optional<Latency> release{};
  Speed speed{};
  std::optional<Speed> recheck{};

  [[nodiscard]] Speed settled() const { return recheck.value_or(speed); }

  [[nodiscard]] double speedup(std::size_t form, double Latency::*at = &Latency::p50) const {
    return fbgemm.*at / forms[form].latency.*at;
  }
};

// A number from a suite that has no cells.
struct Figure {
  std::string suite;
  std::string name;
  double value = 0;
  std::string unit;
  std::optional<double> at_least{};
  std::optional<double> at_most{};
};

// Such as "bf16 w128 1G 2048x20 uniform t1".
std::string label(const Cell& cell);

class Report {
 public:
  // Draws a bar on a terminal's stderr.
  static void progress(const std::string& suite, std::size_t done, std::size_t total);

  void add(const CellResult& result);
  void add(const RaceResult& result);
  void add(const RequestResult& result);
  void add(const Figure& figure);
  // Records something that could not be measured, and why.
  void skip(const std::string& what);
  // Prints the suite's geometric means by format.
  void summarize(const std::string& suite) const;
  void summarize_requests() const;
  void save(const std::string& path) const;

 private:
  static void erase_progress();

  std::vector<CellResult> cells_;
  std::vector<RaceResult> races_;
  std::vector<RequestResult> requests_;
  std::vector<Figure> figures_;
  std::vector<std::string> skipped_;
};

// Hands a cell to the guests, and returns those that can run it.
std::vector<Rival> invite(const Guests& guests, const Cell& cell, const bagjit::Matrix& table,
                          const Batches& batches);

}  // namespace bench::peers
