#include "batch/dealing.hpp"

#include <immintrin.h>

namespace bagjit {
namespace {

constexpr std::int64_t sampled_bags = 32;

// Bags are dealt only for AVX2 and AVX-512 kernels.
template <class Value>
[[gnu::target("avx2")]] bool copy_offsets(const Bags& bags, const BagRange& range,
                                          std::int64_t count, std::uint32_t* __restrict offsets) {
  const void* const values = advance(bags.values.data, range.first * std::int64_t{sizeof(Value)});
  offsets[0] = range.position;
  // As unsigned, no good value has a bit from 31 up.
  std::make_unsigned_t<decltype(Value{} + 0)> seen = 0;
  if (bags.form == Bags::Form::lengths) {
    std::uint64_t end = range.position;
    for (std::int64_t bag = 0; bag < count; ++bag) {
      seen |= read<Value>(values, bag);
      offsets[bag + 1] = end += read<Value>(values, bag);
    }
    return (seen | end) >> 31 == 0;
  }
  const std::int64_t given = count == range.bags() ? count - 1 : count;
  offsets[count] = range.limit;
  for (std::int64_t bag = 1; bag <= given; ++bag) {
    const auto offset = read<Value>(values, bag);
    seen |= offset;
    offsets[bag] = offset;
  }
  return seen >> 31 == 0;
}

// The lengths of 32 bags as bytes, which stop at 127. A negative one stays so.
[[gnu::target("avx2")]] __m256i lengths_as_bytes(const std::uint32_t* offsets) {
  __m256i eights[4];  // NOLINT(*-c-arrays): a template would drop the type's alignment
  for (__m256i& eight : eights) {
    eight = _mm256_sub_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(offsets + 1)),
                             _mm256_loadu_si256(reinterpret_cast<const __m256i*>(offsets)));
    offsets += 8;
  }
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(eights[0], eights[1]),
                                           _mm256_packs_epi32(eights[2], eights[3]));
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

[[gnu::target("avx2")]] std::uint64_t negative_ones(__m256i low, __m256i high) {
  return static_cast<std::uint32_t>(_mm256_movemask_epi8(low)) |
         static_cast<std::uint64_t>(_mm256_movemask_epi8(high)) << 32;
}

[[gnu::target("avx2")]] bool sort_into_hands(std::int64_t count, std::int64_t longest, int unrolled,
                                             DealtBags& dealt) {
  __m256i low = lengths_as_bytes(dealt.offsets.data());
  __m256i high = count > 32 ? lengths_as_bytes(&dealt.offsets[32]) : low;
  std::uint64_t left = ~std::uint64_t{0} >> (most_dealt_bags - count);
  if ((negative_ones(low, high) & left) != 0) return false;
  std::uint64_t* hand = dealt.hands.data();
  const auto take_shortest = [&]() __attribute__((target("avx2"), always_inline)) {
    low = _mm256_sub_epi8(low, _mm256_set1_epi8(1));
    high = _mm256_sub_epi8(high, _mm256_set1_epi8(1));
    *hand = negative_ones(low, high) & left;
    left ^= *hand;
    return *hand != 0;
  };
  int length = 0;
  for (; length < least_unrolled_hands; ++length, ++hand) take_shortest();
  for (; length < std::min<std::int64_t>(longest, most_hands - 1); ++length)
    hand += take_shortest() || length < unrolled ? 1 : 0;
  for (; length < unrolled; ++length) *hand++ = 0;
  hand[0] = left;
  hand[1] = 0;
  return true;
}

}  // namespace

bool lengths_vary(const Bags& bags, const BagRange& range) {
  const std::int64_t count = std::min(range.bags() - 2, sampled_bags);
  return with_index_type(bags.values.type, [&]<class Value>(Value) {
    const auto value = [&](std::int64_t bag) {
      return read<std::make_unsigned_t<Value>>(bags.values.data, range.first + bag);
    };
    int changes = 0;
    if (bags.form == Bags::Form::lengths) {
      for (std::int64_t i = 0; i < count; ++i) changes += value(i) != value(i + 1) ? 1 : 0;
    } else {
      for (std::int64_t i = 0; i < count; ++i)
        changes += value(i + 1) - value(i) != value(i + 2) - value(i + 1) ? 1 : 0;
    }
    return 4 * changes > count;
  });
}

bool deal(const Bags& bags, const BagRange& range, std::int64_t count, std::int64_t longest,
          int unrolled, DealtBags& dealt) {
  const bool copied = with_index_type(bags.values.type, [&]<class Value>(Value) {
    return copy_offsets<Value>(bags, range, count, dealt.offsets.data());
  });
  return copied && sort_into_hands(count, longest, unrolled, dealt) &&
         dealt.offsets[count] <= range.limit;
}

}  // namespace bagjit
