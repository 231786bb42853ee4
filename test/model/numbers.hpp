// The float formats, from their definitions: a sign, an exponent and a fraction.
#pragma once

#include <cstddef>
#include <cstdint>

#include "bagjit/views.hpp"

namespace bagjit::model {

bool is_float(Format format);
std::int64_t element_bytes(Format format);

// The distance between neighbouring values of the format around `value`.
double spacing(Format format, double value);

// For bf16 and fp16. Encoding rounds to nearest, with ties to even.
double from_bits(Format format, std::uint16_t bits);
std::uint16_t to_bits(Format format, double value);

double load(Format format, const std::byte* address);
void store(Format format, std::byte* address, double value);
double round_to(Format format, double value);

}  // namespace bagjit::model
