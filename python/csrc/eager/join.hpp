// Copies a request into the flat layout, which backward takes.
#pragma once

#include "../tensors.hpp"
#include "bagjit/prepared.hpp"

namespace bagjit::python {

struct Joined {
  Tensor indices;
  Tensor offsets;
};

// The request has been run, so its features agree in their number of bags and their types.
Joined join(const Request& request);

}  // namespace bagjit::python
