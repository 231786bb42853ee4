// The step before the kernels for tables that have keys: it copies a request's indices as int64,
// and makes rows of the raw ids among them.
#pragma once

#include "batch/checked_request.hpp"

namespace bagjit {

// One block of the indices of a table that has keys. Each counts so many `times`. Returns
// the raw ids that have no row.
std::int64_t translate_block(const Rows& weight, const TableShape& table,
                             std::optional<std::int64_t> padding,
                             std::span<const std::int64_t> indices, std::int64_t* rows,
                             std::int64_t times = 1, bool map_counts = true);

// The second only has a store start on the rows that it lacks, and no kernel may follow it.
enum class Purpose : std::uint8_t { run, prefetch };

// The request then has arrays in `arena`, and its own are untouched. Of a repeated bag only the
// first is written: read them by `for_stretches`. Returns how many raw ids have no row.
std::int64_t translate(const ForwardPlan& plan, CheckedRequest& request, Arena& arena,
                       Purpose purpose = Purpose::run);

}  // namespace bagjit
