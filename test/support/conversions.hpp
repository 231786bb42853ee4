// Checks of the public conversions over whole ranges of bit patterns.
#pragma once

#include <cstdint>

#include "support/executions.hpp"

namespace bagjit::test {

// Narrows the fp32 patterns of every `stride`-th block of 2^14, and returns how many that was.
std::int64_t check_narrowing(const Executions& executions, int stride);

// Converts all 2^16 patterns of a 16-bit format.
void check_every_pattern(Format from, Format to, const Executions& executions);

// Converts random values, special ones among them.
void check_conversion(Format from, Format to, std::int64_t size, Placement placement,
                      const Executions& executions);

}  // namespace bagjit::test
