// A folder for one test's files.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "support/check.hpp"

namespace bagjit::test {

class Folder {
 public:
  Folder() { require(mkdtemp(path_.data()) != nullptr, "cannot make ", path_); }
  Folder(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path_); }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }
  [[nodiscard]] std::int64_t count_files() const {
    return std::distance(std::filesystem::directory_iterator(path_), {});
  }

  [[nodiscard]] std::string read(const std::string& name) const {
    return text(std::ifstream(*this / name, std::ios::binary).rdbuf());
  }
  // Returns the path.
  std::string write(const std::string& name, const std::string& bytes) const {
    std::ofstream(*this / name, std::ios::binary) << bytes;
    return *this / name;
  }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "bagjit-test-XXXXXX";
};

}  // namespace bagjit::test
