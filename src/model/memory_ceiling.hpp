// Refusing a model before the system would kill the process for it.
#pragma once

#include <cstdint>
#include <string>

namespace bagjit {

// Less is not worth reading the limits for.
inline constexpr std::int64_t least_checked_bytes = 16 << 20;

// The most memory that this process may hold, swap included: the machine's, or its control
// group's. `root` stands for "/".
std::int64_t memory_ceiling(const std::string& root = "");

// Throws if `bytes` more would pass that. The message ends with `advice`.
void require_memory(std::int64_t bytes, const char* advice);

}  // namespace bagjit
