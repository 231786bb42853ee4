// Runs part of a test in a new process, where no kernel, thread or setting exists yet.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "support/check.hpp"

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

// Runs `body` in a forked child and `meanwhile` here. A child that hangs is ended by its alarm.
inline void check_forked(const std::function<void()>& body,
                         const std::function<void()>& meanwhile) {
  const pid_t child = fork();
  require(child >= 0, "cannot fork");
  if (child == 0) {
    alarm(60);
    run_and_exit([&] {
      body();
      _exit(0);
    });
  }
  meanwhile();
  int status = -1;
  waitpid(child, &status, 0);
  require(status == 0, "the child ended with wait status ", status);
}

}  // namespace bagjit::test
