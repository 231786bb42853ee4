#include "operand.hpp"

#include <cstring>

namespace bagjit::python {
namespace {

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
    case ScalarType::Byte:
      return 1;
    default:
      return 0;
  }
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

bool Operand::read(PyObject* object, const char* name) {
  std::optional<Values> values = values_of(object, name);
  if (!values || bytes_of(values->memory.type) == 0) return false;
  memory_ = values->memory;
  resolved_ = std::move(values->copy);
  count_ = 1;
  for (const std::int64_t size : memory_.sizes) count_ *= size;
  owner_ = shared(object);
  return true;
}

void Operand::transpose() { transposed_ = sizes()[0] != 1 && sizes()[1] != 1; }

void Operand::squeeze_last() {
  if (sizes().back() != 1) return;
  memory_.sizes = memory_.sizes.slice(0, memory_.sizes.size() - 1);
  memory_.strides = memory_.strides.slice(0, memory_.sizes.size());
}

bool Operand::is_contiguous() const {
  std::int64_t expected = 1;
  for (std::int64_t i = 0; i < dims(); ++i) {
    const std::int64_t dim = transposed_ ? i : dims() - 1 - i;
    if (memory_.sizes[dim] != 1 && memory_.strides[dim] != expected) return count_ == 0;
    expected *= memory_.sizes[dim];
  }
  return true;
}

void Operand::copy_to(void* target) const {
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

const void* Operand::contiguous() {
  if (is_contiguous()) return memory_.data;
  void* data = copy_.emplace(allocate({count_}, type())).mutable_data_ptr();
  copy_to(data);
  return data;
}

Indices Operand::indices() {
  require_within_limit(count_, "indices");
  if (float_format(type()) || type() == ScalarType::Byte) refuse("not a type of index");
  return {contiguous(), static_cast<IndexType>(bytes_of(type()) / 4), count_};
}

std::span<const std::int32_t> Operand::int32s() {
  if (type() != ScalarType::Int) refuse("not int32");
  return {static_cast<const std::int32_t*>(contiguous()), static_cast<std::size_t>(count_)};
}

Vector Operand::vector() {
  if (!*this) return {};
  const std::optional<Format> format = float_format(type());
  if (!format) refuse("not a float type");
  return {contiguous(), *format, count_};
}

Matrix Operand::rows(Format format) {
  if (dims() == 0) refuse("a scalar has no rows");
  const std::int64_t width = sizes().back();
  std::int64_t count = 1;
  for (const std::int64_t size : sizes().slice(0, dims() - 1)) count *= size;
  const std::optional<std::int64_t> stride = row_stride(sizes(), memory_.strides);
  return {stride ? memory_.data : contiguous(), format, count, width,
          stride.value_or(width) * bytes_of(type())};
}

Matrix Operand::matrix() {
  const std::optional<Format> format = float_format(type());
  if (!format) refuse("not a float type");
  return rows(*format);
}

void* Operand::writable(const std::string& name) {
  if (resolved_ || copy_) {
    refuse(name + ": must have contiguous rows, and be no lazily negated or zero tensor");
  }
  // A tensor that shares its memory until it is written gets its own here.
  const Object address = owned(PyObject_CallMethod(owner_.get(), "data_ptr", nullptr));
  void* const data = PyLong_AsVoidPtr(address.get());
  memory_.data = data;
  return data;
}

MutableMatrix Operand::writable_matrix() {
  const Matrix view = matrix();
  return {writable("weight"), view.format, view.rows, view.width, view.stride_bytes};
}

Table Operand::packed_table(Packing packing, std::int64_t width) {
  Matrix matrix = rows(packing.format);
  if (type() != ScalarType::Byte || matrix.width < row_bytes(packing.format, width))
    refuse("not packed");
  matrix.width = width;
  return packing.table_of(matrix);
}

}  // namespace bagjit::python
