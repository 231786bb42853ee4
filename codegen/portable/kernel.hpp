// Any kernel in plain C++: the fallback, and the definition of the bits.
#pragma once

#include <cstdint>

#include "kernel/args.hpp"
#include "kernel/formula.hpp"

namespace bagjit::portable {

std::int64_t run(const KernelKey& key, const Formula& formula, const BatchArgs* args) noexcept;

}  // namespace bagjit::portable
