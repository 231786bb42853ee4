#include "batch/repeats.hpp"

#include <algorithm>

namespace bagjit {
namespace {

// Each number of the filter has 16 cells: a low bit for "seen", and a high one for "seen again".
// Two rows share a cell for about one lookup in 16, and are then sorted like any repeat.
struct Cell {
  Cell(Word word, std::int64_t count) {
    const std::uint64_t place = std::uint64_t{row_of(word) * 0x9e3779b1U} * count;
    number = place >> 32;
    bit = place >> 28 & 15;
  }

  std::uint64_t number;
  unsigned bit;
};

}  // namespace

std::int64_t split_off_repeats(Word* words, Word* others, std::int64_t count,
                               std::uint32_t* filter) {
  std::fill_n(filter, count, 0);
  for (std::int64_t i = 0; i < count; ++i) {
    const Cell cell(words[i], count);
    const std::uint32_t seen = 1U << cell.bit;
    filter[cell.number] |= seen | (filter[cell.number] & seen) << 16;
  }
  std::int64_t alone = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const Word word = words[i];
    const Cell cell(word, count);
    words[alone] = others[i - alone] = word;
    alone += ~filter[cell.number] >> 16 >> cell.bit & 1;
  }
  return alone;
}

}  // namespace bagjit
