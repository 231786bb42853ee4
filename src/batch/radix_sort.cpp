#include "batch/radix_sort.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "kernel/integers.hpp"

namespace bagjit {
namespace {

void insertion_sort(Word* words, std::int64_t count) {
  for (std::int64_t next = 1; next < count; ++next) {
    const Word word = words[next];
    std::int64_t place = next;
    for (; place > 0 && row_of(words[place - 1]) > row_of(word); --place) {
      words[place] = words[place - 1];
    }
    words[place] = word;
  }
}

template <int passes>
Word* radix_sort(Word* words, Word* spare, std::int64_t count, std::uint32_t lowest, int bits) {
  const auto digit_bits = static_cast<int>(divide_up(bits, passes));
  const std::uint32_t digits = 1U << digit_bits;
  std::array<std::uint32_t, 3 << 11> places;  // NOLINT(*-member-init): only a part is used
  std::fill_n(places.begin(), passes * digits, 0);
  const auto own_row = [lowest](Word word) { return row_of(word) - lowest; };
  for_each_word(words, count, own_row, [&](std::uint32_t row) {
    for (int pass = 0; pass < passes; ++pass, row >>= digit_bits) {
      ++places[pass * digits + (row & (digits - 1))];
    }
  });
  for (int pass = 0; pass < passes; ++pass) {
    std::uint32_t* place = &places[pass * digits];
    std::exclusive_scan(place, place + digits, place, 0U);
    const int shift = pass * digit_bits;
    const auto digit_of = [&](Word word) { return own_row(word) >> shift & (digits - 1); };
    deal_words(words, count, digit_of, place, spare);
    std::swap(words, spare);
  }
  return words;
}

}  // namespace

Word* sort_by_row(Word* words, Word* spare, std::int64_t count, std::uint32_t lowest, int bits) {
  if (bits == 0) return words;
  if (count <= 32) {
    insertion_sort(words, count);
    return words;
  }
  // Wide digits pay only where the words outnumber the counters.
  const int widest = count < 1024 ? 8 : (bits <= 12 ? 12 : 11);
  constexpr std::array sorts{radix_sort<1>, radix_sort<2>, radix_sort<3>, radix_sort<4>};
  return sorts[divide_up(bits, widest) - 1](words, spare, count, lowest, bits);
}

}  // namespace bagjit
