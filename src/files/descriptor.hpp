// An open file.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "files/file_errors.hpp"

namespace bagjit::files {

inline void require_success(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

// `obstacle` says which step failed.
inline void require_success(bool succeeded, const char* obstacle) {
  if (succeeded) return;
  const std::error_code cause(errno, std::generic_category());
  throw Error(code_of(cause), obstacle + (": " + cause.message()));
}

// Calls again while a signal interrupts.
template <class SystemCall>
auto uninterrupted(SystemCall call) {
  for (;;) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

class Descriptor {
 public:
  Descriptor() = default;
  // Takes what `open` returned, and throws if that failed.
  explicit Descriptor(int number) : number_(number) { require_success(number >= 0); }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  operator int() const { return number_; }
  [[nodiscard]] struct stat status() const {
    struct stat status {};
    require_success(fstat(number_, &status) == 0);
    return status;
  }

 private:
  int number_ = -1;
};

}  // namespace bagjit::files
