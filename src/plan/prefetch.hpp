// Every decision on fetching rows ahead of their use. None changes a result's bits.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "kernel/key.hpp"
#include "plan/checks.hpp"
#include "runtime/host.hpp"

namespace bagjit {

// How forward fetches the rows of one table.
struct TablePrefetch {
  PrefetchKey ahead{};  // by the kernel, as it works through a feature
  // A feature with no more lookups than this is too short for that. Its rows are all asked for
  // while earlier features are being pooled.
  std::int32_t most_up_front = 0;
};

class PrefetchPolicy {
 public:
  // Throws if the setting is not valid.
  PrefetchPolicy(const Host& host, Isa isa, const std::optional<Prefetch>& setting);

  // For rows that are read from anywhere in `table`, with `bytes` competing for the caches.
  [[nodiscard]] PrefetchKey for_reads(const Rows& table, std::int64_t bytes) const;
  // For one of the `tables` of a request, which hold `all_bytes` together.
  [[nodiscard]] TablePrefetch for_forward(const Rows& table, std::int64_t tables,
                                          std::int64_t all_bytes) const;
  // For the rows that a formula writes, in each of these views.
  [[nodiscard]] PrefetchKey for_update(std::span<const Rows> views) const;
  // Whether reading or writing this view from end to end is worth prefetching.
  [[nodiscard]] bool streams(const Rows& view) const;
  // How many cache lines of short features are asked for before the earliest of them is pooled.
  [[nodiscard]] std::int64_t lead() const { return lines_ahead_ / 2; }

  // Other policies that may suit this host or a workload better.
  [[nodiscard]] std::vector<PrefetchPolicy> alternatives() const;

 private:
  [[nodiscard]] Prefetch choose(const Rows& table, std::int64_t bytes) const;
  [[nodiscard]] Prefetch ahead_by(std::int64_t lines, std::int64_t row_bytes) const;

  const Host* host_;
  Isa isa_;
  std::optional<Prefetch> setting_;
  std::int64_t lines_ahead_;  // of rows that come from memory
  std::int64_t near_bytes_;   // the cache that needs no prefetch
  CacheLevel level_;
};

}  // namespace bagjit
