// Checking the caller's views at the door.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "bagjit/views.hpp"
#include "kernel/fail.hpp"
#include "kernel/integers.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

// An argument's name, such as "tables[2].weight". It becomes text only in an error.
struct Name {
  const char* head;
  std::int64_t index = -1;
  const char* tail = "";

  [[nodiscard]] Name field(const char* name) const { return {head, index, name}; }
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
  [[nodiscard]] std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(data); }
  [[nodiscard]] std::int64_t bytes() const {
    return rows == 0 || row_bytes == 0 ? 0 : (rows - 1) * stride + row_bytes;
  }
};

enum class Accepts { any, floats, fp32_or_16_bits, quantized };

// Of an output that holds many features side by side.
inline constexpr std::int64_t max_joined_width = max_width * max_tables;

// Far past any address space, and small enough that sums of sizes cannot overflow.
inline constexpr std::int64_t max_bytes = std::int64_t{1} << 56;

// A one-bag call is mostly checks, so they are inline and only their complaints are not.
namespace refuse {
[[noreturn]] void range(Name name, const char* field, std::int64_t value, std::int64_t limit);
[[noreturn]] void format(Name name, Format format, Accepts accepts);
[[noreturn]] void index_type(Name name, IndexType type);
[[noreturn]] void packing(Name name, Format format, std::int64_t width);
[[noreturn]] void stride(Name name, std::int64_t stride, std::int64_t least, std::int64_t rows);
[[noreturn]] void null(Name name);
[[noreturn]] void scale(Name name, Format format, float scale);
}  // namespace refuse

inline void require_range(const Name& name, const char* field, std::int64_t value,
                          std::int64_t limit) {
  if (value < 0 || value > limit) refuse::range(name, field, value, limit);
}

inline void require_format(const Name& name, Format format, Accepts accepts) {
  if (!known(format)) refuse::format(name, format, Accepts::any);
  const bool wrong_kind = layout(format).quantized() != (accepts == Accepts::quantized);
  if ((accepts != Accepts::any && wrong_kind) ||
      (accepts == Accepts::fp32_or_16_bits && format == Format::fp64)) {
    refuse::format(name, format, accepts);
  }
}

template <class Void>
[[gnu::always_inline]] inline Rows checked(const Name& name, const BasicMatrix<Void>& matrix,
                                           Accepts accepts, std::int64_t widest = max_width) {
  constexpr bool written = !std::is_const_v<Void>;
  require_format(name, matrix.format, accepts);
  require_range(name, "rows", matrix.rows, max_rows);
  require_range(name, "width", matrix.width, widest);
  const Layout& parts = layout(matrix.format);
  if (matrix.width * parts.bits % 8 != 0) refuse::packing(name, matrix.format, matrix.width);
  const std::int64_t bytes = parts.row_bytes(matrix.width);
  std::int64_t stride = matrix.stride_bytes;
  if (stride == dense || (matrix.rows <= 1 && stride >= 0)) stride = bytes;
  const std::int64_t least = !written && stride == 0 ? 0 : bytes;  // an input may repeat one row
  std::int64_t span = 0;
  if (stride < least || __builtin_mul_overflow(stride, matrix.rows, &span) || span > max_bytes) {
    refuse::stride(name, stride, least, matrix.rows);
  }
  if (matrix.data == nullptr && matrix.rows != 0 && bytes != 0) refuse::null(name);
  return {name,          const_cast<void*>(matrix.data),
          matrix.format, matrix.rows,
          matrix.width,  stride,
          bytes,         written};
}

// An array becomes one row.
[[gnu::always_inline]] inline Rows checked_array(const Name& name, const void* data,
                                                 std::int64_t count, int element_bytes,
                                                 bool written, Format format = Format::fp32) {
  require_range(name, "size", count, max_bytes / 8);
  if (data == nullptr && count != 0) refuse::null(name);
  const std::int64_t bytes = count * element_bytes;
  return {name, const_cast<void*>(data), format, 1, count, bytes, bytes, written};
}

template <class Void>
Rows checked(const Name& name, const BasicVector<Void>& vector, Accepts accepts) {
  require_format(name, vector.format, accepts);
  return checked_array(name, vector.data, vector.size, layout(vector.format).bits / 8,
                       !std::is_const_v<Void>, vector.format);
}

[[gnu::always_inline]] inline Rows checked(const Name& name, const Indices& indices) {
  if (indices.type > IndexType::int64) refuse::index_type(name, indices.type);
  require_range(name, "size", indices.size, max_lookups);
  return checked_array(name, indices.data, indices.size, 1 << size_shift(integer(indices.type)),
                       false);
}

template <class T>
Rows checked(const Name& name, std::span<T> array) {
  return checked_array(name, array.data(), std::ssize(array), sizeof(T), !std::is_const_v<T>);
}

inline void require_at_most(const char* what, std::int64_t count, std::int64_t limit) {
  if (count > limit)
    fail(ErrorCode::too_large, "%ld %s: a call takes at most %ld", count, what, limit);
}

inline constexpr float largest_scale = 0x1p100F;

// What a kernel multiplies by. Any scale but 1 needs an FP8 format.
inline float checked_scale(const Name& name, Format format, float scale) {
  const bool is_fp8 = layout(format).is_fp8();
  if (is_fp8 ? !(scale >= 1 / largest_scale && scale <= largest_scale) : scale != 1)
    refuse::scale(name, format, scale);
  return is_fp8 ? scale * layout(format).fp8.unit() : 1;
}

// Also refuses NaN, and what is infinite in fp32.
void require_not_negative(const char* name, double value);
void require_shape(const Rows& view, std::int64_t rows, std::int64_t width);
void require_size(const Rows& array, std::int64_t size, const char* why);

// No view that is written may share a byte with another.
[[gnu::cold]] void require_interleaved(Rows first,
                                       Rows second);  // copies, made only if it is called
[[gnu::always_inline]] inline void require_apart(const Rows& a, const Rows& b) {
  if (b.address() - a.address() < static_cast<std::uintptr_t>(a.bytes())) require_interleaved(a, b);
  if (a.address() - b.address() < static_cast<std::uintptr_t>(b.bytes())) require_interleaved(b, a);
}
void require_all_apart(std::span<Rows> views);  // reorders them

// Rules out most of what many batches read, so that `require_all_apart` need not sort it.
class WrittenViews {
 public:
  explicit WrittenViews(std::span<Rows> views);  // reorders them, and refers to them
  [[nodiscard]] bool may_touch(const Rows& view) const;

 private:
  std::span<const Rows> views_;
  std::int64_t longest_ = 0;
};

}  // namespace bagjit
