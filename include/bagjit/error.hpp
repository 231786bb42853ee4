// The one exception type that bagjit throws.
#pragma once

#include <array>
#include <exception>
#include <string_view>

#include "bagjit/version.h"

namespace bagjit {

enum class ErrorCode : int {
  invalid_argument = 1,  // a shape, format, offset or setting breaks a rule
  bad_index = 2,         // an index or a row map entry is outside its table
  too_large = 3,         // a size is past one of the limits in views.hpp
  unrepresentable = 4,   // a row cannot be quantized
  unsupported = 5,       // the host lacks the instruction set that was asked for
  out_of_memory = 6,
  internal = 7,     // a fault in bagjit itself
  file_system = 8,  // a file cannot be opened, read or written
  bad_file = 9,     // it is damaged, inconsistent, or of another kind or a later release
  wrong_base = 10,  // an update does not fit the version of the model that it would change
  // Two cases of `wrong_base`, which only Error::exact_code tells apart.
  already_applied = 11,  // the model has taken this delta: drop it
  too_early = 12,        // the model has never had this delta's base: keep it for later
};

// After an Error no table, optimizer state or accumulated gradient has changed. A plain output
// may be partly written.
class BAGJIT_API Error : public std::exception {
 public:
  Error(ErrorCode code, std::string_view message) noexcept;
  [[nodiscard]] ErrorCode code() const noexcept {
    const bool is_case = code_ == ErrorCode::already_applied || code_ == ErrorCode::too_early;
    return is_case ? ErrorCode::wrong_base : code_;
  }
  [[nodiscard]] ErrorCode exact_code() const noexcept { return code_; }
  [[nodiscard]] const char* what() const noexcept override;

 private:
  ErrorCode code_;
  std::array<char, 320> message_{};  // inline, so that running out of memory can be reported
};

}  // namespace bagjit
