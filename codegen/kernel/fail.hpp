// Throwing an Error with a formatted message, without allocating.
#pragma once

#include "bagjit/error.hpp"

namespace bagjit {

[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] void fail(ErrorCode code, const char* format,
                                                             ...);

}  // namespace bagjit
