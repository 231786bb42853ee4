#include "files/access.hpp"

#include <linux/limits.h>
#include <sys/xattr.h>

namespace bagjit::files {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";

}  // namespace

Access::Access(const std::filesystem::path& path) : acl_(XATTR_SIZE_MAX, 0) {
  require_success(stat(path.c_str(), &status_) == 0);
  const ssize_t size = getxattr(path.c_str(), acl_attribute, acl_.data(), acl_.size());
  require_success(size >= 0 || errno == ENODATA || errno == ENOTSUP || errno == ENOSYS,
                  "cannot read its ACL");
  acl_.resize(size >= 0 ? size : 0);
}

mode_t Access::first_mode() const {
  const mode_t everyone = acl_.empty() ? status_.st_mode & status_.st_mode >> 3 & S_IRWXO : 0;
  return (status_.st_mode & S_IRWXU) | everyone << 3 | everyone;
}

// Only root may give a file away, and others only to a group of their own.
void Access::give_ownership(const Descriptor& file) const {
  const struct stat own = file.status();
  if (own.st_uid == status_.st_uid && own.st_gid == status_.st_gid) return;
  if (fchown(file, status_.st_uid, status_.st_gid) == 0) return;
  const mode_t mode = status_.st_mode;
  require_success(own.st_uid == status_.st_uid || (mode & S_IROTH) != 0,
                  "cannot keep its owner, who might then be unable to read it");
  const bool group_matters = !acl_.empty() || (mode >> 3 & S_IRWXO) != (mode & S_IRWXO);
  require_success(
      own.st_gid == status_.st_gid || fchown(file, -1, status_.st_gid) == 0 || !group_matters,
      "cannot keep its group");
}

// With an ACL, the mode's bits for the group are the ACL's mask, so the ACL goes first. Nothing is
// set that is right already, since some file systems refuse every change.
void Access::give_to(const Descriptor& file) const {
  give_ownership(file);
  if (!acl_.empty()) {
    require_success(fsetxattr(file, acl_attribute, acl_.data(), acl_.size(), 0) == 0,
                    "cannot keep its ACL");
  } else if (fgetxattr(file, acl_attribute, nullptr, 0) > 0) {
    require_success(fremovexattr(file, acl_attribute) == 0, "cannot drop its folder's ACL");
  }
  const mode_t mode = status_.st_mode & ALLPERMS;
  require_success((file.status().st_mode & ALLPERMS) == mode || fchmod(file, mode) == 0,
                  "cannot keep its mode");
}

}  // namespace bagjit::files
