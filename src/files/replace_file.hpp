// Writing a file so that a failure or a kill leaves the earlier one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "files/partial_file.hpp"

namespace bagjit::files {

// Writes beside `path`, and then renames. A symbolic link is followed, and the earlier file keeps
// its users. Throws Error or std::system_error, which do not name the path.
class Replacement {
 public:
  explicit Replacement(std::filesystem::path path);

  void write(std::string_view bytes, std::size_t offset) const;
  void commit();

 private:
  std::filesystem::path path_;
  std::filesystem::path folder_;
  std::optional<PartialFile> partial_;
};

// The same for pieces in order, except that a pipe or a device is written directly. Throws Error.
void replace_file(const std::string& path, const std::vector<std::string_view>& pieces);

}  // namespace bagjit::files
