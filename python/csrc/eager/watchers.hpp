// Asks PyTorch's C++ whether something watches this thread's operators. The stable ABI cannot, and
// asking through Python takes a tenth of a small lookup.
#pragma once

#include "objects.hpp"

namespace bagjit::python {

// `python` is bagjit._extension._native.WATCHERS.
bool has_watcher(PyObject* python);

}  // namespace bagjit::python
