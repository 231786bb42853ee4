// The layer that runs any kernel in plain C++. It is the fallback, and defines the bits that
// generated code must give. It uses only kernel/.
#pragma once

#include <cstdint>

#include "kernel/args.hpp"
#include "kernel/formula.hpp"

namespace bagjit::portable {

std::int64_t run(const KernelKey& key, const Formula& formula, const BatchArgs* args) noexcept;

}  // namespace bagjit::portable
