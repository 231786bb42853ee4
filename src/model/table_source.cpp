#include "model/table_source.hpp"

#include <algorithm>

#include "bagjit/convert.hpp"
#include "bagjit/ids.hpp"
#include "model/finite.hpp"
#include "model/hashes.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t bytes_at_once = 256 << 10;

files::Keying keying_of(const Table& table) {
  if (table.row_map) return files::Keying::row_map;
  if (table.ids != nullptr) return files::Keying::ids;
  return table.hashed ? files::Keying::hashed : files::Keying::rows;
}

std::uint64_t hash_of_row_map(const Table& table) {
  return table.row_map ? hash_bytes(0, table.row_map->data(), std::ssize(*table.row_map) * 4) : 0;
}

}  // namespace

TableSource::TableSource(const ModelTable& given, const Execution& execution)
    : given_(&given),
      execution_(execution),
      weight_(checked({"table"}, given.table.weight, Accepts::any)),
      description_{{given.name, given.saved_as.value_or(weight_.format), weight_.rows,
                    weight_.width, keying_of(given.table)},
                   given.table.scale},
      row_bytes_(bagjit::row_bytes(description_.format, weight_.width)) {
  const Table& table = given.table;
  if (const Format format = description_.format; format != weight_.format) {
    const bool packs = layout(format).quantized();
    require_format({"table"}, weight_.format, packs ? Accepts::fp32_or_16_bits : Accepts::floats);
    if (layout(format).is_fp8()) description_.scale = fp8_scale(table.weight, format, execution);
  }
  if (table.ids != nullptr) ids_ = table.ids->ids();
  description_.used_rows = std::ssize(ids_);
  if (table.row_map) description_.map_size = std::ssize(*table.row_map);
  description_.map_hash = hash_of_row_map(table);
}

bool TableSource::has_same_keys() const {
  return (table().ids == nullptr || table().ids->ids().size() == ids_.size()) &&
         hash_of_row_map(table()) == description_.map_hash;
}

std::int64_t TableSource::rows_at_once() const {
  return divide_up(bytes_at_once, std::max({weight_.row_bytes, row_bytes_, std::int64_t{8}}));
}

void TableSource::read(Piece& piece) const {
  const std::int64_t count = std::ssize(piece.rows);
  piece.ids.resize(description_.keying == files::Keying::ids ? count : 0);
  for (std::size_t i = 0; i < piece.ids.size(); ++i)
    piece.ids[i] = piece.rows[i] < std::ssize(ids_) ? ids_[piece.rows[i]] : 0;
  piece.gathered.resize(count * weight_.row_bytes);
  for (char* next = piece.gathered.data(); const std::int64_t row : piece.rows)
    next = std::copy_n(static_cast<const char*>(weight_.at(row)), weight_.row_bytes, next);
  piece.bytes = {piece.gathered.data(), piece.gathered.size()};
  if (description_.format == weight_.format) return;
  piece.converted.resize(count * row_bytes_);
  piece.bytes = {piece.converted.data(), piece.converted.size()};
  convert_rows(piece, 0, count);
}

void TableSource::convert_rows(Piece& piece, std::int64_t first, std::int64_t count) const {
  const void* const from = advance(piece.gathered.data(), first * weight_.row_bytes);
  void* const to = advance(piece.converted.data(), first * row_bytes_);
  const Format format = description_.format;
  const std::int64_t width = weight_.width;
  if (!layout(format).quantized())
    return convert({from, weight_.format, count * width}, {to, format, count * width}, execution_);
  try {
    quantize_scaled({from, weight_.format, count, width}, description_.scale,
                    {to, format, count, width}, execution_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::unrepresentable) throw;
    if (count == 1) refuse(piece, first);
    // Its message counts from the piece, so the row is found again.
    for (std::int64_t i = first; i < first + count; ++i) convert_rows(piece, i, 1);
  }
}

std::uint64_t TableSource::hash_of(const Piece& piece, std::int64_t position) const {
  const std::int64_t row = piece.rows[position];
  return hash_row(row, row < std::ssize(ids_) ? std::optional(piece.ids[position]) : std::nullopt,
                  advance(piece.bytes.data(), position * row_bytes_), row_bytes_);
}

void TableSource::require_finite(const Piece& piece) const {
  const auto position = first_not_finite(description_.format, weight_.width, piece.bytes.data(),
                                         std::ssize(piece.rows));
  if (position) refuse(piece, *position);
}

void TableSource::refuse(const Piece& piece, std::int64_t position) const {
  const void* const given = advance(piece.gathered.data(), position * weight_.row_bytes);
  refuse_row(description_.name, piece.rows[position],
             first_not_finite(weight_.format, weight_.width, given, 1)
                 ? not_finite
                 : std::string("its values are too large for ") + name(description_.format));
}

}  // namespace bagjit
