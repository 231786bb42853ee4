// A stable sort of lookups by row.
#pragma once

#include <cstdint>

namespace bagjit {

// A row in the high half, and what says where the lookup came from in the low half.
using Word = std::uint64_t;

inline std::uint32_t row_of(Word word) { return word >> 32; }

// The rows lie in [lowest, lowest + 2^bits). Returns whichever of the two arrays holds the result.
Word* sort_by_row(Word* words, Word* spare, std::int64_t count, std::uint32_t lowest, int bits);

}  // namespace bagjit
