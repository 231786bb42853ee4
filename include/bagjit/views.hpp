// Number formats, and views of the caller's arrays. No view owns memory or needs any alignment.
#pragma once

#include <concepts>
#include <cstdint>
#include <ranges>
#include <type_traits>

#include "bagjit/version.h"

namespace bagjit {

inline constexpr std::int64_t max_width = 65'536;
inline constexpr std::int64_t max_rows = 4'294'967'295;     // of one table
inline constexpr std::int64_t max_lookups = 2'147'483'647;  // of one call; bags too
inline constexpr std::int64_t max_tables = 65'536;          // of one call; features too

struct bf16 {
  std::uint16_t bits;
};
struct fp16 {
  std::uint16_t bits;
};

enum class Format : std::uint8_t {
  fp32 = 0,
  bf16 = 1,
  fp16 = 2,
  fp64 = 3,
  // Quantized rows in PyTorch's layout: the codes, then scale and bias.
  int8 = 4,
  int4 = 5,
  int2 = 6,
  // Quantized rows in FBGEMM's table-batched layout: scale and bias, then the codes.
  int8_tbe = 7,
  int4_tbe = 8,
  int2_tbe = 9,
  // Quantized rows of one-byte floats, which a scale for the whole table may multiply.
  fp8_e4m3 = 10,  // torch.float8_e4m3fn
  fp8_e5m2 = 11,  // torch.float8_e5m2
  fp8_tbe = 12,   // FBGEMM's: fp8_e4m3 with no NaN
};

enum class IndexType : std::uint8_t { int16 = 0, int32 = 1, int64 = 2 };

// The enumerator's own name, such as "bf16".
BAGJIT_API const char* name(Format format) noexcept;

// The bytes of one row, without padding. Throws if the format cannot pack that width.
BAGJIT_API std::int64_t row_bytes(Format format, std::int64_t width);

namespace detail {

constexpr Format format_of(const float* /*unused*/) { return Format::fp32; }
constexpr Format format_of(const bf16* /*unused*/) { return Format::bf16; }
constexpr Format format_of(const fp16* /*unused*/) { return Format::fp16; }
constexpr Format format_of(const double* /*unused*/) { return Format::fp64; }

template <class Pointer, class Void>
concept FloatPointer = std::convertible_to<Pointer, Void*> && requires(Pointer pointer) {
  detail::format_of(pointer);
};

template <class Range>
using DataOf = decltype(std::ranges::data(std::declval<Range&>()));

template <class Integer>
concept Index = std::signed_integral<Integer> && sizeof(Integer) >= 2 && sizeof(Integer) <= 8;

}  // namespace detail

// Contiguous integers. Converts from a vector, array or span.
struct Indices {
  const void* data = nullptr;
  IndexType type = IndexType::int64;
  std::int64_t size = 0;

  Indices() = default;
  Indices(const void* data, IndexType type, std::int64_t size)
      : data(data), type(type), size(size) {}
  template <class Range, detail::Index Integer = std::ranges::range_value_t<Range>>
  Indices(const Range& range)
      : Indices(std::ranges::data(range), static_cast<IndexType>(sizeof(Integer) / 4),
                std::ranges::ssize(range)) {}
};

// Contiguous floats. Converts from a vector, array or span. An optional one is absent when `data`
// is null.
template <class Void>
struct BasicVector {
  Void* data = nullptr;
  Format format = Format::fp32;
  std::int64_t size = 0;

  BasicVector() = default;
  BasicVector(Void* data, Format format, std::int64_t size)
      : data(data), format(format), size(size) {}
  template <class Range>
  requires detail::FloatPointer<detail::DataOf<Range>, Void> BasicVector(Range&& range)
      : BasicVector(std::ranges::data(range), detail::format_of(std::ranges::data(range)),
                    std::ranges::ssize(range)) {}
  template <std::same_as<void> Mutable>
  requires std::is_const_v<Void> BasicVector(const BasicVector<Mutable>& other)
      : BasicVector(other.data, other.format, other.size) {}
};
using Vector = BasicVector<const void>;
using MutableVector = BasicVector<void>;

// The stride of rows that follow each other with no gap.
inline constexpr std::int64_t dense = -1;

// Rows of `width` values, `stride_bytes` apart. An input may have a stride of 0.
template <class Void>
struct BasicMatrix {
  Void* data = nullptr;
  Format format = Format::fp32;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t stride_bytes = dense;

  BasicMatrix() = default;
  BasicMatrix(Void* data, Format format, std::int64_t rows, std::int64_t width,
              std::int64_t stride_bytes = dense)
      : data(data), format(format), rows(rows), width(width), stride_bytes(stride_bytes) {}
  template <detail::FloatPointer<Void> Pointer>
  BasicMatrix(Pointer data, std::int64_t rows, std::int64_t width,
              std::int64_t stride_bytes = dense)
      : BasicMatrix(data, detail::format_of(data), rows, width, stride_bytes) {}
  template <std::same_as<void> Mutable>
  requires std::is_const_v<Void> BasicMatrix(const BasicMatrix<Mutable>& other)
      : BasicMatrix(other.data, other.format, other.rows, other.width, other.stride_bytes) {}
};
using Matrix = BasicMatrix<const void>;
using MutableMatrix = BasicMatrix<void>;

}  // namespace bagjit
