#include "reader.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace bagjit::python {
namespace {

// Of the types that have a view.
std::int64_t bytes_of(ScalarType type) {
  switch (type) {
    case ScalarType::Long:
    case ScalarType::Double:
      return 8;
    case ScalarType::Int:
    case ScalarType::Float:
      return 4;
    case ScalarType::Short:
    case ScalarType::Half:
    case ScalarType::BFloat16:
      return 2;
    default:
      return 1;
  }
}

// From one row to the next, in elements, if the last dimension makes rows that a Matrix can view.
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

// Writes the elements in order, and returns where it stopped.
template <class Element>
Element* gather(Element* target, const Element* source, Shape sizes, Shape strides) {
  if (sizes.size() == 1) {
    if (strides[0] == 1) return std::copy_n(source, sizes[0], target);
    for (std::int64_t i = 0; i < sizes[0]; ++i) *target++ = source[i * strides[0]];
    return target;
  }
  // The gradient of a concatenated output has short rows far apart, which no processor foresees.
  constexpr std::int64_t rows_ahead = 16;
  for (std::int64_t i = 0; i < sizes[0]; ++i) {
    if (i + rows_ahead < sizes[0]) __builtin_prefetch(source + (i + rows_ahead) * strides[0]);
    target = gather(target, source + i * strides[0], sizes.slice(1), strides.slice(1));
  }
  return target;
}

}  // namespace

TensorReader::TensorReader(Values values)
    : memory_(values.memory), count_(product(memory_.sizes)), source_(std::move(values.copy)) {}

TensorReader::TensorReader(Tensor tensor, const char* name) {
  resolve(tensor, name);
  memory_ = {tensor.const_data_ptr(), tensor.scalar_type(), tensor.sizes(), tensor.strides()};
  count_ = product(memory_.sizes);
  source_ = std::move(tensor);
}

void TensorReader::refuse_type(const char* name, const char* allowed) const {
  refuse(std::string(name) + " has type " + toString(type()) + ": must be " + allowed);
}

Format TensorReader::format(const char* name) const {
  const std::optional<Format> found = float_format(type());
  if (!found) refuse_type(name, "float32, bfloat16, float16 or float64");
  return *found;
}

bool TensorReader::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::int64_t i = 0; i < dims(); ++i) {
    const std::int64_t dim = transposed_ ? i : dims() - 1 - i;
    if (memory_.sizes[dim] != 1 && memory_.strides[dim] != expected) return count_ == 0;
    expected *= memory_.sizes[dim];
  }
  return true;
}

void TensorReader::copy_to(void* target) const {
  if (count_ == 0) return;
  if (is_contiguous()) {
    std::memcpy(target, memory_.data, count_ * bytes_of(type()));
    return;
  }
  const auto copy = [&]<class Element>(Element* first) {
    const auto* source = static_cast<const Element*>(memory_.data);
    if (!transposed_) return gather(first, source, memory_.sizes, memory_.strides);
    const std::array sizes{memory_.sizes[1], memory_.sizes[0]};
    const std::array strides{memory_.strides[1], memory_.strides[0]};
    return gather(first, source, sizes, strides);
  };
  const std::int64_t bytes = bytes_of(type());
  if (bytes == 1) copy(static_cast<std::uint8_t*>(target));
  if (bytes == 2) copy(static_cast<std::uint16_t*>(target));
  if (bytes == 4) copy(static_cast<std::uint32_t*>(target));
  if (bytes == 8) copy(static_cast<std::uint64_t*>(target));
}

const void* TensorReader::contiguous() {
  if (is_contiguous()) return memory_.data;
  if (!copy_ && source_ && !transposed_) copy_ = torch::stable::contiguous(*source_);
  if (!copy_) copy_to(copy_.emplace(allocate(sizes(), type())).mutable_data_ptr());
  return copy_->const_data_ptr();
}

Indices TensorReader::indices(const char* name) {
  using enum ScalarType;
  require_within_limit(count_, name);
  if (type() == Long || type() == Int || type() == Short)
    return {contiguous(), static_cast<IndexType>(bytes_of(type()) / 4), count_};
  if (type() != Byte && type() != Char) refuse_type(name, "int64, int32, int16, int8 or uint8");
  if (!copy_) {
    const Tensor narrow = allocate(sizes(), type());
    copy_to(narrow.mutable_data_ptr());
    copy_ = torch::stable::to(narrow, Long);
  }
  return {copy_->const_data_ptr(), IndexType::int64, count_};
}

std::span<const std::int32_t> TensorReader::int32s(const char* name) {
  if (type() != ScalarType::Int) refuse_type(name, "int32");
  return {static_cast<const std::int32_t*>(contiguous()), static_cast<std::size_t>(count_)};
}

Vector TensorReader::vector(const char* name) {
  if (!*this) return {};
  const Format own = format(name);
  return {contiguous(), own, count_};
}

Matrix TensorReader::rows(Format format, const char* name, std::int64_t row_dims) {
  const std::int64_t outer_dims = dims() - row_dims;
  if (row_dims < 1 || outer_dims < 0) refuse(std::string(name) + ": has too few dimensions");
  const std::int64_t width = product(sizes().slice(outer_dims));
  const std::optional<std::int64_t> stride =
      row_dims == 1 && count_ != 0 ? row_stride(sizes(), memory_.strides) : std::nullopt;
  return {stride ? memory_.data : contiguous(), format, product(sizes().slice(0, outer_dims)),
          width, stride.value_or(width) * bytes_of(type())};
}

Matrix TensorReader::matrix(const char* name, std::int64_t row_dims) {
  return rows(format(name), name, row_dims);
}

Table TensorReader::packed_table(Packing packing, std::int64_t width) {
  if (type() != ScalarType::Byte) refuse_type("weight", "uint8");
  if (dims() == 3 && sizes()[2] == 1) {  // see bagjit/_pytorch/_packed_rows.py
    memory_.sizes = memory_.sizes.slice(0, 2);
    memory_.strides = memory_.strides.slice(0, 2);
  }
  Matrix matrix = rows(packing.format, "weight", 1);
  const std::int64_t needed = row_bytes(matrix.format, width);
  if (matrix.width < needed) {
    refuse("weight has rows of " + std::to_string(matrix.width) + " bytes: " + name(matrix.format) +
           " needs " + std::to_string(needed) + " for a width of " + std::to_string(width));
  }
  matrix.width = width;
  Table table = matrix;
  table.scale = packing.scale;
  return table;
}

}  // namespace bagjit::python
