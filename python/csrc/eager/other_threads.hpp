// What Python's other threads are doing.
#pragma once

#include "attributes.hpp"

namespace bagjit::python {

// `frames` comes from `sys._current_frames`. `holds_for` gets a thread's innermost frame.
template <class Predicate>
bool all_other_threads(const Object& frames, Predicate holds_for) {
  PyObject* thread = nullptr;
  PyObject* top = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(frames.get(), &at, &thread, &top) != 0;) {
    const bool is_other = PyLong_AsUnsignedLong(thread) != PyThread_get_thread_ident();
    if (is_other && !holds_for(top)) return false;
  }
  return true;
}

}  // namespace bagjit::python
