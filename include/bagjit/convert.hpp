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

// The same two for FP8 rows whose values are their codes times `scale`, as in Table.
BAGJIT_API void quantize_scaled(const Matrix& input, float scale, const MutableMatrix& output,
                                const Execution& execution = {});
BAGJIT_API void dequantize_scaled(const Matrix& input, float scale, const MutableMatrix& output,
                                  const Execution& execution = {});

// The least power of two under which an FP8 format holds every value of `input`.
BAGJIT_API float fp8_scale(const Matrix& input, Format format, const Execution& execution = {});

}  // namespace bagjit
