// The functions of bagjit._C on objects that Python owns, as capsules: id maps and model files.
// bagjit/_C.pyi lists their arguments. Unlike the eager calls, these raise their errors.
#pragma once

#include <string>

#include "../eager/operand.hpp"
#include "bagjit/error.hpp"
#include "bagjit/ids.hpp"
#include "bagjit/model.hpp"

namespace bagjit::python {

Object new_id_state(Arguments arguments);
Object attach_id_map(Arguments arguments);
Object save_id_map(Arguments arguments);
Object id_map_ids(Arguments arguments);
Object id_map_counts(Arguments arguments);
Object end_step(Arguments arguments);
Object translate(Arguments arguments);
Object convert_id_state(Arguments arguments);
Object assign_ids(Arguments arguments);
Object remove_ids(Arguments arguments);
Object expire_ids(Arguments arguments);
Object renumber_rows(Arguments arguments);

Object new_exporter(Arguments arguments);
Object save_model_file(Arguments arguments);
Object open_model_file(Arguments arguments);
// Raises AlreadyApplied or TooEarly, if that is its cause.
void raise_if_misplaced(const Error& error);
// Copies their bytes.
Object dictionary_of(const Attachments& attachments);

Object open_limited_model(Arguments arguments);
Object run_limited_model(Arguments arguments);
Object score_limited_model(Arguments arguments);
Object update_limited_model(Arguments arguments);
Object limited_model_state(Arguments arguments);
Object limited_attachments(Arguments arguments);

inline constexpr const char* id_map_kind = "bagjit.IdMap";
Tensor state_of(const IdMap& map);

template <class T>
T& inside(PyObject* capsule, const char* kind) {
  void* const held = PyCapsule_GetPointer(capsule, kind);
  if (held == nullptr) throw PythonError{};
  return *static_cast<T*>(held);
}

template <class T>
Object capsule_of(T value, const char* kind) {
  auto held = std::make_unique<T>(std::move(value));
  Object capsule = owned(PyCapsule_New(held.get(), kind, [](PyObject* dying) {
    delete static_cast<T*>(PyCapsule_GetPointer(dying, PyCapsule_GetName(dying)));
  }));
  static_cast<void>(held.release());
  return capsule;
}

inline std::string_view view_of(PyObject* object) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(object, &data, &size) != 0) throw PythonError{};
  return {data, static_cast<std::size_t>(size)};
}

inline std::string bytes_in(PyObject* bytes) { return std::string(view_of(bytes)); }

inline std::int64_t required_integer(PyObject* object) {
  const std::int64_t value = PyLong_AsLongLong(object);
  if (PyErr_Occurred() != nullptr) throw PythonError{};
  return value;
}

inline std::optional<std::int64_t> optional_integer(PyObject* object) {
  return object == Py_None ? std::nullopt : std::optional(required_integer(object));
}

inline Operand& read_required(Operand& operand, PyObject* tensor, const std::string& name) {
  if (!operand.read(tensor, name.c_str())) refuse(name + ": must be a plain tensor on the CPU");
  return operand;
}

// Borrowed from the tuple.
inline std::vector<PyObject*> items_of(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) refuse("not a tuple");
  std::vector<PyObject*> items(PyTuple_Size(tuple));
  for (Py_ssize_t i = 0; PyObject * &item : items) item = PyTuple_GetItem(tuple, i++);
  return items;
}

inline void append(const Object& list, const Object& item) {
  if (PyList_Append(list.get(), item.get()) != 0) throw PythonError{};
}

}  // namespace bagjit::python
