// Runs a graph's independent lookups, whichever way their tensors arrive.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "../tensors.hpp"
#include "bagjit/prepared.hpp"
#include "lookup_plan.hpp"

namespace bagjit::python {

// A call's tensors, by position. A view of one whose strides have none is of a copy that it keeps.
class TensorList {
 public:
  virtual ~TensorList() = default;
  virtual TensorMemory memory(std::int64_t at) = 0;
  virtual Indices indices(std::int64_t at) = 0;
  virtual std::span<const std::int32_t> row_map(std::int64_t at) = 0;
  virtual Vector sample_weights(std::int64_t at) = 0;
  virtual Matrix table(std::int64_t at) = 0;
  virtual Table packed_table(std::int64_t at, Packing packing, std::int64_t width) = 0;

  // Called once every view has been taken.
  virtual void run(const std::function<void()>& body) { body(); }
};

// Each block's output, and after it any winners.
std::vector<Tensor> pool_many(TensorList& tensors, std::string_view plan);

}  // namespace bagjit::python
