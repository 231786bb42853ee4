// Saving, beyond what bagjit/model.hpp offers.
#pragma once

#include "bagjit/model.hpp"

namespace bagjit {

// As save_model. With `unused_rows`, a table with ids is saved whole as 0.2.0 did, so that the
// model has the version which that trainer's later deltas start from.
std::uint64_t save_rows(const std::string& path, const Model& model, bool unused_rows,
                        const Execution& execution = {});

}  // namespace bagjit
