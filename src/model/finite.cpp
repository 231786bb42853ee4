#include "model/finite.hpp"

#include <cmath>

#include "files/safetensors.hpp"
#include "kernel/integers.hpp"
#include "kernel/layout.hpp"

namespace bagjit {
namespace {

// Without an early exit, so that it is vectorized.
template <class Bits>
bool none_has_all(Bits mask, const void* values, std::int64_t count) {
  Bits found = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(values) + i * sizeof bits, sizeof bits);
    found |= (bits & mask) == mask ? 1 : 0;
  }
  return found == 0;
}

bool is_finite_row(Format format, std::int64_t width, const void* row) {
  const Layout& parts = layout(format);
  const void* const header = advance(row, parts.header_offset(width));
  // clang-format off
  switch (format) {
    case Format::fp32: return none_has_all<std::uint32_t>(0x7f80'0000, row, width);
    case Format::bf16: return none_has_all<std::uint16_t>(0x7f80, row, width);
    case Format::fp16: return none_has_all<std::uint16_t>(0x7c00, row, width);
    case Format::fp64: return none_has_all<std::uint64_t>(0x7ff0'0000'0000'0000, row, width);
    case Format::fp8_e4m3: return none_has_all<std::uint8_t>(0x7f, row, width);
    case Format::fp8_e5m2: return none_has_all<std::uint8_t>(0x7c, row, width);
    case Format::fp8_tbe: break;
    case Format::int8:
      return std::isfinite(read<float>(header, 0)) && std::isfinite(read<float>(header, 1));
    case Format::int4: case Format::int2:
    case Format::int8_tbe: case Format::int4_tbe: case Format::int2_tbe:
      return is_finite_row(Format::fp16, 2, header);
  }
  // clang-format on
  return true;
}

}  // namespace

std::optional<std::int64_t> first_not_finite(Format format, std::int64_t width, const void* rows,
                                             std::int64_t count) {
  const std::int64_t size = layout(format).row_bytes(width);
  for (std::int64_t i = 0; width != 0 && i < count; ++i) {
    if (!is_finite_row(format, width, advance(rows, i * size))) return i;
  }
  return std::nullopt;
}

void refuse_row(const std::string& table, std::int64_t row, const std::string& problem) {
  throw Error(ErrorCode::unrepresentable, "table " + safetensors::quoted(table) + ", row " +
                                              std::to_string(row) + ": " + problem);
}

}  // namespace bagjit
