#include "portable/codecs.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernel/integers.hpp"
#include "kernel/layout.hpp"

// The 16-bit conversions use integers, so that no floating-point mode can change them.
namespace bagjit::portable {
namespace {

constexpr std::uint32_t fp32_infinity = 0x7f800000;
constexpr std::uint32_t exponent_gap = 127 - 15;  // between the biases of fp32 and fp16

std::uint32_t shift_to_even(std::uint32_t bits, std::uint32_t by) {
  return (bits + (1U << (by - 1)) - 1 + ((bits >> by) & 1)) >> by;
}

float from_bf16(std::uint32_t bits) { return std::bit_cast<float>(bits << 16); }

std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits & 0x7fffffff) > fp32_infinity ? 0xffff : shift_to_even(bits, 16);
}

float from_fp16(std::uint32_t bits) {
  const std::uint32_t size = bits & 0x7fff;
  std::uint32_t wide = (size << 13) + (exponent_gap << 23);
  if (size >= 0x7c00) wide |= size == 0x7c00 ? fp32_infinity : 0x7fc00000;
  if (size < 0x0400) wide = std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
  return std::bit_cast<float>(wide | (bits & 0x8000) << 16);
}

std::uint16_t to_fp16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t size = bits & 0x7fffffff;
  const std::uint32_t exponent = size >> 23;
  std::uint32_t narrow = 0;
  if (size > fp32_infinity) {
    narrow = 0x7e00 | ((size >> 13) & 0x3ff);
  } else if (exponent > exponent_gap) {
    narrow = std::min(shift_to_even(size - (exponent_gap << 23), 13), 0x7c00U);
  } else if (exponent + 10 >= exponent_gap) {
    narrow = shift_to_even((size & 0x7fffff) | 0x800000, exponent_gap + 14 - exponent);
  }
  return narrow | (bits >> 16 & 0x8000);
}

float from_fp8(const Fp8& format, std::uint32_t code) {
  const std::uint32_t size = code & 0x7f;
  const bool is_nan = format.last_code_is_nan && size == 0x7f;
  return from_fp16((code & 0x80) << 8 | (is_nan ? 0x7e00 : size << (10 - format.fraction_bits)));
}

float for_second_rounding(float value) { return value; }

// Rounding to odd keeps enough of a double that rounding again to 16 bits is as good as once.
float for_second_rounding(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const auto bits = std::bit_cast<std::uint32_t>(nearest);
  return std::bit_cast<float>((std::abs(nearest) > std::abs(value) ? bits - 1 : bits) | 1);
}

}  // namespace

template <class Real>
void load(Format format, const void* row, std::int64_t first, int count, Real* values) {
  const auto each = [&](auto get) {
    for (int i = 0; i < count; ++i) values[i] = static_cast<Real>(get(first + i));
  };
  switch (format) {
    case Format::fp32:
      return each([&](std::int64_t c) { return read<float>(row, c); });
    case Format::fp64:
      return each([&](std::int64_t c) { return read<double>(row, c); });
    case Format::bf16:
      return each([&](std::int64_t c) { return from_bf16(read<std::uint16_t>(row, c)); });
    case Format::fp16:
      return each([&](std::int64_t c) { return from_fp16(read<std::uint16_t>(row, c)); });
    case Format::fp8_e4m3:
    case Format::fp8_e5m2:
    case Format::fp8_tbe:
      return each(
          [&](std::int64_t c) { return from_fp8(layout(format).fp8, read<std::uint8_t>(row, c)); });
    case Format::int8:
    case Format::int4:
    case Format::int2:
    case Format::int8_tbe:
    case Format::int4_tbe:
    case Format::int2_tbe:
      const int bits = layout(format).bits;
      const void* codes = advance(row, layout(format).values_offset());
      return each([&](std::int64_t c) {
        return read<std::uint8_t>(codes, c * bits >> 3) >> (c * bits & 7) & ((1 << bits) - 1);
      });
  }
}

template <class Real>
void store(Format format, void* row, std::int64_t first, int count, const Real* values) {
  const auto each = [&](auto narrow) {
    for (int i = 0; i < count; ++i) write(row, first + i, narrow(values[i]));
  };
  switch (format) {
    case Format::fp32:
      return each([](Real x) { return static_cast<float>(x); });
    case Format::fp64:
      return each([](Real x) { return static_cast<double>(x); });
    case Format::bf16:
      return each([](Real x) { return to_bf16(for_second_rounding(x)); });
    case Format::fp16:
      return each([](Real x) { return to_fp16(for_second_rounding(x)); });
    case Format::fp8_e4m3:
    case Format::fp8_e5m2:
    case Format::fp8_tbe:
    case Format::int8:
    case Format::int4:
    case Format::int2:
    case Format::int8_tbe:
    case Format::int4_tbe:
    case Format::int2_tbe:
      const Layout& packed = layout(format);
      for (int i = 0; i < count;) {
        const std::int64_t position = packed.values_offset() + packed.bytes(first + i);
        long byte = 0;
        for (int shift = 0; shift < 8; shift += packed.bits) {
          byte |= std::lrint(values[i++]) << shift;
        }
        write(row, position, static_cast<std::uint8_t>(byte));
      }
  }
}

template void load(Format, const void*, std::int64_t, int, float*);
template void load(Format, const void*, std::int64_t, int, double*);
template void store(Format, void*, std::int64_t, int, const float*);
template void store(Format, void*, std::int64_t, int, const double*);

}  // namespace bagjit::portable
