// Checks of quantize and dequantize against the model's bytes.
#pragma once

#include "support/executions.hpp"

namespace bagjit::test {

// Returns the quantized table.
Array check_quantize(const Array& input, Format format, Layout layout,
                     const Executions& executions);

void check_dequantize(const Array& input, Format format, Layout layout,
                      const Executions& executions);

// All 256 codes, in rows of this width: each decodes exactly. Each value that quantizing writes,
// each tie between two of them and each neighbour of a tie encodes to its code.
void check_every_fp8_code(Format format, std::int64_t width, Layout layout,
                          const Executions& executions);

}  // namespace bagjit::test
