// The step in which each row was last used and, where there is a half-life, how often it was.
//
// The two lie side by side, so that a use writes one cache line.
#pragma once

#include <limits>
#include <span>

#include "ids/zeroed.hpp"
#include "kernel/integers.hpp"

namespace bagjit {

struct Use {
  std::uint32_t step = 0;
  std::uint32_t count = 0;
};

class Uses {
 public:
  // In 64-bit words. A half-life of 0 stands for no counts.
  static std::int64_t words_for(std::int64_t rows, std::uint32_t half_life) {
    return half_life != 0 ? rows : divide_up(rows, 2);
  }
  Uses(std::int64_t rows, std::uint32_t half_life, void* borrowed)
      : values_(2 * words_for(rows, half_life), borrowed), half_life_(half_life) {}

  [[nodiscard]] bool has_counts() const { return half_life_ != 0; }
  [[nodiscard]] Use of(std::int64_t row) const {
    return {place(row)[0], has_counts() ? place(row)[1] : 0};
  }
  void set(std::int64_t row, Use use) {
    in_step_ += int{use.step == step_} - int{is_in_step(row)};
    place(row)[0] = use.step;
    if (has_counts()) place(row)[1] = use.count;
  }
  void use(std::int64_t row) {
    const std::uint32_t count = of(row).count;
    set(row, {step_, count + int{count != std::numeric_limits<std::uint32_t>::max()}});
  }
  // Passes over negative rows.
  void use(std::span<const std::int64_t> rows);

  [[nodiscard]] bool is_in_step(std::int64_t row) const { return place(row)[0] == step_; }
  [[nodiscard]] std::int64_t in_step() const { return in_step_; }
  [[nodiscard]] std::uint32_t step() const { return step_; }
  // True if it changed the rows' steps or counts.
  bool end_step(std::int64_t used_rows);

  // For a new one. It takes the values of the rows in use as they stand, and clears the others.
  void resume(std::uint32_t step, std::int64_t used_rows);
  [[nodiscard]] std::span<std::uint32_t> values(std::int64_t rows) const {
    return {place(0), place(rows)};
  }

  [[nodiscard]] std::size_t bytes() const { return values_.bytes(); }

 private:
  [[nodiscard]] std::uint32_t* place(std::int64_t row) const {
    return values_.data() + (row << int{has_counts()});
  }

  Zeroed<std::uint32_t> values_;
  std::uint32_t half_life_;
  std::uint32_t step_ = 1;
  std::int64_t in_step_ = 0;
};

}  // namespace bagjit
