// Keeps a slow schedule from rescaling FTRL's older form of state (see docs/training.md).
//
// That form resumes with its bits, but stands for its weights only under the settings that wrote
// it. A kernel cannot tell a slight change of them from rounding, and a state has no room to note
// them. So the process remembers each state's last step, and renews its elements at the first
// change.
#pragma once

#include <span>

#include "batch/row_sums.hpp"

namespace bagjit {

// Both take the tables of one FTRL step, and skip those whose weights are exact.

// Gives the newer form to the states whose settings have changed. If it throws, none has changed.
void follow_ftrl_settings(Call& call, std::span<const RowFinish> finishes,
                          std::span<const Rows> weights);

// After the step.
void note_ftrl_states(std::span<const RowFinish> finishes, std::span<const Rows> weights,
                      const Groups& groups);

}  // namespace bagjit
