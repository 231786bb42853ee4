// LayerNorm and RMSNorm in fp64.
#pragma once

#include "bagjit/norm.hpp"
#include "model/bounded.hpp"

namespace bagjit::model {

struct Norm {
  NormKind kind = NormKind::layer;
  Row weight{};  // ones where the call has none
  Row bias{};    // zeros where the call has none
  double eps = 0;
};

struct NormGradients {
  Grid input{};
  Row weight{};
  Row bias{};
};

Grid norm_forward(const Grid& input, const Norm& norm);
NormGradients norm_backward(const Grid& input, const Norm& norm, const Grid& grad_output);

}  // namespace bagjit::model
