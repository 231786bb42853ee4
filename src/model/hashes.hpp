// The hashes that a model's version is made of. Files hold them, so they never change.
//
// A table's hash is the sum of its rows', so a delta can be checked against its few rows alone.
#pragma once

#include <optional>

#include "files/description.hpp"

namespace bagjit {

std::uint64_t hash_bytes(std::uint64_t seed, const void* data, std::int64_t bytes);

// `id` is the row's, if it has one.
std::uint64_t hash_row(std::int64_t row, std::optional<std::int64_t> id, const void* data,
                       std::int64_t bytes);

std::uint64_t version_of(const files::Description& description);

// `sums` has for each table the sum of the hashes of the delta's own rows.
std::uint64_t hash_of_delta(const files::Description& delta, std::span<const std::uint64_t> sums);

}  // namespace bagjit
