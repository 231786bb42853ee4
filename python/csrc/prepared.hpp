// Runs a request on the operation that this thread has prepared for its tables.
//
// An operation is found by all that it was made from: addresses, shapes, formats and settings. So a
// table that is replaced, moved, resized or cast gets another, and a module has nothing to keep in
// step, to pickle or to lock.
#pragma once

#include <span>

#include "bagjit/prepared.hpp"

namespace bagjit::python {

// Takes the signature from the request, whose features must agree in their types.
Report run_prepared(std::span<const Table> tables, std::span<const Feature> features,
                    const Request& request, bool skip_bad_indices, const MutableMatrix& output,
                    const ForwardOptions& options = {});

}  // namespace bagjit::python
