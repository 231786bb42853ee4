// The step before the kernels for tables that have keys: it copies a request's indices as int64,
// and makes rows of the raw ids among them.
#pragma once

#include "batch/checked_request.hpp"

namespace bagjit {

// One block of the indices of a table that has keys.
void translate_block(const Rows& weight, const TableShape& table,
                     std::optional<std::int64_t> padding, std::span<const std::int64_t> indices,
                     std::int64_t* rows);

// The request then has arrays in `arena`, and its own are untouched.
void translate(const ForwardPlan& plan, CheckedRequest& request, Arena& arena);

}  // namespace bagjit
