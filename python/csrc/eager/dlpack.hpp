// Reads a tensor through DLPack's C exchange interface, which makes no handle and allocates
// nothing.
#pragma once

#include "bridge.hpp"

namespace bagjit::python {

class DlpackReader {
 public:
  // Empty if this PyTorch does not offer version 1.
  static std::optional<DlpackReader> of(PyObject* tensor_class);

  std::optional<TensorMemory> operator()(PyObject* tensor) const;

 private:
  struct Description;
  struct Exchange;
  using Describe = int (*)(void* object, Description* description);

  explicit DlpackReader(Describe describe) : describe_(describe) {}

  Describe describe_;
};

}  // namespace bagjit::python
