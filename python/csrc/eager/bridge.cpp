#include "bridge.hpp"

#include <torch/csrc/stable/library.h>

#include <array>
#include <cstring>
#include <memory>
#include <utility>

// In the stable ABI from PyTorch 2.14, and null before.
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_tensor_from_pyobject(
    void* object, AtenTensorHandle* tensor);
extern "C" [[gnu::weak, gnu::visibility("default")]] AOTITorchError torch_tensor_to_pyobject(
    AtenTensorHandle tensor, void* type, void** object);

namespace bagjit::python {
namespace {

constexpr std::array float_types{ScalarType::Float, ScalarType::BFloat16, ScalarType::Half,
                                 ScalarType::Double};

struct Connection {
  PyObject* tensor_class;
  PyObject* parameter_class;
  std::array<PyObject*, float_types.size()> dtypes;
  PyObject* put;
  PyObject* take;
  bool is_direct;
  bool has_handles_within = false;  // once a tensor has shown it
  PyObject* is_nested = interned("is_nested");
  PyObject* dtype = interned("dtype");
  PyObject* requires_grad = interned("requires_grad");
};
std::optional<Connection> connection;

const Connection& pytorch() {
  if (!connection) refuse("bagjit._C is not connected");
  return *connection;
}

// An older PyTorch passes tensors through two operators and this slot.
thread_local OptionalTensor in_transit;

void put(const Tensor& tensor) { in_transit = tensor; }

Tensor take() {
  OptionalTensor tensor = std::exchange(in_transit, std::nullopt);
  if (!tensor) refuse("no tensor is in transit");
  return *std::move(tensor);
}

bool has_flag(PyObject* tensor, PyObject* name) {
  return owned(PyObject_GetAttr(tensor, name)).get() == Py_True;
}

// A handle points to a pointer to the tensor, and PyTorch keeps such a pointer right after the
// object's head. Asking for a handle of one's own allocates, and takes the interpreter's lock
// again.
AtenTensorHandle handle_within(PyObject* object) {
  return reinterpret_cast<AtenTensorHandle>(object + 1);
}

bool has_handle_within(PyObject* object) {
  return pytorch().has_handles_within &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(pytorch().tensor_class));
}

std::optional<Values> values_by_operator(PyObject* object, const char* name) {
  if (has_flag(object, pytorch().is_nested)) return std::nullopt;  // the stable ABI would log it
  call(pytorch().put, object);
  return values_of(take().get(), name);
}

}  // namespace

Object connect(Arguments arguments) {
  const auto [tensor, parameter, fp32, bf16, fp16, fp64, put, take, direct] = unpack<9>(arguments);
  for (PyObject* argument : arguments) Py_INCREF(argument);
  connection = Connection{.tensor_class = tensor,
                          .parameter_class = parameter,
                          .dtypes = {fp32, bf16, fp16, fp64},
                          .put = put,
                          .take = take,
                          .is_direct = is_true(direct) && torch_tensor_from_pyobject != nullptr &&
                                       torch_tensor_to_pyobject != nullptr};
  allow_private_symbols(is_true(direct));
  return shared(Py_None);
}

bool is_plain_tensor(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == pytorch().tensor_class || type == pytorch().parameter_class;
}

std::optional<Values> values_of(PyObject* object, const char* name) {
  if (!is_plain_tensor(object)) return std::nullopt;
  const Connection& known = pytorch();
  if (!known.is_direct) return values_by_operator(object, name);
  if (known.has_handles_within) return values_of(handle_within(object), name);
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_tensor_from_pyobject(object, &handle));
  connection->has_handles_within = std::memcmp(handle, handle_within(object), sizeof(void*)) == 0;
  // Not a Tensor, which would allocate once more.
  const std::unique_ptr<AtenTensorOpaque, decltype(&aoti_torch_delete_tensor_object)> tensor(
      handle, aoti_torch_delete_tensor_object);
  return values_of(tensor.get(), name);
}

Object require_values(Arguments arguments) {
  if (!pytorch().is_direct) return nullptr;  // a profiler would see each tensor cross
  for (PyObject* argument : arguments) {
    if (argument != Py_None) values_of(argument, "a tensor");
  }
  return nullptr;
}

Tensor tensor_of(PyObject* object) {
  if (!pytorch().is_direct) {
    call(pytorch().put, object);
    return take();
  }
  AtenTensorHandle handle = nullptr;
  if (has_handle_within(object)) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handle_within(object), &handle));
  } else {
    if (PyObject_IsInstance(object, pytorch().tensor_class) != 1) refuse("not a tensor");
    TORCH_ERROR_CODE_CHECK(torch_tensor_from_pyobject(object, &handle));
  }
  return Tensor(handle);
}

Object to_python(const Tensor& tensor) {
  if (!pytorch().is_direct) {
    put(tensor);
    return call(pytorch().take);
  }
  void* object = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_tensor_to_pyobject(tensor.get(), nullptr, &object));
  return owned(static_cast<PyObject*>(object));
}

Handle::Handle(PyObject* object) : object_(shared(object)) {
  if (!has_handle_within(object)) own_ = tensor_of(object);
}

AtenTensorHandle Handle::get() const { return own_ ? own_->get() : handle_within(object()); }

Object dtype_of(PyObject* tensor) {
  if (std::int32_t type = 0;
      has_handle_within(tensor) &&
      aoti_torch_get_dtype(handle_within(tensor), &type) == AOTI_TORCH_SUCCESS &&
      type == aoti_torch_dtype_float32())
    return shared(pytorch().dtypes[0]);
  return owned(PyObject_GetAttr(tensor, pytorch().dtype));
}

bool needs_gradient(PyObject* tensor) {
  return tensor != Py_None && aoti_torch_grad_mode_is_enabled() &&
         has_flag(tensor, pytorch().requires_grad);
}

std::optional<ScalarType> float_type_of(PyObject* dtype) {
  for (std::size_t i = 0; i < float_types.size(); ++i) {
    if (dtype == pytorch().dtypes[i]) return float_types[i];
  }
  return std::nullopt;
}

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("put(Tensor tensor) -> ()");
  library.def("take() -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeImplicitAutograd, library) {
  library.impl("put", TORCH_BOX(&put));
  library.impl("take", TORCH_BOX(&take));
}

}  // namespace bagjit::python
