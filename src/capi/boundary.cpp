#include "capi/boundary.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>
#include <string>

namespace bagjit::capi {
namespace {

// Far above any struct, so that an unset `struct_size` is refused and not followed.
constexpr std::size_t max_struct_size = 4096;

// No destructor, so it outlives a thread's and the process's own clean-up.
thread_local std::array<char, sizeof(Error)> last_error{};
thread_local bagjit_status last_code = BAGJIT_OK;

bagjit_status record(ErrorCode code, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  last_code = static_cast<bagjit_status>(code);
  return static_cast<bagjit_status>(Error(code, "").code());
}

std::string spell(const Path& path) {
  std::string text = path.parent == nullptr ? "" : spell(*path.parent) + '.';
  text += path.name;
  if (path.index >= 0) text += '[' + std::to_string(path.index) + ']';
  return text;
}

}  // namespace

void refuse(const Path& path, std::int64_t value, const char* rule, ErrorCode code) {
  throw Error(code, spell(path) + " = " + std::to_string(value) + ": " + rule);
}

void refuse_null(const Path& path) {
  throw Error(ErrorCode::invalid_argument, spell(path) + " = NULL: must not be null");
}

bagjit_status record_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.exact_code(), error.what());
  } catch (const std::bad_alloc&) {
    return record(ErrorCode::out_of_memory, "out of memory");
  } catch (const std::exception& error) {
    return record(ErrorCode::internal, error.what());
  } catch (...) {
    return record(ErrorCode::internal, "an exception of unknown type");
  }
}

std::size_t checked_size(const void* source, std::size_t oldest, const Path& path) {
  const std::size_t size = *static_cast<const std::size_t*>(source);
  if (size < oldest || size > max_struct_size || size % alignof(std::size_t) != 0) {
    refuse(path.field("struct_size"), static_cast<std::int64_t>(size),
           "must be the struct's sizeof");
  }
  return size;
}

void copy_struct(void* target, std::size_t size, const void* source, std::size_t source_size,
                 const Path& path) {
  const auto* bytes = static_cast<const unsigned char*>(source);
  const std::size_t shared = std::min(size, source_size);
  if (std::any_of(bytes + shared, bytes + source_size, [](auto byte) { return byte != 0; })) {
    refuse(path.field("struct_size"), static_cast<std::int64_t>(source_size),
           "the struct sets a field that bagjit " BAGJIT_VERSION " does not have",
           ErrorCode::unsupported);
  }
  std::memset(target, 0, size);
  std::memcpy(target, source, shared);
}

}  // namespace bagjit::capi

const char* bagjit_last_error() { return bagjit::capi::last_error.data(); }
bagjit_status bagjit_last_exact_code() { return bagjit::capi::last_code; }
