// The operators that pack and unpack quantized tables.
#include "bagjit/convert.hpp"
#include "reader.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

std::int64_t packed_row_bytes(std::int64_t format, std::int64_t width) {
  return row_bytes(static_cast<Format>(format), width);
}

double least_scale(Tensor& weight, std::int64_t format) {
  return fp8_scale(matrix_of(weight, "weight"), static_cast<Format>(format), execution());
}

Tensor pack(Tensor& weight, std::int64_t code) {
  const Packing packing(code);
  const Matrix input = matrix_of(weight, "weight");
  Tensor packed = allocate({input.rows, row_bytes(packing.format, input.width)}, ScalarType::Byte);
  quantize_scaled(input, packing.scale,
                  {packed.mutable_data_ptr(), packing.format, input.rows, input.width},
                  execution());
  return packed;
}

Tensor unpack(const Tensor& packed, std::int64_t code, std::int64_t width, ScalarType type) {
  TensorReader reader(packed, "weight");
  const Table input = reader.packed_table(Packing(code), width);
  Tensor weight = allocate({input.weight.rows, width}, type);
  dequantize_scaled(input.weight, input.scale, output_matrix(weight), execution());
  return weight;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("row_bytes(int format, int width) -> int");
  library.def("fp8_scale(Tensor weight, int format) -> float");
  library.def("quantize(Tensor weight, int format) -> Tensor");
  library.def("dequantize(Tensor packed, int format, int width, ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeExplicitAutograd, library) {
  library.impl("row_bytes", BAGJIT_BOX(&packed_row_bytes));
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("fp8_scale", BAGJIT_BOX(&least_scale));
  library.impl("quantize", BAGJIT_BOX(&pack));
  library.impl("dequantize", BAGJIT_BOX(&unpack));
}

}  // namespace bagjit::python
