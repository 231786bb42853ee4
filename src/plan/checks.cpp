#include "plan/checks.hpp"

#include <cstdio>
#include <limits>

namespace bagjit {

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

void refuse::range(Name name, const char* field, std::int64_t value, std::int64_t limit) {
  fail(value < 0 ? ErrorCode::invalid_argument : ErrorCode::too_large,
       "%s.%s = %ld: must be in [0, %ld]", name.text().data(), field, value, limit);
}

void refuse::format(Name name, Format format, Accepts accepts) {
  constexpr std::array wanted{"a Format", "fp32, bf16, fp16 or fp64", "fp32, bf16 or fp16",
                              "a quantized format"};
  fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s", name.text().data(),
       bagjit::name(format), wanted[static_cast<int>(accepts)]);
}

void refuse::index_type(Name name, IndexType type) {
  fail(ErrorCode::invalid_argument, "%s.type = %d: must be an IndexType", name.text().data(),
       static_cast<int>(type));
}

void refuse::packing(Name name, Format format, std::int64_t width) {
  fail(ErrorCode::invalid_argument, "%s.width = %ld: must be a multiple of %d to be packed as %s",
       name.text().data(), width, 8 / layout(format).bits, bagjit::name(format));
}

void refuse::stride(Name name, std::int64_t stride, std::int64_t least, std::int64_t rows) {
  if (stride < least) {
    fail(ErrorCode::invalid_argument,
         "%s.stride_bytes = %ld: must be at least %ld, the size of a row. It counts bytes, not "
         "values",
         name.text().data(), stride, least);
  }
  fail(ErrorCode::too_large, "%s.stride_bytes = %ld: %ld such rows must fit in 2^56 bytes",
       name.text().data(), stride, rows);
}

void refuse::null(Name name) {
  fail(ErrorCode::invalid_argument, "%s.data is null: must point to its values",
       name.text().data());
}

void refuse::scale(Name name, Format format, float scale) {
  fail(ErrorCode::invalid_argument, "%s = %g: must be %s for %s",
       name.field(".scale").text().data(), scale,
       layout(format).is_fp8() ? "in [2^-100, 2^100]" : "1", bagjit::name(format));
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

// `second` starts within `first`, which is fine for columns side by side.
void require_interleaved(Rows first, Rows second) {
  if (second.bytes() == 0 || (!first.written && !second.written)) return;
  if (first.stride != 0 && (first.stride == second.stride || second.rows == 1)) {
    const auto shift = static_cast<std::int64_t>(second.address() - first.address()) % first.stride;
    if (shift >= first.row_bytes && shift + second.row_bytes <= first.stride) return;
  }
  fail(ErrorCode::invalid_argument, "%s overlaps %s: what a call writes must have its own memory",
       (first.written ? first : second).name.text().data(),
       (first.written ? second : first).name.text().data());
}

}  // namespace bagjit
