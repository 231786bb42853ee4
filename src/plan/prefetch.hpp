// Every decision on when and in what order rows are fetched. None changes a result's bits.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>
#include <span>
#include <vector>

#include "kernel/key.hpp"
#include "plan/checks.hpp"
#include "runtime/host.hpp"

namespace bagjit {

// A kernel prefetches as it works through a feature, but a short feature ends too soon for that.
// Its rows are all asked for up front, while earlier features are being pooled.
struct UpFront {
  std::int32_t most_up_front = -1;  // lookups of a short feature, or -1 if no row is prefetched
  std::int32_t lines = 0;           // that a row may touch
};

// Whether some row lies across one more cache line than its size needs.
inline bool straddles(const Rows& table) {
  const std::int64_t step = 1 << std::countr_zero(static_cast<unsigned>(table.stride) | cache_line);
  const auto start = static_cast<std::int64_t>(table.address());
  const std::int64_t latest = cache_line - step + (start & (step - 1));
  return divide_up(latest + table.row_bytes, cache_line) > divide_up(table.row_bytes, cache_line);
}

class PrefetchPolicy {
 public:
  // Throws if the setting is not valid.
  PrefetchPolicy(const Host& host, Isa isa, const std::optional<Prefetch>& setting);

  void expect_several_features() {
    lines_.level = lines_.near_level;
    lines_.far = lines_.request;
  }

  // For rows that are read from anywhere in `table`, with `bytes` competing for the caches.
  [[nodiscard]] PrefetchKey for_reads(const Rows& table, std::int64_t bytes) const;
  [[nodiscard]] UpFront up_front(const Rows& table, std::int64_t bytes) const {
    const int distance = choose(table, bytes).distance;
    const auto lines = divide_up(table.row_bytes, cache_line) + (straddles(table) ? 1 : 0);
    return {distance == 0 ? -1 : distance, static_cast<std::int32_t>(lines)};
  }
  // Those bytes for one of a request's tables. Each can count on an equal share of a cache.
  static std::int64_t pressure(std::int64_t own_bytes, std::int64_t tables,
                               std::int64_t all_bytes) {
    return std::min(all_bytes, std::min(own_bytes, max_bytes / max_tables) * tables);
  }
  // For the rows that a formula writes, in each of these views.
  [[nodiscard]] PrefetchKey for_update(std::span<const Rows> views) const;
  // Whether reading or writing this view from end to end is worth prefetching.
  [[nodiscard]] bool streams(const Rows& view) const;
  // How many cache lines of short features are asked for before the earliest of them is pooled.
  [[nodiscard]] std::int64_t lead() const { return lines_.lead; }
  [[nodiscard]] std::optional<int> given_distance() const {
    return setting_ ? std::optional(setting_->distance) : std::nullopt;
  }
  // For rows that are asked for up front.
  [[nodiscard]] CacheLevel level() const { return setting_ ? setting_->level : lines_.near_level; }

  // The mean length of ragged bags, in sixteenths, below which they are dealt. Often 0.
  [[nodiscard]] std::int32_t dealt_sixteenths(const Rows& table, std::int64_t bytes,
                                              std::int64_t output_bytes, bool prefetched) const;

  // Other policies that may suit this host or a workload better.
  [[nodiscard]] std::vector<PrefetchPolicy> alternatives() const;

 private:
  // The part of the host's tuning that `alternatives` varies.
  struct Lines {
    CacheLevel level;
    CacheLevel near_level;
    int far;
    int near;
    int lead;
    int request;
    std::int64_t l2_bytes;  // as tables are judged by it
  };

  [[nodiscard]] Prefetch choose(const Rows& table, std::int64_t bytes) const;
  [[nodiscard]] Prefetch ahead_by(std::int64_t lines, std::int64_t row_bytes,
                                  CacheLevel level) const;

  const Host* host_;
  Isa isa_;
  std::optional<Prefetch> setting_;
  Lines lines_;
};

// A one-call forward asks these for every feature.
inline Prefetch PrefetchPolicy::ahead_by(std::int64_t lines, std::int64_t row_bytes,
                                         CacheLevel level) const {
  const auto per_row = std::clamp<std::int64_t>(divide_up(row_bytes, cache_line), 1, 64);
  const int rows = static_cast<int>(lines) / static_cast<int>(per_row);
  return {std::clamp<int>(rows, 2, host_->tuning.longest_distance), level};
}

// Within L2, a prefetch pays only if converting a row takes longer than fetching it, and
// the row is one tile: AVX2 has too few registers for that.
inline Prefetch PrefetchPolicy::choose(const Rows& table, std::int64_t bytes) const {
  if (setting_) return *setting_;
  const Tuning& tuning = host_->tuning;
  const auto past = [&](int quarters) { return bytes > lines_.l2_bytes / 4 * quarters; };
  const bool narrow = table.row_bytes <= std::int64_t{tuning.narrow_row_lines} * cache_line;
  const bool wide = table.row_bytes >= std::int64_t{tuning.wide_row_lines} * cache_line;
  if (past(tuning.far_quarters)) {
    const int lines = lines_.far / (wide ? tuning.wide_row_divisor : 1);
    if (narrow || past(tuning.middle_quarters))
      return ahead_by(lines, table.row_bytes, lines_.level);
    return ahead_by(std::min(lines, tuning.middle_lines), table.row_bytes, lines_.near_level);
  }
  if (wide && table.format == Format::fp32) return {};
  if (past(narrow ? tuning.narrow_near_quarters : tuning.near_quarters))
    return ahead_by(lines_.near, table.row_bytes, lines_.near_level);
  if (bytes <= host_->l1_bytes || table.format == Format::fp32 ||
      table.width < tuning.converted_width || isa_ != Isa::avx512)
    return {};
  const Prefetch ahead = ahead_by(tuning.converted_lines, table.row_bytes, CacheLevel::l1);
  return {std::min(tuning.converted_distance, ahead.distance), ahead.level};
}

inline std::int32_t PrefetchPolicy::dealt_sixteenths(const Rows& table, std::int64_t bytes,
                                                     std::int64_t output_bytes,
                                                     bool prefetched) const {
  const Tuning& tuning = host_->tuning;
  if (isa_ == Isa::portable || output_bytes > tuning.dealt_output_bytes) return 0;
  int lines = prefetched ? tuning.dealt_near_lines : tuning.dealt_cached_lines;
  if (host_->exceeds_l2(bytes, tuning.dealt_far_quarters)) lines = tuning.dealt_far_lines;
  const std::int64_t widest = std::max({table.row_bytes, output_bytes, std::int64_t{1}});
  return std::min(16 * lines / static_cast<int>(divide_up(widest, cache_line)),
                  16 * tuning.longest_dealt_mean);
}

}  // namespace bagjit
