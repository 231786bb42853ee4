// A safetensors file in memory.
#pragma once

#include <memory>
#include <string>

#include "files/descriptor.hpp"
#include "files/safetensors.hpp"

namespace bagjit::safetensors {

struct MappedFile : Contents {
  std::shared_ptr<const void> pages;  // the tensors point into them
};

// These throw Error or std::system_error, which do not name the path.
class OpenFile {
 public:
  explicit OpenFile(const std::string& path);

  // A page that is written becomes the process's own, and the file stays as it is.
  [[nodiscard]] MappedFile map(bool writable) const;
  // A copy, on huge pages if it is large.
  [[nodiscard]] MappedFile read() const;
  // Reads in the pages of a mapping of this file.
  void fetch(const MappedFile& mapping) const;

 private:
  files::Descriptor file_;
  std::size_t size_ = 0;
};

// In read-only pages. Throws Error, with the path and the cause.
MappedFile map_file(const std::string& path);

}  // namespace bagjit::safetensors
