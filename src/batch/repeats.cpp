#include "batch/repeats.hpp"

#include <immintrin.h>

#include <algorithm>
#include <bit>

#include "kernel/integers.hpp"

namespace bagjit {
namespace {

using Eight [[gnu::vector_size(32)]] = std::uint32_t;
using FourWords [[gnu::vector_size(32)]] = Word;

// 16 bits of a hash choose a number of the filter.
constexpr std::int64_t largest_filter = 1 << 16;

// The words are taken in blocks, with a short loop for each step, since the steps of one word
// form a long chain.
constexpr std::int64_t block = 256;

[[gnu::target("avx2")]] __m256i load(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
[[gnu::target("avx2")]] void store(void* to, __m256i value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), value);
}

// Each number of the filter has 16 cells of two bits: "seen", and above it "seen again". Two rows
// share a cell for about one lookup in 16, and are then sorted like any repeat.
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
      store(&numbers[i], __m256i((hash >> 16) * size >> 16));
      store(&seen[i], __m256i((Eight{} + 1) << (hash >> 11 & 30)));
    }
  }

  void mark(std::int64_t count, std::uint32_t* filter) const {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) {
      const std::uint32_t before = filter[numbers[i]];
      filter[numbers[i]] = before | (seen[i] + 2 * (before & seen[i]));
    }
  }

  // A bit for each of eight words that is alone in its cell. No gather instruction, which the
  // microcode of several cores makes slow.
  [[gnu::target("avx2")]] unsigned judge(std::int64_t first, const std::uint32_t* filter) const {
    const std::uint32_t* const at = &numbers[first];
    const Eight found{filter[at[0]], filter[at[1]], filter[at[2]], filter[at[3]],
                      filter[at[4]], filter[at[5]], filter[at[6]], filter[at[7]]};
    return _mm256_movemask_ps(__m256((found >> 1 & Eight(load(&seen[first]))) == 0));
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

}  // namespace

// Branch-free: four words at a time are written to each list, which keeps its own. The rows and the
// other words grow towards each other in `spare`, and the last few words stay where they are.
[[gnu::target("avx2")]] std::int64_t split_off_repeats(Word* words, Word* spare, std::int64_t count,
                                                       std::uint32_t* filter,
                                                       std::optional<GradientRows> gradient) {
  const auto size = static_cast<std::uint32_t>(std::min(count, largest_filter));
  std::fill_n(filter, size, 0);
  Cells cells;
  for (std::int64_t done = 0; done < count;) {
    done = std::min(done, count - 8);  // a word that is marked twice is only sorted needlessly
    const std::int64_t taken = std::min(block, (count - done) / 8 * 8);
    cells.find(words + done, taken, size);
    cells.mark(taken, filter);
    done += taken;
  }

  const auto [first, stride] = gradient.value_or(GradientRows{});
  const std::int64_t judged = (count - 4) / 8 * 8;
  std::int64_t alone = 0;
  Word* others = spare + count;
  for (std::int64_t done = 0; done < judged; done += block) {
    const std::int64_t taken = std::min(block, judged - done);
    cells.find(words + done, taken, size);
    std::array<std::uint8_t, block / 8> verdicts{};
    for (std::int64_t i = 0; i < taken; i += 8) verdicts[i / 8] = cells.judge(i, filter);
    for (std::int64_t i = 0; i < taken; i += 4) {
      const unsigned lone = verdicts[i >> 3] >> (i & 4) & 15;
      const __m256i four =
          _mm256_permutevar8x32_epi32(load(words + done + i), load(partitions[lone].data()));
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
