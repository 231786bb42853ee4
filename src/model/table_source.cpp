#include "model/table_source.hpp"

#include <algorithm>

#include "bagjit/convert.hpp"
#include "bagjit/ids.hpp"
#include "files/safetensors.hpp"
#include "ids/id_index.hpp"
#include "model/callers_code.hpp"
#include "model/finite.hpp"
#include "model/hashes.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t bytes_at_once = 256 << 10;
constexpr std::int64_t window_bytes = 4 << 20;

files::Keying keying_of(const ModelTable& given) {
  const Table& table = given.table;
  if (table.row_map) return files::Keying::row_map;
  if (table.ids != nullptr || given.ids) return files::Keying::ids;
  return table.hashed ? files::Keying::hashed : files::Keying::rows;
}

std::uint64_t hash_of_row_map(const Table& table) {
  return table.row_map ? hash_bytes(0, table.row_map->data(), std::ssize(*table.row_map) * 4) : 0;
}

[[noreturn]] void refuse_source(const ModelTable& given, const std::string& problem) {
  throw Error(ErrorCode::invalid_argument,
              "table " + safetensors::quoted(given.name) + ": " + problem);
}

// Of either sign. A float's last byte holds its sign.
bool is_all_zeros(const Rows& rows) {
  const std::int64_t size = layout(rows.format).bytes(1);
  for (std::int64_t row = 0; row < rows.rows; ++row) {
    const auto* const bytes = static_cast<const unsigned char*>(rows.at(row));
    for (std::int64_t i = 0; i < rows.row_bytes; ++i) {
      if ((bytes[i] & (i % size == size - 1 ? 0x7f : 0xff)) != 0) return false;
    }
  }
  return true;
}

}  // namespace

Table TableSource::checkable(const ModelTable& given) {
  Table table = given.table;
  if (given.read_rows != nullptr) {
    if (table.weight.data != nullptr) refuse_source(given, "it has both data and read_rows");
    table.weight.data = &given;  // never read
    table.weight.stride_bytes = dense;
  }
  if (given.ids) {
    if (table.ids != nullptr || table.hashed || table.row_map)
      refuse_source(given, "it has a list of ids, so must have no other keys");
    table.default_row = false;
  }
  return table;
}

TableSource::TableSource(const ModelTable& given, Window& window, const Execution& execution,
                         bool unused_rows)
    : given_(&given),
      window_(&window),
      execution_(execution),
      weight_(checked({"table"}, checkable(given).weight, Accepts::any)),
      description_{{given.name, given.saved_as.value_or(weight_.format), weight_.rows,
                    weight_.width, keying_of(given)},
                   given.table.scale},
      row_bytes_(bagjit::row_bytes(description_.format, weight_.width)) {
  const Table& table = given.table;
  if (description_.keying == files::Keying::ids) take_ids(unused_rows);
  if (const Format format = description_.format; format != weight_.format) {
    const bool packs = layout(format).quantized();
    require_format({"table"}, weight_.format, packs ? Accepts::fp32_or_16_bits : Accepts::floats);
    if (layout(format).is_fp8()) description_.scale = scale_for_fp8();
  }
  if (table.row_map) description_.map_size = std::ssize(*table.row_map);
  description_.map_hash = hash_of_row_map(table);
}

void TableSource::take_ids(bool unused_rows) {
  ids_ = given_->ids ? *given_->ids : table().ids->ids();
  description_.used_rows = std::ssize(ids_);
  description_.only_used = !unused_rows && description_.used_rows < weight_.rows;
  description_.default_row = table().default_row;
  if (description_.default_row && description_.used_rows == weight_.rows)
    refuse_source(*given_, "its default row, the last, must have no id");
  if (!given_->ids) return;
  require_at_most("ids", checked({"ids"}, ids_).width, max_capacity);
  if (description_.used_rows > weight_.rows) refuse_source(*given_, "it has more ids than rows");
  IdIndex seen(description_.used_rows);
  for (std::size_t i = 0; i < ids_.size(); ++i) {
    if (i + 16 < ids_.size()) seen.prefetch(ids_[i + 16]);
    if (seen.find(ids_[i]) >= 0)
      refuse_source(*given_, "id " + std::to_string(ids_[i]) + " is listed twice");
    seen.insert(ids_[i], 0);
  }
}

Matrix TableSource::rows_from(std::int64_t first) const {
  const std::int64_t stored = std::max<std::int64_t>(description_.leading_rows() - first, 1);
  if (!is_streamed())
    return {weight_.at(first), weight_.format, stored, weight_.width, weight_.stride};
  Window& window = *window_;
  const std::int64_t size = weight_.row_bytes;
  if (window.table != given_ || first < window.first || first >= window.first + window.count) {
    window.table = given_;
    window.first = first;
    window.count = std::min(stored, divide_up(window_bytes, std::max<std::int64_t>(size, 1)));
    window.bytes.resize(window.count * size);
    run_callers_code([&] {
      given_->read_rows(first, {window.bytes.data(), weight_.format, window.count, weight_.width});
    });
  }
  const std::int64_t skipped = first - window.first;
  return {window.bytes.data() + skipped * size, weight_.format, window.count - skipped,
          weight_.width, size};
}

// The largest that any part needs. Zeros need none, although `fp8_scale` gives them 1.
float TableSource::scale_for_fp8() const {
  float scale = 0;
  for (std::int64_t position = 0; position < description_.stored_rows();) {
    const Matrix rows = rows_from(description_.row_at(position));
    if (!is_all_zeros(checked({"table"}, rows, Accepts::any)))
      scale = std::max(scale, fp8_scale(rows, description_.format, execution_));
    position += rows.rows;
  }
  return scale == 0 ? 1 : scale;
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
  for (char* next = piece.gathered.data(); const std::int64_t row : piece.rows) {
    const void* const from = is_streamed() ? rows_from(row).data : weight_.at(row);
    next = std::copy_n(static_cast<const char*>(from), weight_.row_bytes, next);
  }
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
