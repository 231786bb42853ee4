// Composes a kernel from its loop over segments, a gather and a finish.
#pragma once

#include <vector>

#include "kernel/formula.hpp"
#include "x86/emit/emitter.hpp"

namespace bagjit::codegen {

// How a kernel spends its vector registers.
struct Plan {
  int tile_vectors;
  bool lags = false;   // the last pass runs one segment late
  bool twins = false;  // two segments are gathered at once
  std::vector<ConstantUse> pinned{};
};

void compose(Emitter& e, const KernelKey& key, const Formula& formula, const Plan& plan);

}  // namespace bagjit::codegen
