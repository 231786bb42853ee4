// Python's objects, through the limited API: one build serves every CPython.
#pragma once

#include <pyconfig.h>
#ifndef Py_GIL_DISABLED  // which has no limited API
#define Py_LIMITED_API 0x030a0000
#endif
#include <Python.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>

namespace bagjit::python {

// Python's error indicator is set.
struct PythonError {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

// Takes the result of a function that returns a new reference.
inline Object owned(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Object(object);
}

inline Object shared(PyObject* object) { return Object(Py_NewRef(object)); }

using Arguments = std::span<PyObject* const>;

template <std::size_t count>
std::array<PyObject*, count> unpack(Arguments arguments) {
  if (arguments.size() != count) {
    PyErr_Format(PyExc_TypeError, "takes %zu arguments", count);
    throw PythonError{};
  }
  std::array<PyObject*, count> each{};
  std::ranges::copy(arguments, each.begin());
  return each;
}

template <class... Objects>
Object call(PyObject* function, Objects... arguments) {
  if constexpr (sizeof...(arguments) == 0) return owned(PyObject_CallNoArgs(function));
  return owned(PyObject_CallFunctionObjArgs(function, arguments..., nullptr));
}

template <class Item>
Object tuple_of(Py_ssize_t count, Item item) {
  Object tuple = owned(PyTuple_New(count));
  for (Py_ssize_t at = 0; at < count; ++at) PyTuple_SetItem(tuple.get(), at, item(at).release());
  return tuple;
}

inline bool is_true(PyObject* object) {
  if (object == Py_False || object == Py_True) return object == Py_True;
  const int truth = PyObject_IsTrue(object);
  if (truth < 0) throw PythonError{};
  return truth != 0;
}

inline bool is_text(PyObject* object, const char* text) {
  return PyUnicode_CheckExact(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

inline std::optional<std::int64_t> integer_of(PyObject* object) {
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

// A string that lives as long as the process.
inline PyObject* interned(const char* text) {
  return owned(PyUnicode_InternFromString(text)).release();
}

// Lets other Python threads run meanwhile. No destructor takes the lock back, since that is where
// Python unwinds a daemon thread at exit.
template <class Body>
void without_gil(Body body) {
  PyThreadState* state = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace bagjit::python
