// Where the parts of a row lie in each format.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "bagjit/views.hpp"

namespace bagjit {

inline constexpr int cache_line = 64;

// A float of one byte. It is read as the fp16 with the same sign, exponent and fraction.
struct Fp8 {
  int fraction_bits = 0;  // 0 for any other format
  int largest_code = 0;   // that quantizing writes
  bool last_code_is_nan = false;

  [[nodiscard]] constexpr int exponent_bias() const { return (1 << (6 - fraction_bits)) - 1; }
  // What that fp16 is multiplied by, to make up for its larger bias.
  [[nodiscard]] constexpr float unit() const {
    return static_cast<float>(1 << (15 - exponent_bias()));
  }
};

struct Layout {
  const char* name = nullptr;
  int bits = 0;          // of one value or code
  int header_bytes = 0;  // of the scale and the bias together, which are both fp32 or both fp16
  bool header_first = false;
  Fp8 fp8{};

  [[nodiscard]] constexpr bool has_header() const { return header_bytes != 0; }
  [[nodiscard]] constexpr bool is_fp8() const { return fp8.fraction_bits != 0; }
  [[nodiscard]] constexpr bool quantized() const { return bits < 16; }
  [[nodiscard]] constexpr Format header_format() const {
    return header_bytes == 8 ? Format::fp32 : Format::fp16;
  }
  [[nodiscard]] constexpr std::int64_t bytes(std::int64_t columns) const {
    return columns * bits / 8;
  }
  [[nodiscard]] constexpr int values_offset() const { return header_first ? header_bytes : 0; }
  [[nodiscard]] constexpr std::int64_t header_offset(std::int64_t width) const {
    return header_first ? 0 : bytes(width);
  }
  [[nodiscard]] constexpr std::int64_t row_bytes(std::int64_t width) const {
    return bytes(width) + header_bytes;
  }
};

// No switch over formats has a default, so one that lacks a new format does not compile.
constexpr Layout describe(Format format) {
  // clang-format off
  switch (format) {
    case Format::fp32: return {"fp32", 32};
    case Format::bf16: return {"bf16", 16};
    case Format::fp16: return {"fp16", 16};
    case Format::fp64: return {"fp64", 64};
    case Format::int8: return {"int8", 8, 8};
    case Format::int4: return {"int4", 4, 4};
    case Format::int2: return {"int2", 2, 4};
    case Format::int8_tbe: return {"int8_tbe", 8, 4, true};
    case Format::int4_tbe: return {"int4_tbe", 4, 4, true};
    case Format::int2_tbe: return {"int2_tbe", 2, 4, true};
    case Format::fp8_e4m3: return {.name = "fp8_e4m3", .bits = 8, .fp8 = {3, 0x7e, true}};
    case Format::fp8_e5m2: return {.name = "fp8_e5m2", .bits = 8, .fp8 = {2, 0x7b}};
    case Format::fp8_tbe: return {.name = "fp8_tbe", .bits = 8, .fp8 = {3, 0x77}};
  }
  // clang-format on
  return {};
}

inline constexpr auto layouts = [] {
  constexpr std::size_t count = [] {
    std::size_t formats = 0;
    while (describe(static_cast<Format>(formats)).name != nullptr) ++formats;
    return formats;
  }();
  std::array<Layout, count> all{};
  for (std::size_t i = 0; i < count; ++i) all[i] = describe(static_cast<Format>(i));
  return all;
}();

constexpr bool known(Format format) { return static_cast<std::size_t>(format) < layouts.size(); }
constexpr const Layout& layout(Format format) { return layouts[static_cast<std::size_t>(format)]; }

}  // namespace bagjit
