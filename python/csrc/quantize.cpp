// The operators that pack and unpack quantized tables.
#include "bagjit/convert.hpp"
#include "runtime.hpp"
#include "tensors.hpp"

namespace bagjit::python {
namespace {

std::int64_t packed_row_bytes(std::int64_t format, std::int64_t width) {
  return row_bytes(static_cast<Format>(format), width);
}

Tensor pack(Tensor& weight, std::int64_t format) {
  const Matrix input = matrix_of(weight, "weight");
  Tensor packed = allocate({input.rows, packed_row_bytes(format, input.width)}, ScalarType::Byte);
  quantize(input, {packed.mutable_data_ptr(), static_cast<Format>(format), input.rows, input.width},
           execution());
  return packed;
}

Tensor unpack(Tensor& packed, std::int64_t format, std::int64_t width, ScalarType type) {
  const Matrix input = packed_matrix_of(packed, format, width);
  Tensor weight = allocate({input.rows, width}, type);
  dequantize(input, output_matrix(weight), execution());
  return weight;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("row_bytes(int format, int width) -> int");
  library.def("quantize(Tensor weight, int format) -> Tensor");
  library.def("dequantize(Tensor packed, int format, int width, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeExplicitAutograd, library) {
  library.impl("row_bytes", BAGJIT_BOX(&packed_row_bytes));
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("quantize", BAGJIT_BOX(&pack));
  library.impl("dequantize", BAGJIT_BOX(&unpack));
}

}  // namespace bagjit::python
