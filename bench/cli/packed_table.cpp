#include "packed_table.hpp"

#include <algorithm>
#include <optional>

namespace bagjit::cli {
namespace {

// Prefixed, since PyTorch's own files use "format" for something else.
constexpr const char* version_key = "bagjit.version";
constexpr const char* format_key = "bagjit.format";
constexpr const char* width_key = "bagjit.width";
constexpr const char* version = "1";

std::optional<std::string> metadata(const Source& source, const std::string& key) {
  const auto found = source.file().metadata.find(key);
  if (found == source.file().metadata.end()) return std::nullopt;
  return found->second;
}

Format read_format(const Source& source) {
  const std::optional<Format> asked = source.settings().format;
  const auto saved = metadata(source, format_key);
  if (!saved) {
    if (!asked) source.fail("weight is uint8, so it is packed: name its layout with --format");
    return *asked;
  }
  for (const Format format : packed_formats) {
    if (*saved != name(format)) continue;
    if (asked.value_or(format) != format) {
      source.fail("weight was saved as " + *saved + ", which contradicts --format");
    }
    return format;
  }
  source.fail(std::string("the metadata's ") + format_key + " is not a known layout");
}

std::int64_t read_width(const Source& source, Format format, std::int64_t stored_bytes) {
  if (const auto saved = metadata(source, width_key)) {
    const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
    if (saved->empty() || saved->size() > 9 || !std::ranges::all_of(*saved, is_digit)) {
      source.fail(std::string("the metadata's ") + width_key + " is not a width");
    }
    return std::stoll(*saved);
  }
  if (source.settings().width) return *source.settings().width;
  const std::int64_t bits = row_bytes(format, 16) - row_bytes(format, 8);
  const std::int64_t scale_and_bias = row_bytes(format, 8) - bits;
  return std::clamp<std::int64_t>(stored_bytes - scale_and_bias, 0, max_width + 1) * 8 / bits;
}

// Without metadata, as PyTorch saves it, --format names the layout and the rows' size gives the
// width.
Array read_packed_table(const Source& source) {
  if (metadata(source, version_key).value_or(version) != version) {
    source.fail(std::string("the metadata's ") + version_key + " is not " + version +
                ", the only one that this release reads");
  }
  if (source.settings().dtype) source.fail("weight is packed, so --dtype does not apply");
  const Shape& shape = source.tensor("weight").shape;
  if (shape.size() != 2) {
    source.fail("weight has shape " + to_text(shape) + ": must be [rows, bytes of a row]");
  }
  const Format format = read_format(source);
  const std::int64_t width = read_width(source, format, shape[1]);
  const std::int64_t needed = row_bytes(format, width);
  // Only the table-batched layouts pad their rows.
  if (shape[1] < needed ||
      (shape[1] > needed && !std::string_view(name(format)).ends_with("_tbe"))) {
    source.fail("weight has rows of " + std::to_string(shape[1]) + " bytes, but " + name(format) +
                " at width " + std::to_string(width) + " takes " + std::to_string(needed));
  }
  return source.bytes_as("weight", format, width);
}

}  // namespace

std::map<std::string, std::string> packed_metadata(const Array& table) {
  return {{version_key, version},
          {format_key, name(table.format())},
          {width_key, std::to_string(table.width())}};
}

bool has_packed_table(const Source& source) {
  return source.has("weight") && source.tensor("weight").dtype == "U8";
}

Array read_pooled_table(const Source& source) {
  if (has_packed_table(source)) return read_packed_table(source);
  const Settings& settings = source.settings();
  const safetensors::Tensor& weight = source.tensor("weight");
  const std::optional<Format> fp8 = fp8_format(weight);
  if (!fp8 || weight.shape.size() != 2 || settings.dtype || settings.format.value_or(*fp8) != *fp8)
    return source.table("weight");
  source.require_width("weight");
  return source.bytes_as("weight", *fp8, weight.shape[1]);
}

}  // namespace bagjit::cli
