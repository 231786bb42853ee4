// Most rows of a large table are looked up once in a step, and need no sort. Left in the order of
// their lookups, they also read the gradient from end to end.
#pragma once

#include <optional>

#include "batch/radix_sort.hpp"

namespace bagjit {

// Whether enough of so many lookups may be alone in their row, among 2^row_bits.
inline bool may_mostly_differ(std::int64_t lookups, int row_bits) {
  return lookups > 32 && lookups < std::int64_t{1} << row_bits;
}

// Turns a word whose low half is a bag into the address of that bag's gradient.
struct GradientRows {
  std::uint64_t first;
  std::uint32_t stride;

  Word operator()(Word word) const { return first + (word & 0xffffffff) * stride; }
};

// Finds the words that are surely alone in their row, and returns how many. Their rows go to the
// front of `spare`, as uint32. They themselves, or the addresses of their gradients, go to the
// front of `words`, and the others follow. Both kinds keep their order. `verdicts` has room for
// `count` bytes. It needs AVX2.
std::int64_t split_off_repeats(Word* words, Word* spare, std::int64_t count, std::uint8_t* verdicts,
                               std::optional<GradientRows> gradient);

}  // namespace bagjit
