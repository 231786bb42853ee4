// Runs the built programs in a scratch folder, and reads and writes their files.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <filesystem>
#include <list>
#include <string>
#include <vector>

#include "files/mapped_file.hpp"

namespace bagjit::cli_test {

using safetensors::Contents;
using safetensors::MappedFile;
using safetensors::Tensor;

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

std::string read_text(const std::filesystem::path& path);
// A path from the top of the source tree.
std::string source_path(const std::string& path);

template <class Element>
std::vector<Element> elements(const Tensor& tensor) {
  std::vector<Element> values(tensor.data.size() / sizeof(Element));
  if (!values.empty()) std::memcpy(values.data(), tensor.data.data(), tensor.data.size());
  return values;
}

// Both need the same dtype and shape. A tolerance needs F32 or F64; without one, bits must match.
testing::AssertionResult same(const Tensor& got, const Tensor& expected, double tolerance = 0);

class ProgramTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  // A shell command, with the built programs on its path.
  [[nodiscard]] Outcome shell(const std::string& command) const;
  // Returns what a command that must succeed prints.
  std::string succeed(const std::string& command) const;
  // The command must exit with 1 or 2, print nothing, write no out.safetensors and name the cause.
  void expect_refusal(const std::string& command, const std::string& cause) const;
  // What bagjit-bench saves for these arguments.
  [[nodiscard]] MappedFile result(const std::string& arguments);

  [[nodiscard]] std::string path(const std::string& name) const { return folder_ / name; }
  void write(const std::string& name, const std::string& bytes) const;
  void save(const std::string& name, const Contents& contents) const;
  // Copies a file of the source tree to the scratch folder, and maps it.
  MappedFile use(const std::string& source, const std::string& name = "in") const;

  template <class Element>
  Tensor tensor(const std::string& dtype, const std::vector<std::int64_t>& shape,
                const std::vector<Element>& values) {
    const auto bytes = std::as_bytes(std::span(values));
    return {dtype, shape, storage_.emplace_back(bytes.begin(), bytes.end())};
  }

 private:
  std::filesystem::path folder_;
  std::list<std::vector<std::byte>> storage_;
  int results_ = 0;
};

}  // namespace bagjit::cli_test
