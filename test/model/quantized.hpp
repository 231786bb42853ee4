// Quantized rows, byte by byte.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bagjit/views.hpp"

namespace bagjit::model {

// value = scale * code + bias
struct QuantizedRow {
  std::vector<int> codes{};
  double scale = 1;
  double bias = 0;
};

int code_bits(Format format);
Format scale_format(Format format);

// For float formats too.
std::int64_t packed_bytes(Format format, std::int64_t width);

void pack(Format format, const QuantizedRow& row, std::byte* bytes);
QuantizedRow unpack(Format format, std::int64_t width, const std::byte* bytes);

// PyTorch's formulas, which are defined in fp32: one for an fp32 scale, one for an fp16 scale.
QuantizedRow quantize(Format format, const std::vector<float>& values);

// FP8 rows have one byte for each value, and nothing else.
bool is_fp8(Format format);
double fp8_value(Format format, int code);
double fp8_largest(Format format);  // that quantizing writes
// The nearest code, and of two the even one.
int fp8_code(Format format, double value);

}  // namespace bagjit::model
