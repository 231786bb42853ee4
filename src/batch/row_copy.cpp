#include "batch/row_copy.hpp"

#include <cstring>

namespace bagjit {
namespace {

// The processor does not foresee rows that lie far apart, and stores wait for their lines in turn.
constexpr std::int64_t lines_ahead = 24;

}  // namespace

void RowCopy::run(std::int64_t first, std::int64_t last) const {
  const RowCopy own = *this;  // which no store can change
  const std::int64_t ahead = divide_up(lines_ahead * cache_line, bytes);
  const std::int64_t fetched = bytes > lines_ahead * cache_line ? first : last - ahead;
  for (std::int64_t row = first; row < last; ++row) {
    void* const target = advance(own.to, row * own.to_stride);
    for (std::int64_t at = 0; row < fetched && at < own.bytes; at += cache_line)
      __builtin_prefetch(advance(target, ahead * own.to_stride + at), 1);
    std::memcpy(target, advance(own.from, own.choices[row] * own.from_stride), own.bytes);
  }
}

}  // namespace bagjit
