// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace bagjit::safetensors {

inline constexpr std::size_t max_header_bytes = std::size_t{32} << 20U;

// The bytes are not a whole, consistent safetensors file.
class FormatError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Tensor {
  std::string dtype;  // as the format spells it: "F32", "BF16", "I64", "U8" ...
  std::vector<std::int64_t> shape;
  std::span<const std::byte> data;  // borrowed, and not aligned

  [[nodiscard]] std::int64_t elements() const;
};

struct Contents {
  std::map<std::string, Tensor> tensors{};
  std::map<std::string, std::string> metadata{};
};

// The bytes of one element, or 0 for a type that bagjit never reads. Such a tensor is listed, but
// its size is not checked against its shape.
std::size_t element_bytes(const std::string& dtype);

// Throws FormatError. The tensors point into `file`.
Contents parse(std::span<const std::byte> file);

// Throws std::system_error, and then leaves an earlier file as it was.
void save(const std::string& path, const Contents& contents);

}  // namespace bagjit::safetensors
