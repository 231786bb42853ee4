#include "batch/repeats.hpp"

#include <algorithm>
#include <utility>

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
  const auto cell_of = [count](Word word) { return Cell(word, count); };
  for_each_word(words, count, cell_of, [filter](const Cell& cell) {
    const std::uint32_t seen = 1U << cell.bit;
    filter[cell.number] |= seen | (filter[cell.number] & seen) << 16;
  });

  const auto judge = [&](Word word) {
    const Cell cell = cell_of(word);
    return std::pair(word, filter[cell.number] >> 16 >> cell.bit & 1);
  };
  std::int64_t alone = 0;
  for_each_word(words, count, judge, [&](const auto& judged) {
    const auto [word, repeats] = judged;
    words[alone] = *others = word;
    others += repeats;
    alone += 1 - repeats;
  });
  return alone;
}

}  // namespace bagjit
