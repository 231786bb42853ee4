// Moving numbers between formats.
#pragma once

#include "bagjit/execution.hpp"
#include "bagjit/views.hpp"

namespace bagjit {

// Between any two float formats, to nearest with ties to even.
BAGJIT_API void convert(const Vector& input, const MutableVector& output,
                        const Execution& execution = {});

// From fp32, bf16 or fp16 to a quantized format of the same shape. A row that the format cannot
// represent is an error that names it.
BAGJIT_API void quantize(const Matrix& input, const MutableMatrix& output,
                         const Execution& execution = {});

// From a quantized format to a float format of the same shape.
BAGJIT_API void dequantize(const Matrix& input, const MutableMatrix& output,
                           const Execution& execution = {});

}  // namespace bagjit
