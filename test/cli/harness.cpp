#include "harness.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <sstream>

namespace bagjit::cli_test {
namespace {

std::vector<double> numbers(const Tensor& tensor) {
  if (tensor.dtype == "F64") return elements<double>(tensor);
  const auto floats = elements<float>(tensor);
  return {floats.begin(), floats.end()};
}

}  // namespace

std::string read_text(const std::filesystem::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

std::string source_path(const std::string& path) { return SOURCE_DIR "/" + path; }

testing::AssertionResult same(const Tensor& got, const Tensor& expected, double tolerance) {
  if (got.dtype != expected.dtype || got.shape != expected.shape) {
    return testing::AssertionFailure()
           << got.dtype << testing::PrintToString(got.shape) << " is not " << expected.dtype
           << testing::PrintToString(expected.shape);
  }
  if (std::ranges::equal(got.data, expected.data)) return testing::AssertionSuccess();
  if (tolerance == 0) return testing::AssertionFailure() << "the bits differ";
  const auto close = [=](double a, double b) { return std::abs(a - b) <= tolerance; };
  if (std::ranges::equal(numbers(got), numbers(expected), close))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(numbers(got)) << " is not near "
                                     << testing::PrintToString(numbers(expected));
}

void ProgramTest::SetUp() {
  std::string pattern = std::filesystem::temp_directory_path() / "bagjit-test-XXXXXX";
  ASSERT_NE(mkdtemp(pattern.data()), nullptr);
  folder_ = pattern;
}

void ProgramTest::TearDown() { std::filesystem::remove_all(folder_); }

Outcome ProgramTest::shell(const std::string& command) const {
  setenv("TEST_FOLDER", folder_.c_str(), 1);
  setenv("TEST_PROGRAMS", PROGRAM_DIRS, 1);
  const std::string line =
      R"(cd "$TEST_FOLDER" && PATH="$TEST_PROGRAMS:$PATH" && ()" + command + ") >stdout 2>stderr";
  const int status = std::system(line.c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_text(path("stdout")),
          read_text(path("stderr"))};
}

std::string ProgramTest::succeed(const std::string& command) const {
  const Outcome outcome = shell(command);
  EXPECT_EQ(outcome.status, 0) << command << '\n' << outcome.err;
  return outcome.out;
}

void ProgramTest::expect_refusal(const std::string& command, const std::string& cause) const {
  const Outcome outcome = shell(command);
  EXPECT_TRUE(outcome.status == 1 || outcome.status == 2) << command << ": " << outcome.status;
  EXPECT_NE(outcome.err.find(cause), std::string::npos)
      << command << "\nlacks: " << cause << "\nsaid: " << outcome.err;
  EXPECT_EQ(outcome.out, "") << command;
  EXPECT_FALSE(std::filesystem::remove(path("out.safetensors"))) << command;
}

MappedFile ProgramTest::result(const std::string& arguments) {
  const std::string name = "result" + std::to_string(++results_);
  succeed("bagjit-bench " + arguments + " --repeats 2 --output " + name);
  return safetensors::map_file(path(name));
}

void ProgramTest::write(const std::string& name, const std::string& bytes) const {
  std::ofstream(path(name), std::ios::binary) << bytes;
}

void ProgramTest::save(const std::string& name, const Contents& contents) const {
  safetensors::save(path(name), contents);
}

MappedFile ProgramTest::use(const std::string& source, const std::string& name) const {
  write(name, read_text(source_path(source)));
  return safetensors::map_file(source_path(source));
}

}  // namespace bagjit::cli_test
