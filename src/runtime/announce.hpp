// Telling of a new kernel, where BAGJIT_VERBOSE, BAGJIT_DUMP or BAGJIT_PERF_MAP asks for it.
#pragma once

#include "runtime/kernel.hpp"
#include "x86/generate.hpp"

namespace bagjit {

void announce(const Kernel& kernel, const codegen::Code& code);

}  // namespace bagjit
