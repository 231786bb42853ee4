// Scores, whose plan bagjit/_operations/_dot.py describes.
#pragma once

#include "call.hpp"

namespace bagjit::python {

// Building it reads the tensors and allocates the result, so that `run` needs no lock of Python's.
class Dot {
 public:
  Dot(const Plan& plan, TensorReaders tensors);
  Tensor run();

 private:
  PlanCall call_;
  Table table_;
  Matrix queries_;
  std::optional<Lookups> lookups_;  // absent for every row
  OptionalTensor scores_;
};

}  // namespace bagjit::python
