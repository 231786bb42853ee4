// Most rows of a large table are looked up once in a step, and need no sort. Left in the order of
// their lookups, they also read the gradient from end to end.
#pragma once

#include "batch/radix_sort.hpp"

namespace bagjit {

// Whether enough of so many lookups may be alone in their row, among 2^row_bits.
inline bool may_mostly_differ(std::int64_t lookups, int row_bits) {
  return lookups > 32 && lookups < std::int64_t{1} << row_bits;
}

// Keeps at the front of `words` those that are surely alone in their row, and returns how many. The
// rest go to `others`. Both keep their order. `filter` has room for `count` numbers.
std::int64_t split_off_repeats(Word* words, Word* others, std::int64_t count,
                               std::uint32_t* filter);

}  // namespace bagjit
