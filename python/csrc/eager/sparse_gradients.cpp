// Brings sparse gradients to `.grad`. `python` is a SparseDeposits of bagjit/_gradients/_sparse.py.
#include <utility>
#include <vector>

#include "attributes.hpp"
#include "calls.hpp"
#include "sole_backward.hpp"

namespace bagjit::python {
namespace {

bool is_sparse(PyObject* gradient) {
  std::int32_t layout = 0;
  return is_plain_tensor(gradient) &&
         aoti_torch_get_layout(Handle(gradient).get(), &layout) == AOTI_TORCH_SUCCESS &&
         layout != aoti_torch_layout_strided();
}

bool awaits_gradient(PyObject* table) {
  return flag<"is_leaf">(table) && flag<"requires_grad">(table) &&
         attribute<"grad">(table).get() == Py_None;
}

}  // namespace

// Returns the gradients that are left for autograd.
Object deposit_sparse(Arguments arguments) {
  const auto [python, tables, given] = unpack<3>(arguments);
  Object gradients = owned(PySequence_List(given));
  Object examined;
  std::vector<std::pair<Py_ssize_t, Object>> chosen;
  for (Py_ssize_t at = 0; at < PyList_Size(gradients.get()); ++at) {
    PyObject* const gradient = PyList_GetItem(gradients.get(), at);
    if (!is_sparse(gradient)) continue;
    if (!examined && !is_true(call_method<"may_deposit">(python).get())) break;
    if (!examined) examined = attribute<"is_unseen">(python);
    Object table = owned(PySequence_GetItem(tables, at));
    // Its id would stay through `swap_tensors`, which may bring hooks.
    const Object address = attribute<"_cdata">(table.get());
    PyObject* const is_unseen = value_at(examined.get(), address.get());
    if (is_unseen == Py_True && !flag<"_backward_hooks">(table.get())) {
      chosen.emplace_back(at, std::move(table));
    } else if (is_unseen == nullptr && awaits_gradient(table.get())) {
      call_method<"examine">(python, table.get(), address.get(), gradient);
    }
  }
  if (chosen.empty()) return gradients;
  const Object pytorch = attribute<"private">(python);
  const SoleBackward sole(pytorch.get());
  if (!sole.holds()) return gradients;
  for (const auto& [at, table] : chosen) {
    if (!awaits_gradient(table.get())) continue;
    if (PyObject_SetAttr(table.get(), key<"grad">(), PyList_GetItem(gradients.get(), at)) == 0) {
      PyList_SetItem(gradients.get(), at, Py_NewRef(Py_None));
    } else {
      PyErr_Clear();  // autograd converts it to the table's `grad_dtype`, or says what is wrong
    }
  }
  return gradients;
}

}  // namespace bagjit::python
