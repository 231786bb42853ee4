#include "tensors.hpp"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <fstream>

#include "reader.hpp"

namespace bagjit::python {
namespace {

// `tensor` becomes whichever tensor the view points into.
template <class View>
auto view_of(Tensor& tensor, const char* name, View view) {
  TensorReader reader(tensor, name);
  const auto result = view(reader);
  tensor = reader.held().value_or(tensor);
  return result;
}

MutableMatrix writable(const Tensor& tensor, const Matrix& view) {
  return {tensor.mutable_data_ptr(), view.format, view.rows, view.width, view.stride_bytes};
}

void advise(const Tensor& tensor, int advice) {
  constexpr std::size_t huge_page = 2 << 20;
  std::size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes < 2 * huge_page || !tensor.is_contiguous()) return;
  require_resolved(tensor.get(), "weight");
  void* start = tensor.mutable_data_ptr();
  std::align(huge_page, huge_page, start, bytes);
  madvise(start, bytes - bytes % huge_page, advice);  // only advice: failure is harmless
}

}  // namespace

void refuse(const std::string& message) { throw Refusal(message); }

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

Matrix matrix_of(Tensor& tensor, const char* name, std::int64_t row_dims) {
  return view_of(tensor, name, [&](TensorReader& reader) { return reader.matrix(name, row_dims); });
}

Vector vector_of(OptionalTensor& tensor, const char* name) {
  if (!tensor) return {};
  return view_of(*tensor, name, [&](TensorReader& reader) { return reader.vector(name); });
}

Indices indices_of(Tensor& tensor, const char* name) {
  return view_of(tensor, name, [&](TensorReader& reader) { return reader.indices(name); });
}

std::int64_t element(const Indices& values, std::int64_t position) {
  switch (values.type) {
    case IndexType::int16:
      return static_cast<const std::int16_t*>(values.data)[position];
    case IndexType::int32:
      return static_cast<const std::int32_t*>(values.data)[position];
    default:
      return static_cast<const std::int64_t*>(values.data)[position];
  }
}

std::optional<Bags> bags_of(OptionalTensor& bags, std::int64_t form) {
  if (!bags) return std::nullopt;
  return Bags{.form = static_cast<Bags::Form>(form), .values = indices_of(*bags, "offsets")};
}

std::int64_t bag_count(const Bags& bags) {
  if (bags.form == Bags::Form::fixed) return bags.count;
  return std::max<std::int64_t>(bags.values.size - (bags.form == Bags::Form::offsets ? 1 : 0), 0);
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
    const std::int64_t count = shape.empty() ? 1 : shape[0] * strides[0];
    refuse("not enough memory for a tensor of " + std::to_string(count) + " elements");
  }
  Tensor tensor(handle);
  constexpr std::int64_t fewest_advised = 1 << 19;  // of the widest type; asking costs a small call
  if (!shape.empty() && shape[0] * strides[0] >= fewest_advised) advise_huge_pages(tensor);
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

MutableMatrix output_matrix(const Tensor& tensor, ScalarType type, std::int64_t rows,
                            std::int64_t width) {
  const std::optional<Format> format = float_format(type);
  if (!format) refuse("an output must have a float type");
  return {tensor.mutable_data_ptr(), *format, rows, width, width * row_bytes(*format, 1)};
}

MutableMatrix output_matrix(const Tensor& tensor, std::int64_t row_dims) {
  const Shape sizes = tensor.sizes();
  const std::int64_t outer_dims = std::ssize(sizes) - row_dims;
  if (row_dims < 1 || outer_dims < 0) refuse("output: has too few dimensions");
  return output_matrix(tensor, tensor.scalar_type(), product(sizes.slice(0, outer_dims)),
                       product(sizes.slice(outer_dims)));
}

MutableVector output_vector(const Tensor& tensor) {
  const MutableMatrix row = output_matrix(tensor, tensor.scalar_type(), 1, tensor.numel());
  return {row.data, row.format, row.width};
}

void* writable_data(AtenTensorHandle tensor) {
  void* data = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_get_mutable_data_ptr(tensor, &data));
  return data;
}

WritableTable::WritableTable(const Tensor& table) : table_(table), rows_(table) {
  require_resolved(table.get(), "weight");
  const Matrix view = matrix_of(rows_, "weight");
  matrix_ = writable(rows_, view);
}

void WritableTable::commit() {
  if (rows_.get() != table_.get()) torch::stable::copy_(table_, rows_);
}

}  // namespace bagjit::python
