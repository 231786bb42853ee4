// For `bagjit-bench tune`, which links the library's objects to reach these.
#pragma once

#include <array>
#include <cstdint>

#include "kernel/tuning.hpp"

namespace bagjit {

struct CoreId {
  std::array<char, 13> vendor{};
  int family = 0;
  int model = 0;
};

CoreId core_id();
Tuning host_tuning();
std::int64_t host_l2_bytes();
// For later calls and preparations, in place of BAGJIT_PREFETCH too. No other thread may be in the
// library.
void retune_host(const Tuning& tuning);

}  // namespace bagjit
