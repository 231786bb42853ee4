#include "replace_file.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <random>
#include <system_error>

namespace bench {
namespace {

namespace fs = std::filesystem;
using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

void require(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

File open_file(const fs::path& path, const char* mode) {
  File file(std::fopen(path.c_str(), mode), std::fclose);
  require(file != nullptr);
  return file;
}

void write_all(const File& file, const std::vector<std::string_view>& pieces) {
  for (const std::string_view piece : pieces) {
    require(piece.empty() || std::fwrite(piece.data(), piece.size(), 1, file.get()) == 1);
  }
  require(std::fflush(file.get()) == 0);
}

void write_and_rename(fs::path path, const std::vector<std::string_view>& pieces) {
  const fs::file_status earlier = fs::status(path);
  const bool exists = fs::exists(earlier);
  if (exists && !fs::is_regular_file(earlier)) return write_all(open_file(path, "w"), pieces);
  // Renaming would get round a file's being read-only.
  require(!exists || access(path.c_str(), W_OK) == 0);
  while (fs::is_symlink(path)) path = path.parent_path() / fs::read_symlink(path);

  const auto partial =
      path.parent_path() / ("bagjit-partial-" + std::to_string(std::random_device()()));
  const File file = open_file(partial, "wx");
  try {
    if (exists) fs::permissions(partial, earlier.permissions());
    write_all(file, pieces);
    require(fsync(fileno(file.get())) == 0);
    fs::rename(partial, path);
  } catch (...) {
    unlink(partial.c_str());
    throw;
  }
}

}  // namespace

void replace_file(const std::string& path, const std::vector<std::string_view>& pieces) {
  try {
    write_and_rename(path, pieces);
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot write " + path);
  }
}

}  // namespace bench
