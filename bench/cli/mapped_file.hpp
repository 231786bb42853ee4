// A safetensors file in read-only pages.
#pragma once

#include <memory>
#include <string>

#include "safetensors.hpp"

namespace bagjit::safetensors {

struct MappedFile : Contents {
  std::shared_ptr<const void> pages;  // the tensors point into them
};

// Throws std::runtime_error, with the path and the cause.
MappedFile map_file(const std::string& path);

}  // namespace bagjit::safetensors
