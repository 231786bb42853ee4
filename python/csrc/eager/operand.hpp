// A tensor from Python as bagjit's views, which live as long as the operand.
#pragma once

#include <memory>

#include "bridge.hpp"

namespace bagjit::python {

class Operand {
 public:
  // False unless it is a tensor that `values_of` takes, of a type that the library takes.
  [[nodiscard]] bool read(PyObject* object, const char* name = "a tensor");
  // None leaves the operand empty.
  [[nodiscard]] bool read_optional(PyObject* object) { return object == Py_None || read(object); }

  explicit operator bool() const { return owner_ != nullptr; }
  [[nodiscard]] const TensorMemory& memory() const { return memory_; }
  [[nodiscard]] ScalarType type() const { return memory_.type; }
  [[nodiscard]] Shape sizes() const { return memory_.sizes; }
  [[nodiscard]] std::int64_t dims() const { return std::ssize(memory_.sizes); }
  [[nodiscard]] std::int64_t count() const { return count_; }

  // Of a matrix. It changes the order in which the views below list the elements.
  void transpose();
  // Drops the last dimension if its size is 1.
  void squeeze_last();
  void copy_to(void* target) const;

  // These copy a tensor whose strides have no view, and refuse one of another type.
  Indices indices();
  std::span<const std::int32_t> int32s();
  Vector vector();  // empty for an empty operand
  Matrix matrix();
  Table packed_table(Packing packing, std::int64_t width);
  // The memory of a view that was taken above. These refuse one that is a copy.
  void* writable(const std::string& name);
  MutableMatrix writable_matrix();

 private:
  [[nodiscard]] bool is_contiguous() const;
  const void* contiguous();
  Matrix rows(Format format);

  Object owner_;
  TensorMemory memory_;
  std::int64_t count_ = 0;
  bool transposed_ = false;
  OptionalTensor resolved_;  // its values, if its own memory does not hold them
  OptionalTensor copy_;
};

}  // namespace bagjit::python
