// The arguments of a direct call.
#pragma once

#include <string_view>
#include <vector>

#include "../reader.hpp"
#include "bridge.hpp"

namespace bagjit::python {

inline std::string_view text_in(PyObject* object) {
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw PythonError{};
  return {text, static_cast<std::size_t>(size)};
}

inline std::vector<bool> flags_in(PyObject* sequence) {
  const Object tuple = owned(PySequence_Tuple(sequence));
  std::vector<bool> flags(PyTuple_Size(tuple.get()));
  for (Py_ssize_t at = 0; at < std::ssize(flags); ++at)
    flags[at] = is_true(PyTuple_GetItem(tuple.get(), at));
  return flags;
}

// A sequence of tensors, where None stands for an absent one.
struct GivenTensors {
  // Unless it `takes_any` class of tensor, it stops at the first that is not plain.
  explicit GivenTensors(PyObject* sequence, bool takes_any = false)
      : tuple(owned(PySequence_Tuple(sequence))) {
    const Py_ssize_t count = PyTuple_Size(tuple.get());
    readers.reserve(count);
    for (Py_ssize_t at = 0; at < count && are_plain; ++at) {
      PyObject* const given = object(at);
      if (given == Py_None) {
        readers.emplace_back();
      } else if (std::optional<Values> values = values_of(given, "a tensor");
                 values && values->memory.type != ScalarType::Undefined) {
        readers.emplace_back(*std::move(values));
      } else if (takes_any) {
        readers.emplace_back(tensor_of(given), "a tensor");
      } else {
        are_plain = false;
      }
    }
  }

  [[nodiscard]] PyObject* object(Py_ssize_t at) const { return PyTuple_GetItem(tuple.get(), at); }

  [[nodiscard]] bool need_gradients() const {
    for (Py_ssize_t at = 0; at < std::ssize(readers); ++at) {
      if (float_format(readers[at].type()) && needs_gradient(object(at))) return true;
    }
    return false;
  }

  // Of a forward on these tensors. Any `attach` gives them their gradients.
  [[nodiscard]] Object results(PyObject* plan, std::span<const Tensor> found,
                               PyObject* attach) const {
    Object own = tuple_of(std::ssize(found), [&](Py_ssize_t at) { return to_python(found[at]); });
    if (attach == nullptr) return own;
    const std::array first{plan, own.get()};
    const Object all = tuple_of(2 + std::ssize(readers), [&](Py_ssize_t at) {
      return shared(at < 2 ? first[at] : object(at - 2));
    });
    return owned(PyObject_Call(attach, all.get(), nullptr));
  }

  Object tuple;
  std::vector<TensorReader> readers;
  bool are_plain = true;
};

}  // namespace bagjit::python
