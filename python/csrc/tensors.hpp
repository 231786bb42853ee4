// PyTorch's tensors as bagjit's views. A function that takes `Tensor&` replaces it with a copy when
// its strides have no view or its memory is not its value, so the view lives as long as that
// handle.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bagjit/forward.hpp"
#include "values.hpp"

namespace bagjit::python {

using Integers = std::vector<std::int64_t>;

// A quantized table's format and scale, in one integer: see bagjit/nn/_quantized_layout.py.
struct Packing {
  Format format;
  float scale;

  explicit Packing(std::int64_t code)
      : format(static_cast<Format>(code & 255)),
        scale(code >> 8 == 0 ? 1 : std::bit_cast<float>(static_cast<std::uint32_t>(code >> 8))) {}
};

// Of bad input. It becomes a RuntimeError.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};
[[noreturn]] void refuse(const std::string& message);
// The library checks this limit too, but only after a copy or an output has been allocated.
void require_within_limit(std::int64_t count, const char* what);

inline std::int64_t product(Shape sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies{});
}

std::optional<Format> float_format(ScalarType type);

// The last `row_dims` dimensions make a row.
Matrix matrix_of(Tensor& tensor, const char* name, std::int64_t row_dims = 1);
Vector vector_of(OptionalTensor& tensor, const char* name);
Indices indices_of(Tensor& tensor, const char* name);
std::optional<Bags> bags_of(OptionalTensor& bags, std::int64_t form);

std::int64_t element(const Indices& values, std::int64_t position);
std::int64_t bag_count(const Bags& bags);

// Contiguous and uninitialized.
Tensor allocate(Shape shape, ScalarType type);
Tensor allocate_like(const Tensor& tensor);
// Asks for huge pages under a large tensor. It acts on pages that are not yet touched.
void advise_huge_pages(const Tensor& tensor);
// The same, and the system copies the pages that are in use. Their addresses stay.
void move_to_huge_pages(const Tensor& tensor);

// Views of what `allocate` returned.
MutableMatrix output_matrix(const Tensor& tensor, std::int64_t row_dims = 1);
MutableMatrix output_matrix(const Tensor& tensor, ScalarType type, std::int64_t rows,
                            std::int64_t width);
MutableVector output_vector(const Tensor& tensor);

// A tensor that shares its memory until it is written gets its own here.
void* writable_data(AtenTensorHandle tensor);

// A table to change in place. If its rows are not contiguous, `commit` brings a copy back.
class WritableTable {
 public:
  explicit WritableTable(const Tensor& table);
  [[nodiscard]] const MutableMatrix& matrix() const { return matrix_; }
  void commit();

 private:
  Tensor table_;
  Tensor rows_;
  MutableMatrix matrix_;
};

// The elements of a tensor that must already be contiguous and of this type.
template <class Element>
std::span<Element> elements_of(const auto& tensor, ScalarType type, const char* name) {
  const TensorMemory memory = require_resolved(tensor.get(), name);
  bool is_contiguous = false;
  TORCH_ERROR_CODE_CHECK(aoti_torch_is_contiguous(tensor.get(), &is_contiguous));
  if (memory.type != type || !is_contiguous)
    refuse(std::string(name) + ": must be a contiguous tensor of " + toString(type));
  return {static_cast<Element*>(writable_data(tensor.get())),
          static_cast<std::size_t>(product(memory.sizes))};
}

}  // namespace bagjit::python
