// The layer of the C API. It turns C structs into the C++ API's, and uses nothing else.
//
// The rules at the edge of the C API: no exception leaves it, and structs come with their size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include "bagjit/bagjit.h"
#include "bagjit/error.hpp"

namespace bagjit::capi {

// An argument's place in a call, such as batches[1].lookups. It becomes text only in an error.
struct Path {
  const char* name;
  const Path* parent = nullptr;
  std::int64_t index = -1;

  Path(const char* name, const Path* parent = nullptr, std::int64_t index = -1)
      : name(name), parent(parent), index(index) {}
  [[nodiscard]] Path field(const char* field) const { return {field, this}; }
  [[nodiscard]] Path at(std::int64_t position) const { return {name, parent, position}; }
};

[[noreturn]] void refuse(const Path& path, std::int64_t value, const char* rule,
                         ErrorCode code = ErrorCode::invalid_argument);
[[noreturn]] void refuse_null(const Path& path);

// Keeps the message of the exception in flight as this thread's last error.
bagjit_status record_exception() noexcept;

template <class Body>
bagjit_status guarded(Body body) noexcept {
  try {
    body();
    return BAGJIT_OK;
  } catch (...) {
    return record_exception();
  }
}

template <class T>
T& required(T* pointer, const Path& path) {
  if (pointer == nullptr) refuse_null(path);
  return *pointer;
}

// The C++ enums are narrower than C's. The C++ API checks every value that fits.
template <class Enum>
Enum read_enum(std::int64_t value, const Path& path) {
  if (value < 0 || value > std::numeric_limits<std::uint8_t>::max()) {
    refuse(path, value, "must be one of its enumerators");
  }
  return static_cast<Enum>(value);
}

// `path` names the size.
template <class T>
std::span<T> read_span(T* data, std::int64_t size, const Path& path) {
  constexpr auto most = std::numeric_limits<std::int64_t>::max() / std::int64_t{sizeof(T)};
  if (size < 0) refuse(path, size, "must not be negative");
  if (size > most) refuse(path, size, "its bytes must fit in 63 bits", ErrorCode::too_large);
  if (data == nullptr && size != 0) refuse(path, size, "must be 0 when its array is NULL");
  return {data, static_cast<std::size_t>(size)};
}

template <class Struct>
concept Sized = requires(Struct value) {
  value.struct_size;
};

// A struct's size in the release that introduced it. Specialize this when the struct first grows.
template <Sized Struct>
constexpr std::size_t oldest_size = sizeof(Struct);
template <>
inline constexpr std::size_t oldest_size<bagjit_lookups> = offsetof(bagjit_lookups,
                                                                    weights_by_position);
template <>
inline constexpr std::size_t oldest_size<bagjit_table> = offsetof(bagjit_table, scale);
template <>
inline constexpr std::size_t oldest_size<bagjit_feature> = offsetof(bagjit_feature, translated);
template <>
inline constexpr std::size_t oldest_size<bagjit_optimizer> = offsetof(bagjit_optimizer, dampening);
template <>
inline constexpr std::size_t oldest_size<bagjit_trained_table> = offsetof(bagjit_trained_table,
                                                                          low_halves);
template <>
inline constexpr std::size_t oldest_size<bagjit_admission> = offsetof(bagjit_admission, half_life);
template <>
inline constexpr std::size_t oldest_size<bagjit_feature_input> = offsetof(bagjit_feature_input,
                                                                          shared);
template <>
inline constexpr std::size_t oldest_size<bagjit_request> = offsetof(bagjit_request, choices);
template <>
inline constexpr std::size_t oldest_size<bagjit_report> = offsetof(bagjit_report, unknown);
template <>
inline constexpr std::size_t oldest_size<bagjit_feature_columns> = offsetof(bagjit_feature_columns,
                                                                            pooling);

// The `struct_size` at `source`, once it is known to be plausible.
std::size_t checked_size(const void* source, std::size_t oldest, const Path& path);

// Fills `size` bytes from a struct of any release. Fields that it lacks become 0, their default;
// fields that this release lacks must be 0.
void copy_struct(void* target, std::size_t size, const void* source, std::size_t source_size,
                 const Path& path);

template <class Struct>
std::size_t size_of(const Struct* source, const Path& path) {
  if (source == nullptr) refuse_null(path);
  if constexpr (Sized<Struct>) {
    return checked_size(source, oldest_size<Struct>, path);
  } else {
    return sizeof(Struct);
  }
}

template <class Struct>
Struct load(const Struct* source, const Path& path) {
  const std::size_t size = size_of(source, path);
  if (size == sizeof(Struct)) return *source;
  Struct copy;
  copy_struct(&copy, sizeof copy, source, size, path);
  return copy;
}

// An array's stride is the caller's size of the struct, which its first element states.
template <class Struct>
Struct* element(Struct* array, std::size_t stride, std::int64_t index) {
  using Byte = std::conditional_t<std::is_const_v<Struct>, const std::byte, std::byte>;
  return reinterpret_cast<Struct*>(reinterpret_cast<Byte*>(array) + stride * index);
}

// A struct that a call fills. Making it checks the size, so that no error follows the work.
template <Sized Struct>
class Output {
 public:
  Output(Struct* target, const Path& path) : target_(target), size_(size_of(target, path)) {}

  // Writes the fields that both releases have.
  void store(Struct value) const {
    value.struct_size = size_;
    std::memcpy(target_, &value, size_ < sizeof value ? size_ : sizeof value);
  }

 private:
  Struct* target_;
  std::size_t size_;
};

}  // namespace bagjit::capi
