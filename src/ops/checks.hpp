// Checking the caller's views at the door.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "bagjit/views.hpp"
#include "base/fail.hpp"
#include "base/integers.hpp"
#include "base/layout.hpp"

namespace bagjit {

// An argument's name, such as "tables[2].weight". It becomes text only in an error.
struct Name {
  const char* head;
  std::int64_t index = -1;
  const char* tail = "";

  [[nodiscard]] std::array<char, 80> text() const;
};

// The name of one of a call's arguments, without an index if it is the only one.
inline Name one_of(const char* one, const char* many, std::int64_t index, std::size_t count,
                   const char* tail = "") {
  return count == 1 ? Name{one, -1, tail} : Name{many, index, tail};
}

// A checked view, with its stride worked out.
struct Rows {
  Name name{""};
  void* data = nullptr;
  Format format = Format::fp32;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;
  std::int64_t row_bytes = 0;
  bool written = false;

  [[nodiscard]] void* at(std::int64_t row, std::int64_t column = 0) const {
    return advance(data, row * stride + layout(format).bytes(column));
  }
  [[nodiscard]] std::int64_t bytes() const {
    return rows == 0 || row_bytes == 0 ? 0 : (rows - 1) * stride + row_bytes;
  }
};

enum class Accepts { any, floats, fp32_or_16_bits, quantized };

// Of an output that holds many features side by side.
inline constexpr std::int64_t max_joined_width = max_width * max_tables;

Rows checked(const Name& name, const Matrix& matrix, Accepts accepts,
             std::int64_t widest = max_width);
Rows checked(const Name& name, const MutableMatrix& matrix, Accepts accepts,
             std::int64_t widest = max_width);
// An array becomes one row.
Rows checked(const Name& name, const Vector& vector, Accepts accepts);
Rows checked(const Name& name, const MutableVector& vector, Accepts accepts);
Rows checked(const Name& name, const Indices& indices);
Rows checked_array(const Name& name, const void* data, std::int64_t count, int element_bytes,
                   bool written);
template <class T>
Rows checked(const Name& name, std::span<T> array) {
  return checked_array(name, array.data(), std::ssize(array), sizeof(T), !std::is_const_v<T>);
}

void require_range(const Name& name, const char* field, std::int64_t value, std::int64_t limit);
// Also refuses NaN, and what is infinite in fp32.
void require_not_negative(const char* name, double value);
void require_shape(const Rows& view, std::int64_t rows, std::int64_t width);
void require_size(const Rows& array, std::int64_t size, const char* why);
void require_at_most(const char* what, std::int64_t count, std::int64_t limit);

// No view that is written may share a byte with another.
void require_apart(const Rows& a, const Rows& b);
void require_all_apart(std::span<Rows> views);  // reorders them

}  // namespace bagjit
