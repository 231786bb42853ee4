// The one hash of the library. Stored forms and rounding depend on it, so it never changes.
#pragma once

#include <cstdint>

namespace bagjit {

// The finalizer of SplitMix64. No two inputs share a result.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// A place in [0, count), from the high bits of a hash.
constexpr std::int64_t place_of(std::uint64_t hash, std::int64_t count) {
  return static_cast<std::int64_t>(__uint128_t{hash} * static_cast<std::uint64_t>(count) >> 64);
}

}  // namespace bagjit
