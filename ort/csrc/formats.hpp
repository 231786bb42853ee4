#pragma once

#include <vector>

#include "bagjit/views.hpp"

namespace bagjit::ort {

// In the order of `Format`.
inline std::vector<const char*> format_names() {
  std::vector<const char*> all;
  for (int format = 0; format <= static_cast<int>(Format::fp8_tbe); ++format)
    all.push_back(name(static_cast<Format>(format)));
  return all;
}

}  // namespace bagjit::ort
