#include "kernel/fail.hpp"

#include <cstdarg>
#include <cstdio>

namespace bagjit {

Error::Error(ErrorCode code, std::string_view message) noexcept : code_(code) {
  message.copy(message_.data(), message_.size() - 1);
}

const char* Error::what() const noexcept { return message_.data(); }

void fail(ErrorCode code, const char* format, ...) {
  std::array<char, sizeof(Error)> message{};
  va_list values;
  va_start(values, format);
  std::vsnprintf(message.data(), message.size(), format, values);
  va_end(values);
  throw Error(code, message.data());
}

}  // namespace bagjit
