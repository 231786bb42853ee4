// The order in which rows lose their ids: the lowest count if that matters, then the oldest step,
// then the lowest row.
//
// A scan finds the lowest rows, many at a time. A use only raises a row's rank, so the heap needs
// no word of it: an entry is checked when it comes to the top.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "ids/uses.hpp"

namespace bagjit {

struct Rank {
  std::uint32_t count = 0;
  std::uint32_t step = 0;
  std::uint32_t row = 0;

  auto operator<=>(const Rank&) const = default;
};

class Ranking {
 public:
  // Both arguments must outlive it. It has no memory until `reserve`, and allocates nowhere else.
  Ranking(const Uses& uses, const std::int64_t& used_rows, bool by_count)
      : uses_(&uses), used_rows_(&used_rows), by_count_(by_count) {}
  void reserve(std::int64_t capacity);

  [[nodiscard]] Rank rank_of(std::int64_t row) const {
    const Use use = uses_->of(row);
    return {by_count_ ? use.count : 0, use.step, static_cast<std::uint32_t>(row)};
  }

  // The lowest row outside the step, which then leaves the ranking. Or -1 if there is none.
  std::int64_t take();
  // The same among the rows that the last scan listed, below a limit.
  std::int64_t take_listed(Rank limit);
  [[nodiscard]] bool lists_all_below(Rank limit) const { return limit <= bound_; }
  void refill();
  // For a row that has got another id, or a lower rank.
  void note(std::int64_t row) {
    if (rank_of(row) < bound_) add(row);
  }
  void clear();

  [[nodiscard]] std::size_t bytes() const {
    return heap_.capacity() * sizeof(Rank) + resting_.capacity() * sizeof(std::uint32_t);
  }

 private:
  static constexpr Rank highest{UINT32_MAX, UINT32_MAX, UINT32_MAX};

  void add(std::int64_t row);
  void push(Rank rank);
  void wake_resting();

  const Uses* uses_;
  const std::int64_t* used_rows_;
  bool by_count_;
  std::size_t scanned_at_once_ = 0;
  Rank bound_;  // every row below it is in the heap or rests
  std::vector<Rank> heap_;
  std::vector<std::uint32_t> resting_;  // rows of the step; if it is full, some may be missing
  std::uint32_t resting_step_ = 0;
};

}  // namespace bagjit
