// How the testers fail. They throw, so that they also work in threads, children and the soak.
#pragma once

#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>

namespace bagjit::test {

class Mismatch : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  stream.precision(10);
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
void require(bool holds, const Parts&... message) {
  if (!holds) throw Mismatch(text(message...));
}

// Adds `context` to the message of whatever `body` throws.
inline void in_context(const std::string& context, const std::function<void()>& body) {
  try {
    body();
  } catch (const std::exception& failure) {
    throw Mismatch(text(failure.what(), "\n  in ", context));
  }
}

}  // namespace bagjit::test
