// bagjit._C as a Python module.
#include "calls.hpp"

namespace bagjit::python {
namespace {

template <Object (*function)(Arguments)>
PyObject* entry(PyObject* /*module*/, PyObject* const* arguments, Py_ssize_t count) {
  try {
    if (Object result = function({arguments, static_cast<std::size_t>(count)})) {
      return result.release();
    }
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): see calls.hpp
  }
  return Py_NewRef(Py_None);
}

template <Object (*function)(Arguments)>
PyMethodDef method(const char* name) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&entry<function>)),
          METH_FASTCALL, nullptr};
}

}  // namespace
}  // namespace bagjit::python

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
PyMODINIT_FUNC PyInit__C() {
  using namespace bagjit::python;
  static std::array methods{method<connect>("connect"),
                            method<lookup>("lookup"),
                            method<lookup_packed>("lookup_packed"),
                            method<pool_collection>("pool_collection"),
                            method<pool_many_directly>("pool_many"),
                            method<table_gradient>("table_gradient"),
                            method<copy>("copy"),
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
  return PyModule_Create(&definition);
}
