// The one reader of tensors: a tensor as bagjit's views, which live as long as the reader.
#pragma once

#include "tensors.hpp"

namespace bagjit::python {

// Each view copies a tensor whose strides have none, and refuses one of another type by `name`.
class TensorReader {
 public:
  TensorReader() = default;  // of an absent tensor
  explicit TensorReader(Values values);
  TensorReader(Tensor tensor, const char* name);

  explicit operator bool() const { return count_ >= 0; }
  [[nodiscard]] const TensorMemory& memory() const { return memory_; }
  [[nodiscard]] ScalarType type() const { return memory_.type; }
  [[nodiscard]] Shape sizes() const { return memory_.sizes; }
  [[nodiscard]] std::int64_t dims() const { return std::ssize(memory_.sizes); }
  [[nodiscard]] std::int64_t count() const { return count_; }
  // What the views point into, unless that is the memory of a tensor that somebody else holds.
  [[nodiscard]] const OptionalTensor& held() const { return copy_ ? copy_ : source_; }

  // Of a matrix. It changes the order in which the views below list the elements.
  void transpose() { transposed_ = sizes()[0] != 1 && sizes()[1] != 1; }
  void copy_to(void* target) const;

  Indices indices(const char* name = "indices");
  std::span<const std::int32_t> int32s(const char* name = "row_map");
  Vector vector(const char* name = "per_sample_weights");  // empty for an absent tensor
  // The last `row_dims` dimensions make a row.
  Matrix matrix(const char* name = "weight", std::int64_t row_dims = 1);
  // Rows of bytes that hold `width` quantized values each.
  Table packed_table(Packing packing, std::int64_t width);

 protected:
  TensorMemory memory_;

 private:
  [[noreturn]] void refuse_type(const char* name, const char* allowed) const;
  [[nodiscard]] Format format(const char* name) const;
  [[nodiscard]] bool is_contiguous() const;
  const void* contiguous();
  Matrix rows(Format format, const char* name, std::int64_t row_dims);

  std::int64_t count_ = -1;
  bool transposed_ = false;
  OptionalTensor source_;  // what `memory_` describes, if the reader has a handle of it
  OptionalTensor copy_;
};

using TensorReaders = std::span<TensorReader>;

}  // namespace bagjit::python
