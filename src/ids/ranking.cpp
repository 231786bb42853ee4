#include "ids/ranking.hpp"

#include <algorithm>
#include <functional>

namespace bagjit {
namespace {

// All of a rank but its row, in one word, which a scan compares with a branch that is rarely taken.
std::uint64_t standing_of(Rank rank) { return std::uint64_t{rank.count} << 32 | rank.step; }

}  // namespace

void Ranking::reserve(std::int64_t capacity) {
  scanned_at_once_ = capacity / 48 + 1;
  heap_.reserve(2 * scanned_at_once_);
  if (by_count_) resting_.reserve(scanned_at_once_);
}

void Ranking::clear() {
  bound_ = {};
  heap_.clear();
  resting_.clear();
}

std::int64_t Ranking::take() {
  if (const std::int64_t row = take_listed(highest); row >= 0) return row;
  refill();
  return take_listed(highest);
}

std::int64_t Ranking::take_listed(Rank limit) {
  wake_resting();
  while (!heap_.empty() && heap_.front() < limit) {
    std::ranges::pop_heap(heap_, std::greater{});
    const Rank entry = heap_.back();
    heap_.pop_back();
    if (entry.row >= *used_rows_) continue;
    if (rank_of(entry.row) == entry && !uses_->is_in_step(entry.row)) return entry.row;
    note(entry.row);
  }
  return -1;
}

void Ranking::add(std::int64_t row) {
  wake_resting();
  if (!uses_->is_in_step(row)) return push(rank_of(row));
  if (resting_.size() < scanned_at_once_) resting_.push_back(static_cast<std::uint32_t>(row));
}

void Ranking::push(Rank rank) {
  if (heap_.size() == 2 * scanned_at_once_) {
    heap_.clear();
    bound_ = {};
  }
  if (rank >= bound_) return;
  heap_.push_back(rank);
  std::ranges::push_heap(heap_, std::greater{});
}

// A step that fills the list is large enough to pay for a scan.
void Ranking::wake_resting() {
  if (resting_step_ == uses_->step()) return;
  resting_step_ = uses_->step();
  if (resting_.size() == scanned_at_once_) return clear();
  for (const std::uint32_t row : resting_) push(rank_of(row));
  resting_.clear();
}

void Ranking::refill() {
  clear();
  // By recency no row of the step is below the bound, so none ever rests.
  Rank bound = by_count_ ? highest : Rank{.step = uses_->step()};
  const auto keep_lowest = [&] {
    std::ranges::nth_element(heap_, heap_.begin() + static_cast<std::int64_t>(scanned_at_once_));
    bound = heap_[scanned_at_once_];
    heap_.resize(scanned_at_once_);
  };
  const std::int64_t used_rows = *used_rows_;
  for (std::int64_t row = 0; row < used_rows; ++row) {
    const Rank rank = rank_of(row);
    // The rows ascend, so one that ties with the bound is above it.
    if (standing_of(rank) >= standing_of(bound) || uses_->is_in_step(row)) continue;
    heap_.push_back(rank);
    if (heap_.size() == 2 * scanned_at_once_) keep_lowest();
  }
  if (heap_.size() > scanned_at_once_) keep_lowest();
  std::ranges::make_heap(heap_, std::greater{});
  bound_ = bound;
  for (std::int64_t row = 0; by_count_ && row < used_rows; ++row) {
    if (standing_of(rank_of(row)) <= standing_of(bound) && uses_->is_in_step(row)) note(row);
  }
}

}  // namespace bagjit
