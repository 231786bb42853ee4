// Runs part of a test in a new process, where no kernel, thread or setting exists yet.
#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace bagjit::test {

using Environment = std::vector<std::pair<std::string, std::string>>;

[[noreturn]] inline void run_and_exit(const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    std::_Exit(1);
  }
  std::exit(0);
}

// The child runs the test again up to this call, so nothing before it may use the library.
// `body` fails by throwing, and its stderr must match the regular expression.
inline void in_fresh_process(const std::function<void()>& body, const Environment& environment = {},
                             const char* stderr_pattern = "") {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  Environment saved;
  for (const auto& [name, value] : environment) {
    if (const char* old = std::getenv(name.c_str())) saved.emplace_back(name, old);
    setenv(name.c_str(), value.c_str(), 1);
  }
  EXPECT_EXIT(run_and_exit(body), testing::ExitedWithCode(0), stderr_pattern);
  for (const auto& [name, value] : environment) unsetenv(name.c_str());
  for (const auto& [name, value] : saved) setenv(name.c_str(), value.c_str(), 1);
}

}  // namespace bagjit::test
