#include "model/quantized.hpp"

#include <algorithm>
#include <cmath>

#include "model/numbers.hpp"

namespace bagjit::model {
namespace {

struct Offsets {
  std::int64_t codes;
  std::int64_t scale;
  std::int64_t bias;
};

std::int64_t code_bytes(Format format, std::int64_t width) {
  return (width * code_bits(format) + 7) / 8;
}

Offsets offsets(Format format, std::int64_t width) {
  const std::int64_t size = element_bytes(scale_format(format));
  if (format >= Format::int8_tbe) return {.codes = 2 * size, .scale = 0, .bias = size};
  const std::int64_t end = code_bytes(format, width);
  return {.codes = 0, .scale = end, .bias = end + size};
}

float to_fp16(float value) { return static_cast<float>(round_to(Format::fp16, value)); }

}  // namespace

int code_bits(Format format) {
  if (format == Format::int8 || format == Format::int8_tbe || is_fp8(format)) return 8;
  return format == Format::int4 || format == Format::int4_tbe ? 4 : 2;
}

Format scale_format(Format format) { return format == Format::int8 ? Format::fp32 : Format::fp16; }

std::int64_t packed_bytes(Format format, std::int64_t width) {
  if (is_float(format)) return width * element_bytes(format);
  if (is_fp8(format)) return width;
  return code_bytes(format, width) + 2 * element_bytes(scale_format(format));
}

void pack(Format format, const QuantizedRow& row, std::byte* bytes) {
  const std::int64_t width = std::ssize(row.codes);
  const Offsets at = offsets(format, width);
  std::fill_n(bytes + at.codes, code_bytes(format, width), std::byte{0});
  for (std::int64_t c = 0; c < width; ++c) {
    const std::int64_t bit = c * code_bits(format);
    bytes[at.codes + bit / 8] |= static_cast<std::byte>(row.codes[c] << bit % 8);
  }
  store(scale_format(format), bytes + at.scale, row.scale);
  store(scale_format(format), bytes + at.bias, row.bias);
}

QuantizedRow unpack(Format format, std::int64_t width, const std::byte* bytes) {
  const Offsets at = offsets(format, width);
  QuantizedRow row{.scale = load(scale_format(format), bytes + at.scale),
                   .bias = load(scale_format(format), bytes + at.bias)};
  for (std::int64_t c = 0; c < width; ++c) {
    const std::int64_t bit = c * code_bits(format);
    const int byte = std::to_integer<int>(bytes[at.codes + bit / 8]);
    row.codes.push_back((byte >> bit % 8) % (1 << code_bits(format)));
  }
  return row;
}

QuantizedRow quantize(Format format, const std::vector<float>& values) {
  const auto top = static_cast<float>((1 << code_bits(format)) - 1);
  const float highest = *std::max_element(values.begin(), values.end());
  float bias = *std::min_element(values.begin(), values.end());
  float scale = (highest - bias) / top;
  float inverse = top / (highest - bias + 1e-8F);
  if (scale_format(format) == Format::fp16) {
    bias = to_fp16(bias);
    scale = to_fp16((highest - bias) / top);
    if (scale == 0 || std::isinf(1 / scale)) scale = 1;
    inverse = 1 / scale;
  }
  QuantizedRow row{.scale = scale, .bias = bias};
  for (const float x : values) {
    const float code = std::nearbyint((x - bias) * inverse);
    row.codes.push_back(static_cast<int>(std::clamp(code, 0.0F, top)));
  }
  return row;
}

bool is_fp8(Format format) {
  return format == Format::fp8_e4m3 || format == Format::fp8_e5m2 || format == Format::fp8_tbe;
}

double fp8_value(Format format, int code) {
  if (format == Format::fp8_e5m2) return from_bits(Format::fp16, code << 8);
  const int exponent = code / 8 % 16;
  const int fraction = code % 8;
  if (format == Format::fp8_e4m3 && exponent == 15 && fraction == 7) return NAN;
  const double size =
      exponent == 0 ? std::ldexp(fraction / 8.0, -6) : std::ldexp(1 + fraction / 8.0, exponent - 7);
  return code < 128 ? size : -size;
}

double fp8_largest(Format format) {
  if (format == Format::fp8_e5m2) return 57344;
  return format == Format::fp8_e4m3 ? 448 : 240;
}

int fp8_code(Format format, double value) {
  int code = 0;
  for (; fp8_value(format, code) < fp8_largest(format); ++code) {
    const double middle = (fp8_value(format, code) + fp8_value(format, code + 1)) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return std::signbit(value) ? code + 128 : code;
}

}  // namespace bagjit::model
