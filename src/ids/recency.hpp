// The step in which each row was last used, and which row to evict next: the least recently used,
// and among those the lowest.
//
// A use writes one number. The oldest rows are found by a scan, many at a time.
#pragma once

#include <span>
#include <vector>

#include "ids/zeroed.hpp"

namespace bagjit {

class Recency {
 public:
  Recency(std::int64_t rows, void* borrowed);

  void use(std::int64_t row) {
    used_in_step_ += last_used_[row] != step_ ? 1 : 0;
    last_used_[row] = step_;
  }
  // Passes over negative rows.
  void use(std::span<const std::int64_t> rows);
  [[nodiscard]] bool is_in_step(std::int64_t row) const { return last_used_[row] == step_; }
  [[nodiscard]] std::int64_t used_in_step() const { return used_in_step_; }
  void end_step();

  // Or -1 if every row is in the step.
  std::int64_t oldest();

  [[nodiscard]] std::uint32_t step() const { return step_; }
  [[nodiscard]] std::uint32_t last_used(std::int64_t row) const { return last_used_[row]; }
  // For a new one, from a saved state.
  void restore_step(std::uint32_t step) { step_ = step; }
  void restore(std::int64_t row, std::uint32_t step) {
    last_used_[row] = step;
    used_in_step_ += step == step_ ? 1 : 0;
  }

  [[nodiscard]] std::size_t bytes() const { return last_used_.bytes() + queue_.capacity() * 8; }

 private:
  void refill();

  Zeroed<std::uint32_t> last_used_;
  std::uint32_t step_ = 1;
  std::int64_t used_in_step_ = 0;
  std::int64_t scanned_at_once_;
  std::vector<std::uint64_t> queue_;  // the step and the row, the oldest last
};

}  // namespace bagjit
