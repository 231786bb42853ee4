// For `bagjit-bench tune` alone, which is why these are exported but not installed.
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

BAGJIT_API CoreId core_id();
BAGJIT_API Tuning host_tuning();
BAGJIT_API std::int64_t host_l2_bytes();
// For later calls and preparations, in place of BAGJIT_PREFETCH too. No other thread may be in the
// library.
BAGJIT_API void retune_host(const Tuning& tuning);

}  // namespace bagjit
