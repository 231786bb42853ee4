// Takes tensors from Python and gives them back, without the dispatcher.
#pragma once

#include "../tensors.hpp"
#include "objects.hpp"

namespace bagjit::python {

// Keeps what bagjit._extension._native.connect passes.
Object connect(Arguments arguments);

// Whether its class is Tensor or Parameter.
bool is_plain_tensor(PyObject* object);
// Empty unless it is a strided Tensor or Parameter on the CPU.
std::optional<Values> values_of(PyObject* object, const char* name);
// Throws LostValues for any of its arguments, before Python gives them to PyTorch's operators.
Object require_values(Arguments arguments);
// Takes any tensor.
Tensor tensor_of(PyObject* object);
Object to_python(const Tensor& tensor);

// Borrows any tensor, which mostly costs nothing, and keeps it alive.
class Handle {
 public:
  explicit Handle(PyObject* object);
  [[nodiscard]] AtenTensorHandle get() const;
  [[nodiscard]] PyObject* object() const { return object_.get(); }

 private:
  Object object_;
  OptionalTensor own_;
};

// A tensor's `dtype`.
Object dtype_of(PyObject* tensor);
// Whether autograd would record an operation on this tensor. None is allowed.
bool needs_gradient(PyObject* tensor);
// Empty unless it is one of PyTorch's four float types.
std::optional<ScalarType> float_type_of(PyObject* dtype);

}  // namespace bagjit::python
