// A file that is being written, under a name that no other writer has.
//
// Its writer holds a lock on it. One without a lock was left by a kill, and the next writer in that
// folder removes it. Nobody ever waits for a lock.
#pragma once

#include <filesystem>

#include "files/descriptor.hpp"

namespace bagjit::files {

class PartialFile {
 public:
  PartialFile(const std::filesystem::path& folder, mode_t mode);
  PartialFile(const PartialFile&) = delete;
  // Removes it, unless it was renamed.
  ~PartialFile();

  [[nodiscard]] const Descriptor& descriptor() const { return file_; }
  void rename_to(const std::filesystem::path& path);

 private:
  std::string path_;  // empty once it is renamed
  Descriptor file_;
};

}  // namespace bagjit::files
