#include "model/numbers.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace bagjit::model {
namespace {

struct Encoding {
  int bytes;
  int fraction_bits;
  int min_exponent;
};

Encoding encoding(Format format) {
  switch (format) {
    case Format::bf16:
      return {2, 7, -126};
    case Format::fp16:
      return {2, 10, -14};
    case Format::fp64:
      return {8, 52, -1022};
    default:
      return {4, 23, -126};
  }
}

int infinity_bits(Format format) {
  const int fraction_bits = encoding(format).fraction_bits;
  return 0x7fff >> fraction_bits << fraction_bits;
}

int exponent(Format format, double value) {
  const int lowest = encoding(format).min_exponent;
  return value == 0 ? lowest : std::max(std::ilogb(value), lowest);
}

template <class T>
T read(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
void write(std::byte* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

bool is_float(Format format) { return format <= Format::fp64; }

std::int64_t element_bytes(Format format) { return encoding(format).bytes; }

double spacing(Format format, double value) {
  return std::ldexp(1.0, exponent(format, value) - encoding(format).fraction_bits);
}

double from_bits(Format format, std::uint16_t bits) {
  const Encoding code = encoding(format);
  const int magnitude = bits & 0x7fff;
  const double sign = bits == magnitude ? 1 : -1;
  if (magnitude > infinity_bits(format)) return NAN;
  if (magnitude == infinity_bits(format)) return sign * INFINITY;
  const int binade = std::max((magnitude >> code.fraction_bits) - 1, 0);
  const int steps = magnitude - (binade << code.fraction_bits);
  return sign * std::ldexp(steps, code.min_exponent + binade - code.fraction_bits);
}

std::uint16_t to_bits(Format format, double value) {
  if (std::isnan(value)) return 0x7fff;
  int magnitude = infinity_bits(format);
  if (std::isfinite(value)) {
    const Encoding code = encoding(format);
    const int binade = exponent(format, value) - code.min_exponent;
    const auto steps = static_cast<int>(std::nearbyint(std::abs(value) / spacing(format, value)));
    magnitude = std::min(magnitude, (binade << code.fraction_bits) + steps);
  }
  return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
}

double load(Format format, const std::byte* address) {
  if (format == Format::fp64) return read<double>(address);
  if (format == Format::fp32) return read<float>(address);
  return from_bits(format, read<std::uint16_t>(address));
}

void store(Format format, std::byte* address, double value) {
  if (format == Format::fp64) {
    write(address, value);
  } else if (format == Format::fp32) {
    write(address, static_cast<float>(value));
  } else {
    write(address, to_bits(format, value));
  }
}

double round_to(Format format, double value) {
  std::array<std::byte, 8> bytes{};
  store(format, bytes.data(), value);
  return load(format, bytes.data());
}

}  // namespace bagjit::model
