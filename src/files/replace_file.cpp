#include "files/replace_file.hpp"

#include <fcntl.h>

#include <fstream>

#include "files/access.hpp"

namespace bagjit::files {
namespace {

namespace fs = std::filesystem;

bool is_special(const fs::file_status& status) {
  return fs::exists(status) && !fs::is_regular_file(status);
}

}  // namespace

Replacement::Replacement(fs::path path) : path_(std::move(path)) {
  const fs::file_status earlier = fs::status(path_);
  if (is_special(earlier)) throw Error(ErrorCode::file_system, "it is not a regular file");
  // Renaming would get round a file's being read-only.
  require_success(!fs::exists(earlier) || access(path_.c_str(), W_OK) == 0, "it is read-only");
  while (fs::is_symlink(path_)) path_ = path_.parent_path() / fs::read_symlink(path_);
  path_ = fs::absolute(path_);
  folder_ = path_.parent_path();
  if (fs::exists(earlier)) {
    const Access users(path_);
    users.give_to(partial_.emplace(folder_, users.first_mode()).descriptor());
  } else {
    partial_.emplace(folder_, DEFFILEMODE);
  }
}

void Replacement::write(std::string_view bytes, std::size_t offset) const {
  const Descriptor& file = partial_->descriptor();
  while (!bytes.empty()) {
    const ssize_t done = uninterrupted(
        [&] { return pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    require_success(done > 0);
    bytes.remove_prefix(done);
    offset += done;
  }
}

void Replacement::commit() {
  require_success(fsync(partial_->descriptor()) == 0);
  partial_->rename_to(path_);
  // The file is in place, so nothing here may fail the save.
  if (const int number = open(folder_.c_str(), O_RDONLY | O_CLOEXEC); number >= 0)
    fsync(Descriptor(number));
}

void replace_file(const std::string& path, const std::vector<std::string_view>& pieces) {
  about_file("cannot write ", path, [&] {
    if (is_special(fs::status(path))) {
      std::ofstream stream(path, std::ios::binary);
      for (const std::string_view piece : pieces) stream << piece;
      return require_success(stream.flush().good());
    }
    Replacement file(path);
    std::size_t offset = 0;
    for (const std::string_view piece : pieces)
      file.write(piece, std::exchange(offset, offset + piece.size()));
    file.commit();
  });
}

}  // namespace bagjit::files
