// The files that `import` reads besides safetensors.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "files/safetensors.hpp"

namespace bagjit::tool {

// Any regular file, in read-only pages.
struct MappedBytes {
  explicit MappedBytes(const std::string& path);

  std::shared_ptr<const void> pages;
  std::string_view bytes;
};

struct InputArray : safetensors::Tensor {
  bool by_columns = false;  // in Fortran's order
};

bool is_npy(std::string_view file);
// Its type is named as in safetensors. Throws FormatError.
InputArray parse_npy(std::string_view file);

}  // namespace bagjit::tool
