// Where the parts of a row lie in each format.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "bagjit/views.hpp"

namespace bagjit {

inline constexpr int cache_line = 64;

struct Layout {
  const char* name;
  int bits;              // of one value or code
  int header_bytes = 0;  // of the scale and the bias together, which are both fp32 or both fp16
  bool header_first = false;

  [[nodiscard]] constexpr bool quantized() const { return header_bytes != 0; }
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

// In the order of Format.
inline constexpr std::array<Layout, 10> layouts{{
    {"fp32", 32},
    {"bf16", 16},
    {"fp16", 16},
    {"fp64", 64},
    {"int8", 8, 8},
    {"int4", 4, 4},
    {"int2", 2, 4},
    {"int8_tbe", 8, 4, true},
    {"int4_tbe", 4, 4, true},
    {"int2_tbe", 2, 4, true},
}};

constexpr bool known(Format format) { return static_cast<std::size_t>(format) < layouts.size(); }
constexpr const Layout& layout(Format format) { return layouts[static_cast<std::size_t>(format)]; }

}  // namespace bagjit
