// Finding the rows that would serve a NaN or an infinity.
#pragma once

#include <optional>
#include <string>

#include "bagjit/views.hpp"

namespace bagjit {

// The position of the first such row, among `count` that lie without gaps.
std::optional<std::int64_t> first_not_finite(Format format, std::int64_t width, const void* rows,
                                             std::int64_t count);

inline constexpr const char* not_finite = "it holds a NaN or an infinity";

[[noreturn]] void refuse_row(const std::string& table, std::int64_t row,
                             const std::string& problem);

}  // namespace bagjit
