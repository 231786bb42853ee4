// What a model file adds to the features of a plan: names and counts.
#pragma once

#include <sched.h>

#include <atomic>
#include <span>

#include "ids/zeroed.hpp"
#include "kernel/fail.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

// Counts for each feature, kept once for each group of cores, so that none slows another.
class FeatureTallies {
 public:
  struct Tally {
    std::atomic<std::int64_t> ids;
    std::atomic<std::int64_t> unknown;
    std::atomic<std::int64_t> skipped;
  };
  static constexpr unsigned groups = 32;

  explicit FeatureTallies(std::int64_t features)
      : stride_(features + cache_line / std::int64_t{sizeof(Tally)} + 1), all_(groups * stride_) {}

  // One for each feature.
  [[nodiscard]] Tally* of_group(unsigned group) const { return &all_[group * stride_]; }
  [[nodiscard]] Tally* of_this_core() const {
    return of_group(static_cast<unsigned>(sched_getcpu()) % groups);
  }

 private:
  std::int64_t stride_;  // leaves a cache line between two groups
  Zeroed<Tally> all_;
};

struct ServedFeature {
  const char* quoted_name;
  std::int64_t position;  // among the model's features, of which a plan may have only some

  [[noreturn]] void blame(const Error& error) const {
    fail(error.code(), "feature %s: %s", quoted_name, error.what());
  }
};

struct ServedFeatures {
  std::span<const ServedFeature> each{};  // empty for a plan that serves no model
  const FeatureTallies* tallies = nullptr;
};

}  // namespace bagjit
