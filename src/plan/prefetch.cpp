#include "plan/prefetch.hpp"

namespace bagjit {
namespace {

PrefetchKey as_key(const Prefetch& chosen, bool straddles) {
  if (chosen.distance == 0) return {};
  return {static_cast<std::uint16_t>(chosen.distance), chosen.level, straddles};
}

}  // namespace

PrefetchPolicy::PrefetchPolicy(const Host& host, Isa isa, const std::optional<Prefetch>& setting)
    : host_(&host),
      isa_(isa),
      setting_(setting ? setting : host.prefetch),
      lines_{host.tuning.level,      host.tuning.near_level, host.tuning.far_lines,
             host.tuning.near_lines, host.tuning.lead_lines, host.tuning.request_lines,
             host.l2_bytes} {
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
  const Tuning& tuning = host_->tuning;
  if (!setting_ && !host_->exceeds_l2(bytes, tuning.update_quarters)) return {};
  Prefetch ahead = ahead_by(tuning.update_lines, row_bytes, tuning.level);
  ahead.distance = std::min(ahead.distance, tuning.longest_update_distance);
  return as_key(setting_.value_or(ahead), any_straddles);
}

bool PrefetchPolicy::streams(const Rows& view) const {
  const bool off = setting_ && setting_->distance == 0;
  return !off && view.stride == view.row_bytes &&
         host_->exceeds_l2(view.bytes(), host_->tuning.streamed_quarters);
}

std::vector<PrefetchPolicy> PrefetchPolicy::alternatives() const {
  std::vector<PrefetchPolicy> all{{*host_, isa_, Prefetch{.distance = 0}}};
  const auto add = [&](const Lines& lines) {
    PrefetchPolicy& policy = all.emplace_back(*this);
    policy.setting_.reset();
    policy.lines_ = lines;
  };
  const Tuning& tuning = host_->tuning;
  for (const CacheLevel level : {CacheLevel::l1, CacheLevel::l2}) {
    for (const int far : {32, 64, 128, 256, 512})
      add({level, level, far, far / 4, far / 2, far, host_->l2_bytes});
    for (const std::int64_t l2_bytes : {host_->l1_bytes, 8 * host_->l2_bytes})
      add({level, level, tuning.far_lines, tuning.near_lines, tuning.lead_lines,
           tuning.request_lines, l2_bytes});
  }
  return all;
}

}  // namespace bagjit
