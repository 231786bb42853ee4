#include "model/table_source.hpp"

#include <algorithm>

#include "bagjit/convert.hpp"
#include "bagjit/ids.hpp"
#include "files/safetensors.hpp"
#include "model/hashes.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t bytes_at_once = 256 << 10;

files::Keying keying_of(const Table& table) {
  if (table.row_map) return files::Keying::row_map;
  if (table.ids != nullptr) return files::Keying::ids;
  return table.hashed ? files::Keying::hashed : files::Keying::rows;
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
  if (table.row_map) {
    description_.map_size = std::ssize(*table.row_map);
    description_.map_hash = hash_bytes(0, table.row_map->data(), description_.map_size * 4);
  }
}

std::int64_t TableSource::rows_at_once() const {
  return divide_up(bytes_at_once, std::max({weight_.row_bytes, row_bytes_, std::int64_t{8}}));
}

// A copy even where none is needed, so that a row's hash is that of the bytes that are written.
std::string_view TableSource::read(std::span<const std::int64_t> rows, Buffers& buffers) const {
  const std::int64_t count = std::ssize(rows);
  const std::int64_t width = weight_.width;
  auto& [gathered, converted] = buffers;
  gathered.resize(count * weight_.row_bytes);
  for (char* next = gathered.data(); const std::int64_t row : rows)
    next = std::copy_n(static_cast<const char*>(weight_.at(row)), weight_.row_bytes, next);
  const Format format = description_.format;
  if (format == weight_.format) return {gathered.data(), gathered.size()};

  converted.resize(count * row_bytes_);
  if (!layout(format).quantized()) {
    convert({gathered.data(), weight_.format, count * width},
            {converted.data(), format, count * width}, execution_);
    return {converted.data(), converted.size()};
  }
  try {
    quantize_scaled({gathered.data(), weight_.format, count, width}, description_.scale,
                    {converted.data(), format, count, width}, execution_);
  } catch (const Error& error) {
    throw Error(error.code(), "table " + safetensors::quoted(given_->name) +
                                  ", counting from row " + std::to_string(rows[0]) + ": " +
                                  error.what());
  }
  return {converted.data(), converted.size()};
}

}  // namespace bagjit
