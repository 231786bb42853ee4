// Running a job: its result, its check and its time.
#pragma once

#include <vector>

#include "report.hpp"
#include "settings.hpp"

namespace bagjit::cli {

// Also saves and checks the result, if the settings ask for that.
Record measure(const Settings& settings);

struct PrefetchTrial {
  Record workload{};
  std::vector<Record> candidates{};
  std::string best{};  // a value for BAGJIT_PREFETCH
  double best_ns_per_lookup = 0;
};

PrefetchTrial tune(const Settings& settings);

}  // namespace bagjit::cli
