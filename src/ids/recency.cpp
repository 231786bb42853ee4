#include "ids/recency.hpp"

#include <algorithm>
#include <functional>
#include <limits>

namespace bagjit {

Recency::Recency(std::int64_t rows, void* borrowed)
    : last_used_(rows, borrowed), scanned_at_once_(rows / 32 + 1) {
  queue_.reserve(2 * scanned_at_once_);
}

void Recency::use(std::span<const std::int64_t> rows) {
  constexpr std::size_t ahead = 32;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + ahead < rows.size()) __builtin_prefetch(&last_used_[std::max(rows[i + ahead], 0L)], 1);
    if (rows[i] >= 0) use(rows[i]);
  }
}

void Recency::end_step() {
  if (used_in_step_ == 0) return;
  used_in_step_ = 0;
  if (step_ == std::numeric_limits<std::uint32_t>::max()) {
    // Rows that have gone unused for half of all the steps now count as equally old.
    const std::uint32_t half = step_ / 2;
    for (std::uint32_t& step : std::span(last_used_.data(), last_used_.size()))
      step = std::max(step, half) - half;
    step_ -= half;
    queue_.clear();
  }
  ++step_;
}

// A row that was used since the scan is newer than all in the queue, so skipping it keeps the
// order.
std::int64_t Recency::oldest() {
  for (;; queue_.pop_back()) {
    if (queue_.empty()) refill();
    if (queue_.empty()) return -1;
    const auto row = static_cast<std::uint32_t>(queue_.back());
    if (last_used_[row] == queue_.back() >> 32) return row;
  }
}

void Recency::refill() {
  std::uint64_t bound = std::uint64_t{step_} << 32;
  for (std::int64_t row = 0; row < last_used_.size(); ++row) {
    const std::uint64_t age = std::uint64_t{last_used_[row]} << 32 | row;
    if (age >= bound) continue;
    queue_.push_back(age);
    if (std::ssize(queue_) < 2 * scanned_at_once_) continue;
    std::ranges::nth_element(queue_, queue_.begin() + scanned_at_once_);
    bound = queue_[scanned_at_once_];
    queue_.resize(scanned_at_once_);
  }
  std::ranges::sort(queue_, std::greater{});
}

}  // namespace bagjit
