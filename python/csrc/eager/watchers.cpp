#include "watchers.hpp"

#include <dlfcn.h>

#include <memory>
#include <vector>

#include "attributes.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

struct Watchers {
  template <class Result>
  Result (*find(const char* symbol))() {
    void* const found = dlsym(RTLD_DEFAULT, symbol);
    are_known &= found != nullptr;
    return reinterpret_cast<Result (*)()>(found);
  }

  bool are_known = true;
  std::int64_t (*dispatch_modes)() =
      find<std::int64_t>("_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv");
  bool (*has_function_mode)() = find<bool>("_ZN2at4impl27torch_function_mode_enabledEv");
  bool (*is_profiling)() = find<bool>("_ZN5torch8profiler4impl15profilerEnabledEv");
  // Of these, only whether they are empty is read. Asking for the transforms would make
  // `functorch`.
  const std::shared_ptr<void>& (*tracer)() =
      find<const std::shared_ptr<void>&>("_ZN5torch3jit6tracer15getTracingStateEv");
  const std::unique_ptr<std::byte>& (*functorch)() =
      find<const std::unique_ptr<std::byte>&>("_ZN2at9functorch20functorchTLSAccessorEv");
  const std::vector<std::byte>& (*transforms)() =
      find<const std::vector<std::byte>&>("_ZN2at9functorch20getDynamicLayerStackEv");
};

}  // namespace

bool has_watcher(PyObject* python) {
  static const Watchers pytorch;
  PyObject* const level = value_at(PyTuple_GetItem(python, 0), key<"_current_level">());
  if (!pytorch.are_known || !may_use_private_symbols() || level == nullptr)
    return is_true(call(PyTuple_GetItem(python, 1)).get());
  return integer_of(level) != -1 || pytorch.dispatch_modes() != 0 || pytorch.has_function_mode() ||
         pytorch.is_profiling() || pytorch.tracer() != nullptr ||
         (pytorch.functorch() != nullptr && !pytorch.transforms().empty());
}

Object is_watched(Arguments arguments) {
  return shared(has_watcher(unpack<1>(arguments)[0]) ? Py_True : Py_False);
}

}  // namespace bagjit::python
