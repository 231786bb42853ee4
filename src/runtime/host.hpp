// The processor and the environment's settings, read once.
#pragma once

#include <algorithm>
#include <array>
#include <climits>
#include <cstdint>
#include <optional>

#include "bagjit/execution.hpp"
#include "kernel/tuning.hpp"

namespace bagjit {

// Trivially destructible, so that a call from a global destructor still finds it.
struct Host {
  Isa best_isa = Isa::portable;
  std::optional<Isa> isa_cap;
  std::array<char, 64> cpu_name{"unknown"};
  // What a core has when cpuinfo cannot say.
  std::int64_t l1_bytes = 32 << 10;
  std::int64_t l2_bytes = 1 << 20;
  Tuning tuning;

  bool verbose = false;
  bool perf_map = false;
  std::array<char, PATH_MAX> dump_directory{};
  std::optional<Prefetch> prefetch;

  [[nodiscard]] bool exceeds_l2(std::int64_t bytes, int quarters) const {
    return bytes > l2_bytes / 4 * quarters;
  }
  [[nodiscard]] Isa default_isa() const { return std::min(best_isa, isa_cap.value_or(best_isa)); }
};

// Throws if an environment variable has a bad value.
const Host& host();

// The instruction set of a call. Throws if it is not supported.
Isa choose_isa(const Host& here, const Execution& execution);

inline constexpr int max_prefetch_distance = 1024;

}  // namespace bagjit
