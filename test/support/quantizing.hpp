// Checks of quantize and dequantize against the model's bytes.
#pragma once

#include "support/executions.hpp"

namespace bagjit::test {

// Returns the quantized table.
Array check_quantize(const Array& input, Format format, Layout layout,
                     const Executions& executions);

void check_dequantize(const Array& input, Format format, Layout layout,
                      const Executions& executions);

}  // namespace bagjit::test
