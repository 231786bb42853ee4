// Reading the caller's arrays, which may lie at any address.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "bagjit/views.hpp"

namespace bagjit {

// The element type of an array of indices, offsets or rows. An address is a row's own, and needs no
// check.
enum class Integer : std::uint8_t { absent, int16, int32, int64, uint32, address };

constexpr Integer integer(IndexType type) {
  return static_cast<Integer>(static_cast<int>(type) + 1);
}

// log2 of the element's size.
constexpr int size_shift(Integer type) {
  return static_cast<int>(type) - (type >= Integer::uint32 ? 2 : 0);
}

// Through an integer, since a kernel's base pointer may lie before its array or be null.
template <class Void>
Void* advance(Void* pointer, std::int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<Void*>(reinterpret_cast<std::uintptr_t>(pointer) + bytes);
}

template <class T>
T read(const void* array, std::int64_t position) {
  T value;
  std::memcpy(&value, advance(array, position * std::int64_t{sizeof(T)}), sizeof(T));
  return value;
}

template <class T>
void write(void* array, std::int64_t position, T value) {
  std::memcpy(advance(array, position * std::int64_t{sizeof(T)}), &value, sizeof(T));
}

// An absent array holds its own positions.
inline std::int64_t read(Integer type, const void* array, std::int64_t position) {
  switch (type) {
    case Integer::int16:
      return read<std::int16_t>(array, position);
    case Integer::int32:
      return read<std::int32_t>(array, position);
    case Integer::int64:
      return read<std::int64_t>(array, position);
    case Integer::uint32:
      return read<std::uint32_t>(array, position);
    default:
      return position;
  }
}

inline std::int64_t read(const Indices& indices, std::int64_t position) {
  return read(integer(indices.type), indices.data, position);
}

// Calls body(T{}), where T is the type of an index.
template <class Body>
[[gnu::always_inline]] inline auto with_index_type(IndexType type, Body body) {
  if (type == IndexType::int64) return body(std::int64_t{});
  if (type == IndexType::int32) return body(std::int32_t{});
  return body(std::int16_t{});
}

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

}  // namespace bagjit
