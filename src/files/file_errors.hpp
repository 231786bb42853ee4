// The errors of files, whose messages hold text from outside.
#pragma once

#include <string>
#include <system_error>

#include "bagjit/error.hpp"

namespace bagjit::files {

// The bytes are not a whole, consistent file of their kind.
class FormatError : public Error {
 public:
  explicit FormatError(const std::string& problem) : Error(ErrorCode::bad_file, problem) {}
};

inline ErrorCode code_of(const std::error_code& cause) {
  return cause == std::errc::not_enough_memory ? ErrorCode::out_of_memory : ErrorCode::file_system;
}

// The end of a long path, so that an Error has room for the cause.
inline std::string shown_path(const std::string& path) {
  constexpr std::size_t longest = 100;
  if (path.size() <= longest) return path;
  std::size_t start = path.size() - longest;
  while ((path[start] & 0xc0) == 0x80) ++start;  // not within a character of UTF-8
  return "..." + path.substr(start);
}

// Runs `body`, and starts the message of any failure with `action` and the path.
template <class Body>
auto about_file(const char* action, const std::string& path, Body body) {
  const auto at = [&] { return action + shown_path(path) + ": "; };
  try {
    if (path.find('\0') != std::string::npos)
      throw Error(ErrorCode::invalid_argument, "a path must not hold a zero byte");
    return body();
  } catch (const std::system_error& error) {
    throw Error(code_of(error.code()), at() + error.code().message());
  } catch (const Error& error) {
    throw Error(error.exact_code(), at() + error.what());
  }
}

}  // namespace bagjit::files
