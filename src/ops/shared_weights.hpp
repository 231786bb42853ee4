// The gradient of the sample weights for a batch by feature, or with shared bags.
#pragma once

#include <span>

#include "bagjit/backward.hpp"

namespace bagjit {

// It hands each set of arrays to `sample_weights_backward`, flat and with its bags repeated.
Report sample_weights_by_parts(std::span<const Matrix> tables, const Batch& batch,
                               const MutableVector& result, const Execution& execution);

}  // namespace bagjit
