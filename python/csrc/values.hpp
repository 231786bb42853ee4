// Where a tensor's values are. Its memory need not hold them: PyTorch negates lazily, gives a
// tensor of zeros no memory, and lets a storage shrink under its views. Every reader of tensors
// asks here.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>

namespace bagjit::python {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// The shapes point into the tensor, and hold until Python next runs.
struct TensorMemory {
  const void* data = nullptr;
  ScalarType type = ScalarType::Undefined;  // also for a type that the library does not take
  Shape sizes;
  Shape strides;
};

struct Values {
  TensorMemory memory;
  OptionalTensor copy =
      std::nullopt;  // what `memory` describes, if the tensor's own does not hold its values
};

// A tensor's values are nowhere. PyTorch's own operators may crash on it.
struct LostValues : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Empty unless it is a strided tensor on the CPU. Throws LostValues.
std::optional<Values> values_of(AtenTensorHandle tensor, const char* name);

// For reading: replaces the tensor with a copy, if its memory does not hold its values.
void resolve(Tensor& tensor, const char* name);
// For writing: refuses such a tensor.
TensorMemory require_resolved(AtenTensorHandle tensor, const char* name);
// Of any tensor that has a shape.
Shape sizes_of(AtenTensorHandle tensor);

// Without them, the dispatcher and Python give the same answers more slowly.
void allow_private_symbols(bool allowed);
bool may_use_private_symbols();

}  // namespace bagjit::python
