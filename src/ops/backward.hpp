// Dense backward as a part of another call.
#pragma once

#include "bagjit/backward.hpp"
#include "plan/call.hpp"

namespace bagjit {

Report dense_backward(Call& call, std::span<const MutableMatrix> grad_tables,
                      std::span<const Batch> batches, const BackwardOptions& options);

}  // namespace bagjit
