// `pool_many`, straight from Python.
#include "../fused/pool_many.hpp"
#include "calls.hpp"
#include "operand.hpp"

namespace bagjit::python {
namespace {

class PythonTensors final : public TensorList {
 public:
  [[nodiscard]] bool read(PyObject* list) {
    if (!PyList_CheckExact(list)) return false;
    operands_.resize(PyList_Size(list));
    for (Py_ssize_t at = 0; Operand & operand : operands_) {
      PyObject* const item = PyList_GetItem(list, at++);
      if (item == nullptr) throw PythonError{};
      if (!operand.read(item)) return false;
    }
    return true;
  }

  TensorMemory memory(std::int64_t at) override { return operands_.at(at).memory(); }
  Indices indices(std::int64_t at) override { return operands_.at(at).indices(); }
  std::span<const std::int32_t> row_map(std::int64_t at) override {
    return operands_.at(at).int32s();
  }
  Vector sample_weights(std::int64_t at) override { return operands_.at(at).vector(); }
  Matrix table(std::int64_t at) override { return operands_.at(at).matrix(); }
  Table packed_table(std::int64_t at, Packing packing, std::int64_t width) override {
    return operands_.at(at).packed_table(packing, width);
  }
  void run(const std::function<void()>& body) override { without_gil(body); }

 private:
  std::vector<Operand> operands_;
};

}  // namespace

Object pool_many_directly(Arguments arguments) {
  const auto [list, plan] = unpack<2>(arguments);
  PythonTensors tensors;
  if (!PyUnicode_CheckExact(plan) || !tensors.read(list)) return nullptr;
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(plan, &size);
  if (text == nullptr) throw PythonError{};
  Object results = owned(PyList_New(0));
  for (const Tensor& result : pool_many(tensors, {text, static_cast<std::size_t>(size)})) {
    if (PyList_Append(results.get(), to_python(result).get()) != 0) throw PythonError{};
  }
  return results;
}

}  // namespace bagjit::python
