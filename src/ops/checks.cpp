#include "ops/checks.hpp"

#include <algorithm>
#include <cstdio>
#include <limits>

namespace bagjit {
namespace {

// Far past any address space, and small enough that sums of sizes cannot overflow.
constexpr std::int64_t max_bytes = std::int64_t{1} << 56;

std::uintptr_t address(const Rows& view) { return reinterpret_cast<std::uintptr_t>(view.data); }

void require_format(const Name& name, Format format, Accepts accepts) {
  const bool floats = known(format) && !layout(format).quantized();
  const char* wanted = nullptr;
  if (!known(format)) wanted = "a Format";
  if (accepts == Accepts::floats && !floats) wanted = "fp32, bf16, fp16 or fp64";
  if (accepts == Accepts::fp32_or_16_bits && (!floats || format == Format::fp64)) {
    wanted = "fp32, bf16 or fp16";
  }
  if (accepts == Accepts::quantized && floats) wanted = "a quantized format";
  if (wanted != nullptr) {
    fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s", name.text().data(),
         bagjit::name(format), wanted);
  }
}

void require_data(const Rows& view) {
  if (view.data == nullptr && view.bytes() != 0) {
    fail(ErrorCode::invalid_argument, "%s.data is null: must point to %ld bytes",
         view.name.text().data(), view.bytes());
  }
}

Rows checked_matrix(const Name& name, const Matrix& matrix, Accepts accepts, std::int64_t widest,
                    bool written) {
  require_format(name, matrix.format, accepts);
  require_range(name, "rows", matrix.rows, max_rows);
  require_range(name, "width", matrix.width, widest);
  const Layout& parts = layout(matrix.format);
  if (matrix.width * parts.bits % 8 != 0) {
    fail(ErrorCode::invalid_argument, "%s.width = %ld: must be a multiple of %d to be packed as %s",
         name.text().data(), matrix.width, 8 / parts.bits, parts.name);
  }
  const std::int64_t bytes = parts.row_bytes(matrix.width);
  std::int64_t stride = matrix.stride_bytes;
  if (stride == dense || (matrix.rows <= 1 && stride >= 0)) stride = bytes;
  if (stride < (written ? bytes : 0)) {
    fail(ErrorCode::invalid_argument, "%s.stride_bytes = %ld: must be at least %ld",
         name.text().data(), stride, written ? bytes : 0);
  }
  std::int64_t span = 0;
  if (__builtin_mul_overflow(stride, matrix.rows, &span) || span > max_bytes) {
    fail(ErrorCode::too_large, "%s.stride_bytes = %ld: %ld such rows must fit in 2^56 bytes",
         name.text().data(), stride, matrix.rows);
  }
  const Rows view{name,          const_cast<void*>(matrix.data),
                  matrix.format, matrix.rows,
                  matrix.width,  stride,
                  bytes,         written};
  require_data(view);
  return view;
}

Rows checked_vector(const Name& name, const Vector& vector, Accepts accepts, bool written) {
  require_format(name, vector.format, accepts);
  Rows view =
      checked_array(name, vector.data, vector.size, layout(vector.format).bits / 8, written);
  view.format = vector.format;
  return view;
}

}  // namespace

std::array<char, 80> Name::text() const {
  std::array<char, 80> text{};
  if (index < 0) {
    std::snprintf(text.data(), text.size(), "%s%s", head,
                  *head == 0 && *tail == '.' ? tail + 1 : tail);
  } else {
    std::snprintf(text.data(), text.size(), "%s[%ld]%s", head, index, tail);
  }
  return text;
}

Rows checked(const Name& name, const Matrix& matrix, Accepts accepts, std::int64_t widest) {
  return checked_matrix(name, matrix, accepts, widest, false);
}
Rows checked(const Name& name, const MutableMatrix& matrix, Accepts accepts, std::int64_t widest) {
  return checked_matrix(name, matrix, accepts, widest, true);
}
Rows checked(const Name& name, const Vector& vector, Accepts accepts) {
  return checked_vector(name, vector, accepts, false);
}
Rows checked(const Name& name, const MutableVector& vector, Accepts accepts) {
  return checked_vector(name, vector, accepts, true);
}

Rows checked(const Name& name, const Indices& indices) {
  if (indices.type > IndexType::int64) {
    fail(ErrorCode::invalid_argument, "%s.type = %d: must be an IndexType", name.text().data(),
         static_cast<int>(indices.type));
  }
  require_range(name, "size", indices.size, max_lookups);
  return checked_array(name, indices.data, indices.size, 1 << size_shift(integer(indices.type)),
                       false);
}

Rows checked_array(const Name& name, const void* data, std::int64_t count, int element_bytes,
                   bool written) {
  require_range(name, "size", count, max_bytes / 8);
  const std::int64_t bytes = count * element_bytes;
  const Rows view{name, const_cast<void*>(data), Format::fp32, 1, count, bytes, bytes, written};
  require_data(view);
  return view;
}

void require_range(const Name& name, const char* field, std::int64_t value, std::int64_t limit) {
  if (value >= 0 && value <= limit) return;
  fail(value < 0 ? ErrorCode::invalid_argument : ErrorCode::too_large,
       "%s.%s = %ld: must be in [0, %ld]", name.text().data(), field, value, limit);
}

void require_not_negative(const char* name, double value) {
  if (value >= 0 && value <= std::numeric_limits<float>::max()) return;
  fail(ErrorCode::invalid_argument, "%s = %g: must be finite and not negative", name, value);
}

void require_shape(const Rows& view, std::int64_t rows, std::int64_t width) {
  if (view.rows == rows && view.width == width) return;
  fail(ErrorCode::invalid_argument, "%s has shape [%ld, %ld]: must be [%ld, %ld]",
       view.name.text().data(), view.rows, view.width, rows, width);
}

void require_size(const Rows& array, std::int64_t size, const char* why) {
  if (array.width == size) return;
  fail(ErrorCode::invalid_argument, "%s.size = %ld: must be %ld, %s", array.name.text().data(),
       array.width, size, why);
}

void require_at_most(const char* what, std::int64_t count, std::int64_t limit) {
  if (count > limit)
    fail(ErrorCode::too_large, "%ld %s: a call takes at most %ld", count, what, limit);
}

void require_apart(const Rows& a, const Rows& b) {
  if (address(b) < address(a)) return require_apart(b, a);
  const std::uintptr_t gap = address(b) - address(a);
  if (gap >= static_cast<std::uintptr_t>(a.bytes()) || b.bytes() == 0) return;
  if (!a.written && !b.written) return;
  if (a.stride != 0 && (a.stride == b.stride || b.rows == 1)) {  // perhaps columns side by side
    const auto shift = static_cast<std::int64_t>(gap) % a.stride;
    if (shift >= a.row_bytes && shift + b.row_bytes <= a.stride) return;
  }
  fail(ErrorCode::invalid_argument, "%s overlaps %s: what a call writes must have its own memory",
       (a.written ? a : b).name.text().data(), (a.written ? b : a).name.text().data());
}

void require_all_apart(std::span<Rows> views) {
  std::sort(views.begin(), views.end(),
            [](const Rows& a, const Rows& b) { return address(a) < address(b); });
  for (auto a = views.begin(); a != views.end(); ++a) {
    const std::uintptr_t end = address(*a) + a->bytes();
    for (auto b = a + 1; b != views.end() && address(*b) < end; ++b) require_apart(*a, *b);
  }
}

}  // namespace bagjit
