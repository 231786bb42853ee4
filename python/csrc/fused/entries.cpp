// The two ways to `pool_many`: as an operator, and straight from Python.
#include "../eager/calls.hpp"
#include "../eager/operand.hpp"
#include "../runtime.hpp"
#include "pool_many.hpp"

namespace bagjit::python {
namespace {

class OperatorTensors final : public TensorList {
 public:
  explicit OperatorTensors(const std::vector<Tensor>& given) : given_(given), viewed_(given) {}

  TensorMemory memory(std::int64_t at) override {
    const Tensor& tensor = given_.at(at);
    return {tensor.const_data_ptr(), tensor.scalar_type(), tensor.sizes(), tensor.strides()};
  }
  Indices indices(std::int64_t at) override { return indices_of(viewed_.at(at), "indices"); }
  std::span<const std::int32_t> row_map(std::int64_t at) override {
    return int32s_of(viewed_.at(at), "row_map");
  }
  Vector sample_weights(std::int64_t at) override {
    OptionalTensor weights = viewed_.at(at);
    const Vector view = vector_of(weights, "per_sample_weights");
    viewed_[at] = weights.value_or(viewed_[at]);
    return view;
  }
  Matrix table(std::int64_t at) override { return matrix_of(viewed_.at(at), "weight"); }
  Matrix packed_table(std::int64_t at, std::int64_t format, std::int64_t width) override {
    return packed_matrix_of(viewed_.at(at), format, width);
  }

 private:
  const std::vector<Tensor>& given_;
  std::vector<Tensor> viewed_;
};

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
  Matrix packed_table(std::int64_t at, std::int64_t format, std::int64_t width) override {
    return operands_.at(at).packed_matrix(static_cast<Format>(format), width);
  }
  void run(const std::function<void()>& body) override { without_gil(body); }

 private:
  std::vector<Operand> operands_;
};

std::vector<Tensor> pool_many_operator(const std::vector<Tensor>& given, const std::string& plan) {
  OperatorTensors tensors(given);
  return pool_many(tensors, plan);
}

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

// A formula for backward costs each call some Python, and a compiled graph has no use for one.
STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("pool_many(Tensor[] tensors, str plan) -> Tensor[]");
  library.def("pool_many_with_gradients(Tensor[] tensors, str plan) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("pool_many", BAGJIT_BOX(&pool_many_operator));
  library.impl("pool_many_with_gradients", BAGJIT_BOX(&pool_many_operator));
}

}  // namespace bagjit::python
