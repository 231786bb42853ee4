// Seeded choices that are the same with every compiler and standard library.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "bagjit/lookups.hpp"

namespace bagjit::test {

inline constexpr std::array float_formats{Format::fp32, Format::bf16, Format::fp16};
inline constexpr std::array half_formats{Format::bf16, Format::fp16};
inline constexpr std::array quantized_formats{Format::int8,     Format::int4,     Format::int2,
                                              Format::int8_tbe, Format::int4_tbe, Format::int2_tbe};
inline constexpr std::array fp8_formats{Format::fp8_e4m3, Format::fp8_e5m2, Format::fp8_tbe};
inline constexpr std::array poolings{Pooling::sum, Pooling::mean, Pooling::max, Pooling::none};
inline constexpr std::array index_types{IndexType::int16, IndexType::int32, IndexType::int64};

// SplitMix64.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed * 0xd1342543de82ef95) {}

  std::uint64_t next() {
    std::uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }

  // Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(next() % static_cast<std::uint64_t>(high - low + 1));
  }
  double uniform(double low = -1, double high = 1) {
    return low + (high - low) * static_cast<double>(next() >> 11) * 0x1p-53;
  }
  bool chance(double probability) { return uniform(0, 1) < probability; }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[next() % choices.size()];
  }
  template <class T, std::size_t count>
  T pick(const std::array<T, count>& choices) {
    return choices[next() % count];
  }

  // Mostly narrow, often beside a multiple of a vector, and at times past the register file.
  std::int64_t width() {
    if (chance(0.5)) return between(1, 70);
    if (chance(0.8)) return pick({16, 32, 64, 96, 128, 256}) + between(-1, 1);
    return between(200, 1100);
  }

 private:
  std::uint64_t state_;
};

}  // namespace bagjit::test
