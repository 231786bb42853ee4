// Who may use a file, so that one which replaces it has the same users.
#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>

#include "files/descriptor.hpp"

namespace bagjit::files {

class Access {
 public:
  explicit Access(const std::filesystem::path& path);

  // A mode to create the new file with. It lets nobody in while the group is still another.
  [[nodiscard]] mode_t first_mode() const;
  // Throws if somebody would gain or lose a right.
  void give_to(const Descriptor& file) const;

 private:
  void give_ownership(const Descriptor& file) const;

  struct stat status_ {};
  std::string acl_;  // empty if it has none
};

}  // namespace bagjit::files
