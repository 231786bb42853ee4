// Python's attributes and keys by name, each interned once.
#pragma once

#include "objects.hpp"

namespace bagjit::python {

template <std::size_t size>
struct Literal {
  std::array<char, size> text{};
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  constexpr Literal(const char (&given)[size]) { std::copy_n(given, size, text.data()); }
};

template <Literal name>
PyObject* key() {
  static PyObject* const text = interned(name.text.data());
  return text;
}

template <Literal name>
Object attribute(PyObject* object) {
  return owned(PyObject_GetAttr(object, key<name>()));
}

template <Literal name>
bool flag(PyObject* object) {
  return is_true(attribute<name>(object).get());
}

template <Literal name>
void assign(PyObject* object, PyObject* value) {
  if (PyObject_SetAttr(object, key<name>(), value) != 0) throw PythonError{};
}

template <Literal name, class... Objects>
Object call_method(PyObject* object, Objects... arguments) {
  return owned(PyObject_CallMethodObjArgs(object, key<name>(), arguments..., nullptr));
}

// Borrowed from the dictionary. Null if it is absent or None.
inline PyObject* value_at(PyObject* dictionary, PyObject* key) {
  PyObject* const value = PyDict_GetItemWithError(dictionary, key);
  return value == Py_None ? nullptr : value;
}

inline Object id_of(PyObject* object) { return owned(PyLong_FromVoidPtr(object)); }

inline bool has_type(PyObject* object, PyObject* type) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == type;
}

inline double real_of(PyObject* object) {
  const double value = PyFloat_AsDouble(object);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value;
}

}  // namespace bagjit::python
