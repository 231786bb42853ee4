// bagjit._C as a Python module.
#include "../owned/calls.hpp"
#include "../record/calls.hpp"
#include "bagjit/error.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

PyObject* too_large_class = nullptr;  // _C.TooLarge

PyObject* exception_for(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return PyExc_MemoryError;
  const auto* const ours = dynamic_cast<const Error*>(&error);
  switch (ours != nullptr ? ours->code() : ErrorCode::internal) {
    case ErrorCode::invalid_argument:
    case ErrorCode::unrepresentable:
    case ErrorCode::bad_file:
    case ErrorCode::wrong_base:
      return PyExc_ValueError;
    case ErrorCode::bad_index:
      return PyExc_IndexError;
    case ErrorCode::too_large:
      return too_large_class;
    case ErrorCode::out_of_memory:
      return PyExc_MemoryError;
    case ErrorCode::file_system:
      return PyExc_OSError;
    default:
      return PyExc_RuntimeError;
  }
}

bool is_bad_input(const std::exception& error) {
  const auto* const ours = dynamic_cast<const Error*>(&error);
  if (ours == nullptr) return dynamic_cast<const Refusal*>(&error) != nullptr;
  using enum ErrorCode;
  return ours->code() == invalid_argument || ours->code() == bad_index || ours->code() == too_large;
}

// A direct call gives up on bad input, which Python then names. Any other fault is raised.
enum class OnError : std::uint8_t { gives_up, raises };

template <Object (*function)(Arguments), OnError on_error>
PyObject* entry(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (Object result = function({arguments, static_cast<std::size_t>(count)})) {
      return result.release();
    }
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    if (on_error == OnError::raises || !is_bad_input(error)) {
      // It may hold a path, which need not be UTF-8.
      if (const Object message{PyUnicode_DecodeFSDefault(error.what())})
        PyErr_SetObject(exception_for(error), message.get());
      return nullptr;
    }
  }
  return Py_NewRef(Py_None);
}

template <Object (*function)(Arguments), OnError on_error = OnError::gives_up>
PyMethodDef method(const char* name) noexcept {
  auto* const erased = reinterpret_cast<void (*)()>(&entry<function, on_error>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

}  // namespace
}  // namespace bagjit::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
PyMODINIT_FUNC PyInit__C() {
  using namespace bagjit::python;
  static std::array methods{method<connect>("connect"),
                            method<is_watched>("is_watched"),
                            method<pool_directly>("pool"),
                            method<pool_backward_directly>("pool_backward"),
                            method<call_by_threads, OnError::raises>("call_by_threads"),
                            method<look_up>("look_up"),
                            method<new_round, OnError::raises>("new_round"),
                            method<close_round, OnError::raises>("close_round"),
                            method<reached_calls, OnError::raises>("reached_calls"),
                            method<deposit_sparse, OnError::raises>("deposit_sparse"),
                            method<total>("total"),
                            method<read_tables>("read_tables"),
                            method<require_values>("require_values"),
                            method<new_id_state, OnError::raises>("new_id_state"),
                            method<attach_id_map, OnError::raises>("attach_id_map"),
                            method<save_id_map, OnError::raises>("save_id_map"),
                            method<id_map_ids, OnError::raises>("id_map_ids"),
                            method<id_map_counts, OnError::raises>("id_map_counts"),
                            method<end_step, OnError::raises>("end_step"),
                            method<translate, OnError::raises>("translate"),
                            method<convert_id_state, OnError::raises>("convert_id_state"),
                            method<assign_ids, OnError::raises>("assign_ids"),
                            method<remove_ids, OnError::raises>("remove_ids"),
                            method<expire_ids, OnError::raises>("expire_ids"),
                            method<renumber_rows, OnError::raises>("renumber_rows"),
                            method<new_exporter, OnError::raises>("new_exporter"),
                            method<save_model_file, OnError::raises>("save_model_file"),
                            method<open_model_file, OnError::raises>("open_model_file"),
                            method<open_limited_model, OnError::raises>("open_limited_model"),
                            method<run_limited_model, OnError::raises>("run_limited_model"),
                            method<score_limited_model, OnError::raises>("score_limited_model"),
                            method<update_limited_model, OnError::raises>("update_limited_model"),
                            method<limited_model_state, OnError::raises>("limited_model_state"),
                            method<limited_attachments, OnError::raises>("limited_attachments"),
                            method<part_of_rows, OnError::raises>("part_of_rows"),
                            method<rows_of_part, OnError::raises>("rows_of_part"),
                            method<sum_parts, OnError::raises>("sum_parts"),
                            method<add_parts, OnError::raises>("add_parts"),
                            method<record, OnError::raises>("record"),
                            method<deposit, OnError::raises>("deposit"),
                            method<clear_gradients, OnError::raises>("clear_gradients"),
                            method<is_due_to_fold, OnError::raises>("is_due_to_fold"),
                            method<moments_of, OnError::raises>("moments_of"),
                            method<step, OnError::raises>("step"),
                            PyMethodDef{}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "bagjit._C",
                                nullptr,
                                -1,
                                methods.data(),
                                nullptr,
                                nullptr,
                                nullptr,
                                nullptr};
  too_large_class = PyErr_NewException("bagjit._C.TooLarge", PyExc_RuntimeError, nullptr);
  Object module{too_large_class != nullptr ? PyModule_Create(&definition) : nullptr};
  if (!module || PyModule_AddObjectRef(module.get(), "TooLarge", too_large_class) != 0)
    return nullptr;
  return module.release();
}
