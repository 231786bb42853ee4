// A stable sort of lookups by row.
#pragma once

#include <array>
#include <cstdint>

namespace bagjit {

// A row in the high half, and what says where the lookup came from in the low half.
using Word = std::uint64_t;

inline std::uint32_t row_of(Word word) { return word >> 32; }

// Calls use(find(word)) for each word in order, finding for a few words before using any. Where
// speculative store bypass is off, as in many sandboxes, a load waits for the address of every
// earlier store, so a plain loop would take its words one at a time.
template <class Find, class Use>
[[gnu::always_inline]] inline void for_each_word(const Word* words, std::int64_t count, Find find,
                                                 Use use) {
  std::int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    const std::array found{find(words[i]), find(words[i + 1]), find(words[i + 2]),
                           find(words[i + 3])};
    for (const auto& each : found) use(each);
  }
  for (; i < count; ++i) use(find(words[i]));
}

// Puts each word at the next place of its pile, a few at a time for the same reason.
template <class PileOf>
[[gnu::always_inline]] inline void deal_words(const Word* words, std::int64_t count, PileOf pile_of,
                                              std::uint32_t* places, Word* dealt) {
  std::int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    const std::array four{words[i], words[i + 1], words[i + 2], words[i + 3]};
    std::array<std::uint32_t, 4> at{pile_of(four[0]), pile_of(four[1]), pile_of(four[2]),
                                    pile_of(four[3])};
    for (std::uint32_t& each : at) each = places[each]++;
    for (std::size_t n = 0; n < four.size(); ++n) dealt[at[n]] = four[n];
  }
  for (; i < count; ++i) dealt[places[pile_of(words[i])]++] = words[i];
}

// The rows lie in [lowest, lowest + 2^bits). Returns whichever of the two arrays holds the result.
Word* sort_by_row(Word* words, Word* spare, std::int64_t count, std::uint32_t lowest, int bits);

}  // namespace bagjit
