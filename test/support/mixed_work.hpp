// Checked calls for the tests that are about the process and not about one operation.
#pragma once

#include <cstdint>

#include "support/bag_tester.hpp"

namespace bagjit::test {

// A bf16 sum that is large enough to be split among threads.
BagTester large_call(std::int64_t width);

// A bf16 sum of a few rows. Each width needs a kernel of its own.
BagTester small_call(std::int64_t width);

// One operation of any kind, shape and format, against the model and the portable kernels.
void check_random_operation(std::uint64_t seed, const Execution& execution);

std::int64_t resident_bytes();

}  // namespace bagjit::test
