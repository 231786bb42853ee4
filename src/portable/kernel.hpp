// Any kernel in plain C++: the fallback, and the definition of the bits.
#pragma once

#include <cstdint>

#include "base/formula.hpp"
#include "base/kernel_args.hpp"

namespace bagjit::portable {

std::int64_t run(const KernelKey& key, const Formula& formula, const KernelArgs& args) noexcept;

}  // namespace bagjit::portable
