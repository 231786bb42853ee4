// Hashing and comparing results. Every NaN counts as the same value, since kernels do not promise
// its payload.
#pragma once

#include <optional>
#include <string>

#include "files/safetensors.hpp"

namespace bagjit::cli {

// 16 hexadecimal digits.
std::string checksum(const safetensors::Contents& result);

// Where two results with the same tensors first differ.
std::optional<std::string> find_difference(const safetensors::Contents& result,
                                           const safetensors::Contents& expected);

}  // namespace bagjit::cli
