#include "kernel/layout.hpp"

#include "kernel/fail.hpp"

namespace bagjit {

const char* name(Format format) noexcept { return known(format) ? layout(format).name : "unknown"; }

std::int64_t row_bytes(Format format, std::int64_t width) {
  if (!known(format)) {
    fail(ErrorCode::invalid_argument, "format = %d: is not a Format", static_cast<int>(format));
  }
  if (width < 0 || width > max_width) {
    fail(width < 0 ? ErrorCode::invalid_argument : ErrorCode::too_large,
         "width = %ld: must be in [0, %ld]", width, max_width);
  }
  if (width * layout(format).bits % 8 != 0) {
    fail(ErrorCode::invalid_argument, "width = %ld: must be a multiple of %d to be packed as %s",
         width, 8 / layout(format).bits, name(format));
  }
  return layout(format).row_bytes(width);
}

}  // namespace bagjit
