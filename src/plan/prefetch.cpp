#include "plan/prefetch.hpp"

namespace bagjit {
namespace {

// Rows that are written back take long to finish, so they have a count of their own.
constexpr std::int64_t lines_ahead_of_updates = 96;

PrefetchKey as_key(const Prefetch& chosen, bool straddles) {
  if (chosen.distance == 0) return {};
  return {static_cast<std::uint16_t>(chosen.distance), chosen.level, straddles};
}

}  // namespace

PrefetchPolicy::PrefetchPolicy(const Host& host, Isa isa, const std::optional<Prefetch>& setting)
    : host_(&host),
      isa_(isa),
      setting_(setting ? setting : host.prefetch),
      lines_ahead_(host.prefetch_lines),
      near_bytes_(host.l2_bytes),
      level_(host.prefetch_level) {
  if (!setting_) return;
  if (setting_->distance < 0 || setting_->distance > max_prefetch_distance) {
    fail(ErrorCode::invalid_argument, "prefetch.distance = %d: must be in [0, %d]",
         setting_->distance, max_prefetch_distance);
  }
  if (setting_->level != CacheLevel::l1 && setting_->level != CacheLevel::l2) {
    fail(ErrorCode::invalid_argument, "prefetch.level = %d: must be a CacheLevel",
         static_cast<int>(setting_->level));
  }
}

PrefetchKey PrefetchPolicy::for_reads(const Rows& table, std::int64_t bytes) const {
  return as_key(choose(table, bytes), straddles(table));
}

PrefetchKey PrefetchPolicy::for_update(std::span<const Rows> views) const {
  std::int64_t bytes = 0;
  std::int64_t row_bytes = 0;
  bool any_straddles = false;
  for (const Rows& view : views) {
    bytes += view.bytes();
    row_bytes += view.row_bytes;
    any_straddles |= straddles(view);
  }
  if (!setting_ && bytes <= host_->l2_bytes / 2) return {};
  return as_key(setting_.value_or(ahead_by(lines_ahead_of_updates, row_bytes)), any_straddles);
}

bool PrefetchPolicy::streams(const Rows& view) const {
  const bool off = setting_ && setting_->distance == 0;
  return !off && view.stride == view.row_bytes && view.bytes() > host_->l2_bytes / 4;
}

std::vector<PrefetchPolicy> PrefetchPolicy::alternatives() const {
  std::vector<PrefetchPolicy> all{{*host_, isa_, Prefetch{.distance = 0}}};
  const auto add = [&](std::int64_t lines, std::int64_t near_bytes, CacheLevel level) {
    PrefetchPolicy& policy = all.emplace_back(*this);
    policy.setting_.reset();
    policy.lines_ahead_ = lines;
    policy.near_bytes_ = near_bytes;
    policy.level_ = level;
  };
  for (const CacheLevel level : {CacheLevel::l1, CacheLevel::l2}) {
    for (const std::int64_t lines : {32, 64, 128, 256, 512}) add(lines, host_->l2_bytes, level);
    for (const std::int64_t near_bytes : {host_->l1_bytes, 8 * host_->l2_bytes})
      add(host_->prefetch_lines, near_bytes, level);
  }
  return all;
}

}  // namespace bagjit
