// `pool_many` as an operator.
#include "../runtime.hpp"
#include "pool_many.hpp"

namespace bagjit::python {
namespace {

class OperatorTensors final : public TensorList {
 public:
  explicit OperatorTensors(std::vector<Tensor> given) : given_(std::move(given)) {
    for (Tensor& tensor : given_) resolve(tensor, "a tensor");
    viewed_ = given_;
  }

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
  Table packed_table(std::int64_t at, Packing packing, std::int64_t width) override {
    return packed_table_of(viewed_.at(at), packing, width);
  }

 private:
  std::vector<Tensor> given_;
  std::vector<Tensor> viewed_;
};

std::vector<Tensor> pool_many_operator(const std::vector<Tensor>& given, const std::string& plan) {
  OperatorTensors tensors(given);
  return pool_many(tensors, plan);
}

}  // namespace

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
