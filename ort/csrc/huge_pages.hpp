#pragma once

#include <cstdint>

namespace bagjit::ort {

// Asks the system to move memory that is already filled onto huge pages. Its address, its contents
// and its size stay, and if that is refused, ordinary pages serve.
void prefer_huge_pages(const void* data, std::int64_t bytes);

}  // namespace bagjit::ort
