// The layer of files: it reads and writes their bytes, and knows no kernel. bagjit-bench links it
// too.
//
// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "files/file_errors.hpp"

namespace bagjit::safetensors {

inline constexpr std::size_t max_header_bytes = std::size_t{32} << 20U;

using files::FormatError;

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

// The bytes of a file's JSON header, from its first `length_bytes`. Throws FormatError.
inline constexpr std::size_t length_bytes = sizeof(std::uint64_t);
std::size_t header_length(const void* start, std::size_t file_size);
// Throws FormatError. It does not check the tensors.
std::map<std::string, std::string> metadata_in(std::string_view header);

// What a header says of a tensor, before its bytes exist.
struct Entry {
  std::string name;
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::size_t bytes = 0;
};

// All that comes before the bytes of these tensors, padded to a multiple of `alignment`.
std::string header_for(std::span<const Entry> entries,
                       const std::map<std::string, std::string>& metadata, std::size_t alignment);

// A name from a file, shortened and with its control characters escaped.
std::string quoted(const std::string& name);
// The same, whole, which is JSON.
std::string json_string(const std::string& text);

// Throws Error, and then leaves an earlier file as it was.
void save(const std::string& path, const Contents& contents);

}  // namespace bagjit::safetensors
