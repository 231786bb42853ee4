// In this program every generated kernel is entered through a caller that checks the registers.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "kernel/args.hpp"

namespace bagjit::test {

struct CheckedCall {
  std::int64_t status = 0;
  std::string faults;  // empty if the kernel kept the calling convention
};

CheckedCall call_checked(const KernelArgs* args, KernelEntry entry);

// How many of the library's calls have ended with each status. A fault ends the program.
std::array<std::int64_t, 3> checked_exits();

}  // namespace bagjit::test
