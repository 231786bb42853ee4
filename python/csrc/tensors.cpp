#include "tensors.hpp"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <numeric>
#include <stdexcept>

namespace bagjit::python {
namespace {

[[noreturn]] void refuse_type(const Tensor& tensor, const char* name, const char* allowed) {
  refuse(std::string(name) + " has type " + toString(tensor.scalar_type()) + ": must be " +
         allowed);
}

Format format_of(const Tensor& tensor, const char* name) {
  const std::optional<Format> format = float_format(tensor.scalar_type());
  if (!format) refuse_type(tensor, name, "float32, bfloat16, float16 or float64");
  return *format;
}

void make_contiguous(Tensor& tensor) {
  if (!tensor.is_contiguous()) tensor = torch::stable::contiguous(tensor);
}

std::int64_t product(Shape sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
}

Matrix rows_of(Tensor& tensor, Format format, const char* name, std::int64_t row_dims) {
  const Shape sizes = tensor.sizes();
  const std::int64_t outer_dims = std::ssize(sizes) - row_dims;
  if (row_dims < 1 || outer_dims < 0) refuse(std::string(name) + ": has too few dimensions");
  const std::int64_t rows = product(sizes.slice(0, outer_dims));
  const std::int64_t width = product(sizes.slice(outer_dims));

  std::int64_t stride = width;
  if (!tensor.is_contiguous()) {
    const std::optional<std::int64_t> step =
        row_dims == 1 ? row_stride(sizes, tensor.strides()) : std::nullopt;
    if (step) {
      stride = *step;
    } else {
      make_contiguous(tensor);
    }
  }
  return {tensor.const_data_ptr(), format, rows, width,
          stride * static_cast<std::int64_t>(tensor.element_size())};
}

MutableMatrix writable(const Tensor& tensor, const Matrix& view) {
  return {tensor.mutable_data_ptr(), view.format, view.rows, view.width, view.stride_bytes};
}

void advise(const Tensor& tensor, int advice) {
  constexpr std::size_t huge_page = 2 << 20;
  std::size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < 2 * huge_page || !tensor.is_contiguous()) return;
  require_resolved(tensor, "weight");
  void* start = tensor.mutable_data_ptr();
  std::align(huge_page, huge_page, start, bytes);
  madvise(start, bytes - bytes % huge_page, advice);  // only advice: failure is harmless
}

}  // namespace

void refuse(const std::string& message) { throw std::runtime_error(message); }

void require_within_limit(std::int64_t count, const char* what) {
  if (count > max_lookups) {
    refuse(std::to_string(count) + " " + what + ": a call takes at most " +
           std::to_string(max_lookups));
  }
}

std::optional<Format> float_format(ScalarType type) {
  switch (type) {
    case ScalarType::Float:
      return Format::fp32;
    case ScalarType::BFloat16:
      return Format::bf16;
    case ScalarType::Half:
      return Format::fp16;
    case ScalarType::Double:
      return Format::fp64;
    default:
      return std::nullopt;
  }
}

std::optional<std::int64_t> row_stride(Shape sizes, Shape strides) {
  if (strides.back() != 1 && sizes.back() != 1) return std::nullopt;
  std::int64_t stride = sizes.back();
  std::int64_t rows = 1;
  for (std::size_t dim = sizes.size() - 1; dim-- > 0; rows *= sizes[dim]) {
    if (sizes[dim] == 1) continue;
    if (rows == 1) stride = strides[dim];
    if (strides[dim] != rows * stride) return std::nullopt;
  }
  if (stride != 0 && stride < sizes.back()) return std::nullopt;
  return stride;
}

Matrix matrix_of(Tensor& tensor, const char* name, std::int64_t row_dims) {
  resolve(tensor, name);
  return rows_of(tensor, format_of(tensor, name), name, row_dims);
}

Table packed_table_of(Tensor& tensor, Packing packing, std::int64_t width) {
  if (tensor.scalar_type() != ScalarType::Byte) refuse_type(tensor, "weight", "uint8");
  resolve(tensor, "weight");
  Matrix matrix = rows_of(tensor, packing.format, "weight", 1);
  const std::int64_t needed = row_bytes(matrix.format, width);
  if (matrix.width < needed) {
    refuse("weight has rows of " + std::to_string(matrix.width) + " bytes: " + name(matrix.format) +
           " needs " + std::to_string(needed) + " for a width of " + std::to_string(width));
  }
  matrix.width = width;
  return packing.table_of(matrix);
}

Vector vector_of(OptionalTensor& tensor, const char* name) {
  if (!tensor) return {};
  resolve(*tensor, name);
  make_contiguous(*tensor);
  return {tensor->const_data_ptr(), format_of(*tensor, name), tensor->numel()};
}

Indices indices_of(Tensor& tensor, const char* name) {
  require_within_limit(tensor.numel(), name);
  resolve(tensor, name);
  IndexType type = IndexType::int64;
  switch (tensor.scalar_type()) {
    case ScalarType::Long:
      break;
    case ScalarType::Int:
      type = IndexType::int32;
      break;
    case ScalarType::Short:
      type = IndexType::int16;
      break;
    case ScalarType::Byte:
    case ScalarType::Char:
      tensor = torch::stable::to(tensor, ScalarType::Long);
      break;
    default:
      refuse_type(tensor, name, "int64, int32, int16, int8 or uint8");
  }
  make_contiguous(tensor);
  return {tensor.const_data_ptr(), type, tensor.numel()};
}

std::span<const std::int32_t> int32s_of(Tensor& tensor, const char* name) {
  if (tensor.scalar_type() != ScalarType::Int) refuse_type(tensor, name, "int32");
  resolve(tensor, name);
  make_contiguous(tensor);
  return {static_cast<const std::int32_t*>(tensor.const_data_ptr()),
          static_cast<std::size_t>(tensor.numel())};
}

Tensor allocate(Shape shape, ScalarType type) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  thread_local Integers strides;
  strides.assign(shape.size(), 1);
  for (std::size_t dim = shape.size(); dim > 1; --dim) {
    strides[dim - 2] = strides[dim - 1] * std::max<std::int64_t>(shape[dim - 1], 1);
  }
  // Called directly, since the dispatcher would double the cost of a small lookup.
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(),
                               to<std::int32_t>(from(type)), aoti_torch_device_type_cpu(), 0,
                               &handle) != AOTI_TORCH_SUCCESS) {
    refuse("not enough memory for a tensor of " + std::to_string(product(shape)) + " elements");
  }
  Tensor tensor(handle);
  advise_huge_pages(tensor);
  return tensor;
}

Tensor allocate_like(const Tensor& tensor) {
  return allocate(tensor.sizes(), tensor.scalar_type());
}

void advise_huge_pages(const Tensor& tensor) { advise(tensor, MADV_HUGEPAGE); }

void move_to_huge_pages(const Tensor& tensor) {
  // Collapsing ignores the system's setting, so read it here.
  std::string setting;
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
  if (setting.empty() || setting.find("[never]") != std::string::npos) return;
  constexpr int collapse = 25;  // MADV_COLLAPSE, of Linux 6.1
  advise(tensor, MADV_HUGEPAGE);
  advise(tensor, collapse);
}

MutableMatrix output_matrix(const Tensor& tensor, std::int64_t row_dims) {
  Tensor handle = tensor;
  return writable(tensor, rows_of(handle, format_of(handle, "output"), "output", row_dims));
}

MutableVector output_vector(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), format_of(tensor, "output"), tensor.numel()};
}

WritableTable::WritableTable(const Tensor& table) : table_(table), rows_(table) {
  require_resolved(table, "weight");
  const Matrix view = rows_of(rows_, format_of(rows_, "weight"), "weight", 1);
  matrix_ = writable(rows_, view);
}

void WritableTable::commit() {
  if (rows_.get() != table_.get()) torch::stable::copy_(table_, rows_);
}

}  // namespace bagjit::python
