#include "ids/uses.hpp"

#include <algorithm>
#include <functional>

namespace bagjit {
namespace {

// Returns how many rows joined the step.
template <int stride>
std::int64_t use_rows(std::span<const std::int64_t> rows, std::uint32_t step,
                      std::uint32_t* values) {
  constexpr std::size_t ahead = 32;
  std::int64_t joined = 0;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + ahead < rows.size())
      __builtin_prefetch(values + stride * std::max(rows[i + ahead], 0L), 1);
    if (rows[i] < 0) continue;
    std::uint32_t* const own = values + stride * rows[i];
    joined += int{own[0] != step};
    own[0] = step;
    if constexpr (stride == 2) own[1] += int{own[1] != std::numeric_limits<std::uint32_t>::max()};
  }
  return joined;
}

}  // namespace

void Uses::use(std::span<const std::int64_t> rows) {
  in_step_ += (has_counts() ? use_rows<2> : use_rows<1>)(rows, step_, values_.data());
}

bool Uses::end_step(std::int64_t used_rows) {
  if (in_step_ == 0) return false;
  in_step_ = 0;
  const bool halves = has_counts() && step_ % half_life_ == 0;
  for (std::int64_t row = 0; halves && row < used_rows; ++row) place(row)[1] /= 2;
  const bool wraps = step_ == std::numeric_limits<std::uint32_t>::max();
  if (wraps) {
    // Rows that have gone unused for half of all the steps now count as equally old.
    const std::uint32_t half = step_ / 2;
    for (std::int64_t row = 0; row < used_rows; ++row)
      place(row)[0] = std::max(place(row)[0], half) - half;
    step_ -= half;
  }
  ++step_;
  return halves || wraps;
}

void Uses::resume(std::uint32_t step, std::int64_t used_rows) {
  step_ = step;
  in_step_ = 0;
  for (std::int64_t row = 0; row < used_rows; ++row) in_step_ += int{is_in_step(row)};
  // Memory that is only read stays unallocated.
  std::replace_if(place(used_rows), values_.data() + values_.size(), std::identity{}, 0);
}

}  // namespace bagjit
