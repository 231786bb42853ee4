// The step before the kernels for tables that have keys: it copies a request's indices as int64,
// and makes rows of the raw ids among them.
#pragma once

#include "batch/checked_request.hpp"

namespace bagjit {

// The request then has arrays in `arena`, and its own are untouched.
void translate(const ForwardPlan& plan, CheckedRequest& request, Arena& arena);

}  // namespace bagjit
