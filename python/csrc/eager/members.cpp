// Reads a collection's modules on each call, so that Python can find the plan that it made for them
// with no loop of its own. Which attributes matter is up to bagjit/nn/_members.py.
#include <algorithm>
#include <vector>

#include "../owned/calls.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

struct Names {
  std::array<PyObject*, 4> hooks{interned("_forward_hooks"), interned("_forward_pre_hooks"),
                                 interned("_backward_hooks"), interned("_backward_pre_hooks")};
  PyObject* forward = interned("forward");
  PyObject* weight = interned("weight");
  PyObject* id_map = interned("id_map");
};

// Borrowed. NotImplemented stands for a missing item.
PyObject* item(PyObject* dictionary, PyObject* name) {
  PyObject* found = PyDict_GetItemWithError(dictionary, name);
  return found != nullptr ? found : Py_NotImplemented;
}

bool is_empty(PyObject* dictionary) {
  return PyDict_Check(dictionary) && PyDict_Size(dictionary) == 0;
}

// Whether it cannot change, and keeps nothing else alive.
bool is_constant(PyObject* value) {
  return value == Py_None || value == Py_NotImplemented || PyBool_Check(value) ||
         PyUnicode_CheckExact(value) || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
         float_type_of(value);
}

PyObject* class_of(PyObject* object) { return reinterpret_cast<PyObject*>(Py_TYPE(object)); }

class Members {
 public:
  explicit Members(Py_ssize_t count) {
    key_.reserve(count + 16);
    tables_.reserve(count);
  }

  // For the modules that follow, which are of this class.
  void take_reading(PyObject* reading) {
    holder_ = PyTuple_GetItem(reading, 0);
    companion_names_ = items_of(PyTuple_GetItem(reading, 1));
    setting_names_ = items_of(PyTuple_GetItem(reading, 2));
  }

  // False if the module has more to run than its sums, or a setting that no key can hold.
  bool add(PyObject* module) {
    static const Names names;
    const Object attributes = owned(PyObject_GenericGetDict(module, nullptr));
    PyObject* const own = attributes.get();
    PyObject* const held = item(own, holder_);
    const auto has_none = [&](PyObject* hooks) { return is_empty(item(own, hooks)); };
    if (item(own, names.forward) != Py_NotImplemented ||
        item(own, names.weight) != Py_NotImplemented || !PyDict_Check(held) ||
        !std::ranges::all_of(names.hooks, has_none)) {
      return false;
    }
    PyObject* const weight = item(held, names.weight);
    if (!is_plain_tensor(weight)) return false;
    tables_.push_back(shared(weight));
    const Object dtype = dtype_of(weight);
    settings_ = {class_of(module), class_of(item(own, names.id_map)), dtype.get()};
    for (PyObject* name : companion_names_) {
      PyObject* const tensor = item(held, name);
      settings_.push_back(class_of(tensor));
      if (tensor != Py_None) companions_.push_back(shared(tensor));
    }
    for (PyObject* name : setting_names_) settings_.push_back(item(own, name));

    // Neighbours are mostly alike, and a short key is quick to find.
    if (settings_ != earlier_) {
      if (!std::ranges::all_of(std::span(settings_).last(setting_names_.size()), is_constant))
        return false;
      for (PyObject* setting : settings_) key_.push_back(shared(setting));
      settings_.swap(earlier_);
    }
    key_.push_back(shared(Py_Ellipsis));
    return true;
  }

  Object result() {
    for (Object& companion : companions_) tables_.push_back(std::move(companion));
    const auto as_tuple = [](std::vector<Object>& objects) {
      return tuple_of(std::ssize(objects), [&](Py_ssize_t at) { return std::move(objects[at]); });
    };
    return owned(PyTuple_Pack(2, as_tuple(key_).get(), as_tuple(tables_).get()));
  }

 private:
  PyObject* holder_ = nullptr;
  std::vector<PyObject*> companion_names_, setting_names_;
  std::vector<Object> key_, tables_, companions_;
  std::vector<PyObject*> settings_, earlier_;  // of this module, and the last in the key
};

}  // namespace

Object read_tables(Arguments arguments) {
  const auto [given_modules, reading_of] = unpack<2>(arguments);
  const Object modules = owned(PySequence_Tuple(given_modules));
  const Py_ssize_t count = PyTuple_Size(modules.get());
  Members members(count);
  PyObject* last_class = nullptr;
  Object reading;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* const module = PyTuple_GetItem(modules.get(), i);
    if (class_of(module) != last_class) {
      last_class = class_of(module);
      reading = call(reading_of, last_class);
      if (reading.get() == Py_None) return nullptr;
      members.take_reading(reading.get());
    }
    if (!members.add(module)) return nullptr;
  }
  return members.result();
}

}  // namespace bagjit::python
