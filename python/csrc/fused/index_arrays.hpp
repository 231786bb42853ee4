// The indices and offsets that a plan names: whole tensors, or rows and columns of one.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "pool_many.hpp"

namespace bagjit::python {

struct IndexArray {
  Indices values;  // contiguous
  std::int64_t dims;
  std::int64_t rows;  // these two hold up to two dimensions
  std::int64_t columns;
};

class IndexArrays {
 public:
  IndexArrays(std::span<const LookupPlan::Array> arrays, TensorList& tensors);
  [[nodiscard]] const IndexArray& at(std::int64_t number) const { return arrays_.at(number); }

 private:
  std::vector<IndexArray> arrays_;
  std::unique_ptr<std::byte[]> copies_;  // NOLINT(*-avoid-c-arrays): of those with gaps
};

}  // namespace bagjit::python
