#include "files/replace_file.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <fstream>

#include "files/file_errors.hpp"

namespace bagjit::files {
namespace {

namespace fs = std::filesystem;

bool is_special(const fs::file_status& status) {
  return fs::exists(status) && !fs::is_regular_file(status);
}

// Waits for the file's writer to end. False if that writer has removed or renamed it.
bool lock(const Descriptor& file, const fs::path& path) {
  require_success(uninterrupted([&] { return flock(file, LOCK_EX); }) == 0);
  struct stat held {};
  struct stat named {};
  require_success(fstat(file, &held) == 0);
  return lstat(path.c_str(), &named) == 0 && named.st_ino == held.st_ino;
}

// A path's partial file always has the same name, so the next save removes what a kill has left.
Descriptor create_locked(const fs::path& path) {
  for (;;) {
    int number = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    const bool is_new = number >= 0 || errno != EEXIST;
    if (!is_new) number = open(path.c_str(), O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (!is_new && number < 0 && errno == ENOENT) continue;
    Descriptor file(number);
    if (!lock(file, path)) continue;
    if (is_new) return file;
    require_success(unlink(path.c_str()) == 0);
  }
}

}  // namespace

Replacement::Replacement(fs::path path) : path_(std::move(path)) {
  const fs::file_status earlier = fs::status(path_);
  if (is_special(earlier)) throw Error(ErrorCode::file_system, "it is not a regular file");
  // Renaming would get round a file's being read-only.
  require_success(!fs::exists(earlier) || access(path_.c_str(), W_OK) == 0);
  while (fs::is_symlink(path_)) path_ = path_.parent_path() / fs::read_symlink(path_);
  path_ = fs::absolute(path_);
  partial_ =
      path_.parent_path() / ("bagjit-partial-" + std::to_string(hash_value(path_.filename())));
  file_ = create_locked(partial_);
  if (fs::exists(earlier) && fchmod(file_, static_cast<mode_t>(earlier.permissions())) != 0) {
    const int error = errno;
    unlink(partial_.c_str());
    throw std::system_error(error, std::generic_category());
  }
}

// The lock is given up by name, since a child that was forked meanwhile shares it.
Replacement::~Replacement() {
  if (!partial_.empty()) unlink(partial_.c_str());
  flock(file_, LOCK_UN);
}

void Replacement::write(std::string_view bytes, std::size_t offset) const {
  while (!bytes.empty()) {
    const ssize_t done = uninterrupted(
        [&] { return pwrite(file_, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
    require_success(done > 0);
    bytes.remove_prefix(done);
    offset += done;
  }
}

void Replacement::commit() {
  const fs::path folder = path_.parent_path();
  require_success(fsync(file_) == 0);
  fs::rename(partial_, path_);
  partial_.clear();
  // The file is in place, so nothing here may fail the save.
  if (const int number = open(folder.c_str(), O_RDONLY | O_CLOEXEC); number >= 0)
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
