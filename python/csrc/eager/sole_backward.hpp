// When a backward function may assign `.grad`, which autograd writes without the interpreter's
// lock.
#pragma once

#include "attributes.hpp"
#include "other_threads.hpp"

namespace bagjit::python {

// A thread that is not in the engine now cannot get there until Python next runs. So the answer
// holds while this lives, if its owner calls no Python.
class SoleBackward {
 public:
  // `pytorch` is bagjit._pytorch._torch_private.
  explicit SoleBackward(PyObject* pytorch) : pytorch_(pytorch) {}
  SoleBackward(const SoleBackward&) = delete;
  SoleBackward& operator=(const SoleBackward&) = delete;
  ~SoleBackward() {
    if (collected_) PyGC_Enable();
  }

  [[nodiscard]] bool holds() const {
    const Object engine = attribute<"engine_code">(pytorch_);
    return all_other_threads(call_method<"current_frames">(pytorch_), [&](PyObject* top) {
      for (Object frame = shared(top); frame.get() != Py_None;
           frame = attribute<"f_back">(frame.get())) {
        if (attribute<"f_code">(frame.get()) == engine) return false;
      }
      return engine.get() != Py_None;
    });
  }

 private:
  PyObject* pytorch_;
  bool collected_ = PyGC_Disable() != 0;  // a collection may run Python
};

}  // namespace bagjit::python
