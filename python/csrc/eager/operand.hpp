// A reader that keeps its tensor's Python object alive, and can write to it.
#pragma once

#include <string>

#include "../reader.hpp"
#include "bridge.hpp"

namespace bagjit::python {

class Operand : public TensorReader {
 public:
  // False unless it is a tensor that `values_of` takes, of a type that the library takes.
  [[nodiscard]] bool read(PyObject* object, const char* name = "a tensor") {
    std::optional<Values> values = values_of(object, name);
    if (!values || values->memory.type == ScalarType::Undefined) return false;
    TensorReader::operator=(TensorReader(*std::move(values)));
    owner_ = shared(object);
    return true;
  }

  // The memory of a view that has been taken. These refuse one that is a copy.
  void* writable(const std::string& name) {
    if (held())
      refuse(name + ": must have contiguous rows, and be no lazily negated or zero tensor");
    void* const data = writable_data(Handle(owner_.get()).get());
    memory_.data = data;
    return data;
  }
  MutableMatrix writable_matrix() {
    const Matrix view = matrix();
    return {writable("weight"), view.format, view.rows, view.width, view.stride_bytes};
  }

 private:
  Object owner_;
};

}  // namespace bagjit::python
