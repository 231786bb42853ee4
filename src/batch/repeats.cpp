#include "batch/repeats.hpp"

#include <immintrin.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "kernel/integers.hpp"

namespace bagjit {
namespace {

using Eight [[gnu::vector_size(32)]] = std::uint32_t;
using FourWords [[gnu::vector_size(32)]] = Word;

// 16 bits of a hash choose a number of the filter.
constexpr std::int64_t largest_filter = 0xffff;

// The words are taken in blocks, with a short loop for each step, since the steps of one word
// form a long chain.
constexpr std::int64_t block = 256;

[[gnu::target("avx2")]] __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
[[gnu::target("avx2")]] void store(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

// Each number of the filter has 16 cells of two bits: "seen", and above it "seen again". A row
// takes two cells. For one lookup in 100 others take both, and it is then sorted like any repeat.
// NOLINTNEXTLINE(*-member-init): `find` writes what is read
struct Cells {
  std::array<std::uint32_t, block> numbers;
  std::array<std::uint32_t, block> seen;

  // Of a multiple of eight words.
  [[gnu::target("avx2")]] void find(const Word* words, std::int64_t count, std::uint32_t size) {
    for (std::int64_t i = 0; i < count; i += 8) {
      const __m256 rows =
          _mm256_shuffle_ps(__m256(load(words + i)), __m256(load(words + i + 4)), 0xdd);
      const Eight hash = Eight(_mm256_permute4x64_pd(__m256d(rows), 0xd8)) * 0x9e3779b1U;
      store(&numbers[i], _mm256_mulhi_epu16(__m256i(hash >> 16), __m256i(Eight{} + size)));
      const Eight one = Eight{} + 1;
      store(&seen[i], __m256i(one << (hash >> 12 & 14) | (one << 16) << (hash >> 9 & 14)));
    }
  }

  void mark(std::int64_t count, void* filter) const {
    for (std::int64_t first = 0; first < count; first += 8) {
      std::array<std::uint32_t, 8> at{};  // all found first, as in `for_each_word`
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) at[i] = numbers[first + i];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const std::uint32_t own = seen[first + i];
        const auto before = read<std::uint32_t>(filter, at[i]);
        write(filter, at[i], before | (own + 2 * (before & own)));
      }
    }
  }

  // A bit for each of eight words that is alone in a cell. No gather instruction, which the
  // microcode of several cores makes slow.
  [[gnu::target("avx2")]] unsigned judge(std::int64_t first, const void* filter) const {
    const auto at = [&](int i) { return read<std::uint32_t>(filter, numbers[first + i]); };
    const Eight found{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
    return _mm256_movemask_ps(__m256((~found >> 1 & Eight(load(&seen[first]))) == 0)) ^ 255;
  }
};

// For each set of lone words among four: the half words that list those from the front, and the
// others from the back.
constexpr auto partitions = [] {
  std::array<std::array<std::uint32_t, 8>, 16> all{};
  for (unsigned lone = 0; lone < all.size(); ++lone) {
    std::size_t front = 0;
    std::size_t back = 4;
    for (std::uint32_t word = 0; word < 4; ++word) {
      const std::size_t place = (lone >> word & 1) != 0 ? front++ : --back;
      all[lone][2 * place] = 2 * word;
      all[lone][2 * place + 1] = 2 * word + 1;
    }
  }
  return all;
}();

// Writes a bit for each of the first `judged` words, a multiple of eight, that is surely alone.
[[gnu::target("avx2")]] void judge_words(const Word* words, std::int64_t count, std::int64_t judged,
                                         void* filter, std::uint8_t* verdicts) {
  const auto size = static_cast<std::uint32_t>(std::min(2 * count, largest_filter));
  std::memset(filter, 0, size * sizeof(std::uint32_t));
  Cells cells;
  for (std::int64_t done = 0; done < count;) {
    done = std::min(done, count - 8);  // a word that is marked twice is only sorted needlessly
    const std::int64_t taken = std::min(block, (count - done) / 8 * 8);
    cells.find(words + done, taken, size);
    cells.mark(taken, filter);
    done += taken;
  }
  for (std::int64_t done = 0; done < judged; done += block) {
    const std::int64_t taken = std::min(block, judged - done);
    cells.find(words + done, taken, size);
    for (std::int64_t i = 0; i < taken; i += 8) *verdicts++ = cells.judge(i, filter);
  }
}

}  // namespace

// Branch-free: four words at a time are written to each list, which keeps its own. `spare` first
// holds the filter. Then the rows and the other words grow towards each other in it, and the last
// few words stay where they are.
[[gnu::target("avx2")]] std::int64_t split_off_repeats(Word* words, Word* spare, std::int64_t count,
                                                       std::uint8_t* verdicts,
                                                       std::optional<GradientRows> gradient) {
  const std::int64_t judged = (count - 4) / 8 * 8;
  judge_words(words, count, judged, spare, verdicts);

  const auto [first, stride] = gradient.value_or(GradientRows{});
  std::int64_t alone = 0;
  Word* others = spare + count;
  for (std::int64_t eight = 0; eight < judged / 8; ++eight) {
    const unsigned verdict = verdicts[eight];
#pragma GCC unroll 2
    for (int half = 0; half < 8; half += 4) {
      const unsigned lone = verdict >> half & 15;
      const __m256i four = _mm256_permutevar8x32_epi32(load(words + 8 * eight + half),
                                                       load(partitions[lone].data()));
      const __m128 rows = _mm_shuffle_ps(_mm256_castps256_ps128(__m256(four)),
                                         _mm256_extractf128_ps(__m256(four), 1), 0xdd);
      const FourWords addresses =
          FourWords(_mm256_mul_epu32(four, __m256i(Eight{} + stride))) + first;
      _mm_storeu_ps(static_cast<float*>(advance<void>(spare, 4 * alone)), rows);
      store(words + alone, gradient ? __m256i(addresses) : four);
      store(others - 4, four);
      alone += std::popcount(lone);
      others -= 4 - std::popcount(lone);
    }
  }
  std::reverse_copy(others, spare + count, words + alone);
  return alone;
}

}  // namespace bagjit
