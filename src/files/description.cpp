#include "files/description.hpp"

#include <algorithm>
#include <charconv>
#include <set>

#include "files/json.hpp"
#include "files/safetensors.hpp"
#include "kernel/layout.hpp"

namespace bagjit::files {
namespace {

constexpr const char* model_key = "bagjit.model";
// Beside the description, where 0.2.0 passes over it.
constexpr const char* delta_key = "bagjit.delta_hash";
constexpr std::int64_t latest_format_version = 2;
constexpr std::int64_t most_items = 96 * max_tables;
constexpr std::int64_t max_attachment_bytes = std::int64_t{1} << 40;
// Each in its enumerators' order.
constexpr std::array pooling_names{"sum", "mean", "max", "none"};
constexpr std::array keying_names{"rows", "row_map", "hashed", "ids"};
constexpr auto format_names = [] {
  std::array<const char*, layouts.size()> names{};
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = layouts[i].name;
  return names;
}();

std::optional<std::uint64_t> from_hexadecimal(const std::string& digits) {
  std::uint64_t number = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), number, 16);
  return hexadecimal(number) == digits ? std::optional(number) : std::nullopt;
}

// Reads a JSON object's fields, and refuses any that is left over.
class Fields {
 public:
  Fields(const Json& object, std::string place) : object_(object), place_(std::move(place)) {
    if (!object.is_object()) throw FormatError(place_ + " must be a JSON object");
  }

  [[nodiscard]] bool has(const char* key) const { return object_.contains(key); }

  std::int64_t integer(const char* key, std::int64_t least, std::int64_t most) {
    const Json& value = take(key);
    const bool fits = value.is_number_integer() &&
                      (!value.is_number_unsigned() || value.get<std::int64_t>() >= 0);
    if (!fits || value.get<std::int64_t>() < least || value.get<std::int64_t>() > most)
      refuse(key, "an integer in [" + std::to_string(least) + ", " + std::to_string(most) + "]");
    return value.get<std::int64_t>();
  }

  float scale(const char* key) {
    const Json& value = take(key);
    if (!value.is_number() || !(value.get<double>() >= 0x1p-100 && value.get<double>() <= 0x1p100))
      refuse(key, "a number in [2^-100, 2^100]");
    return value.get<float>();
  }

  bool flag(const char* key) {
    const Json& value = take(key);
    if (!value.is_boolean()) refuse(key, "true or false");
    return value.get<bool>();
  }

  bool optional_flag(const char* key) { return has(key) && flag(key); }

  std::string text(const char* key) {
    const Json& value = take(key);
    if (!value.is_string()) refuse(key, "a string");
    return value.get<std::string>();
  }

  std::uint64_t hash(const char* key) {
    const std::optional<std::uint64_t> number = from_hexadecimal(text(key));
    if (!number) refuse(key, "16 hexadecimal digits");
    return *number;
  }

  template <class Enum>
  Enum choice(const char* key, std::span<const char* const> names) {
    const std::string given = text(key);
    const auto found = std::ranges::find(names, given);
    if (found == names.end())
      refuse(key, "one that this bagjit knows, not " + safetensors::quoted(given));
    return static_cast<Enum>(found - names.begin());
  }

  template <class Item>
  std::vector<Item> list(const char* key, Item (*read)(Fields&)) {
    const Json& items = take(key);
    if (!items.is_array() || items.empty() || std::ssize(items) > max_tables)
      refuse(key, "a list of 1 to " + std::to_string(max_tables));
    std::vector<Item> all;
    for (const Json& item : items) {
      Fields fields(item, place_ + "." + key + "[" + std::to_string(all.size()) + "]");
      all.push_back(read(fields));
      fields.finish();
    }
    return all;
  }

  void finish() const {
    for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
      if (std::ranges::count(taken_, key) != 0) continue;
      throw FormatError(place_ + " has the field " + safetensors::quoted(key) +
                        ", which this bagjit does not expect there");
    }
  }

 private:
  const Json& take(const char* key) {
    if (!has(key)) throw FormatError(place_ + " lacks " + key);
    taken_.push_back(key);
    return object_[key];
  }
  [[noreturn]] void refuse(const char* key, const std::string& rule) const {
    throw FormatError(place_ + "." + key + " must be " + rule);
  }

  const Json& object_;
  std::string place_;
  std::vector<const char*> taken_;
};

void fill(Json& json, const StoredTable& table) {
  json["name"] = table.name;
  json["format"] = layout(table.format).name;
  json["rows"] = table.rows;
  json["width"] = table.width;
  json["keys"] = name_of(table.keying);
  json["hash"] = hexadecimal(table.hash);
  if (layout(table.format).is_fp8()) json["scale"] = table.scale;
  if (table.keying == Keying::ids) json["used_rows"] = table.used_rows;
  if (table.only_used) json["only_used"] = true;
  if (table.default_row) json["default_row"] = true;
  if (table.keying == Keying::row_map) {
    json["map_size"] = table.map_size;
    json["map_hash"] = hexadecimal(table.map_hash);
  }
}

StoredTable read_table(Fields& fields) {
  StoredTable table{{.name = fields.text("name"),
                     .format = fields.choice<Format>("format", format_names),
                     .rows = fields.integer("rows", 0, max_rows),
                     .width = fields.integer("width", 0, max_width),
                     .keying = fields.choice<Keying>("keys", keying_names)}};
  table.hash = fields.hash("hash");
  if (layout(table.format).is_fp8()) table.scale = fields.scale("scale");
  if (table.keying == Keying::ids) {
    table.used_rows = fields.integer("used_rows", 0, table.rows);
    table.only_used = fields.optional_flag("only_used");
    table.default_row = fields.optional_flag("default_row");
  }
  if (table.keying == Keying::row_map) {
    table.map_size = fields.integer("map_size", 0, max_rows);
    table.map_hash = fields.hash("map_hash");
  }
  return table;
}

void fill(Json& json, const StoredFeature& named) {
  const Feature& feature = named.feature;
  json["name"] = named.name;
  json["table"] = feature.table;
  json["pooling"] = name_of(feature.pooling);
  json["weighted"] = feature.weighted;
  if (feature.padding_idx) json["padding_idx"] = *feature.padding_idx;
  if (named.include_last_offset) json["include_last_offset"] = true;
  if (named.sequence) json["sequence"] = true;
  if (const auto& weights = named.position_weights) {
    json["positions"] = weights->bytes / 4;
    json["positions_hash"] = hexadecimal(weights->hash);
  }
}

void fill(Json& json, const StoredAttachment& attachment) {
  json["name"] = attachment.name;
  json["bytes"] = attachment.blob.bytes;
  json["hash"] = hexadecimal(attachment.blob.hash);
}

template <class Item>
void fill(Json& list, const std::vector<Item>& items) {
  list = Json::array();
  for (const Item& item : items) fill(list.emplace_back(Json::object()), item);
}

StoredFeature read_feature(Fields& fields) {
  StoredFeature named{fields.text("name"),
                      {.table = fields.integer("table", 0, max_tables),
                       .pooling = fields.choice<Pooling>("pooling", pooling_names),
                       .weighted = fields.flag("weighted")}};
  if (fields.has("padding_idx"))
    named.feature.padding_idx = fields.integer("padding_idx", INT64_MIN, INT64_MAX);
  named.include_last_offset = fields.optional_flag("include_last_offset");
  named.sequence = fields.optional_flag("sequence");
  if (fields.has("positions")) {
    named.position_weights = {4 * fields.integer("positions", 1, max_lookups),
                              fields.hash("positions_hash")};
  }
  return named;
}

StoredAttachment read_attachment(Fields& fields) {
  return {fields.text("name"),
          {fields.integer("bytes", 0, max_attachment_bytes), fields.hash("hash")}};
}

// The earliest that can hold it, so that a model keeps its bytes from one release to the next.
std::int64_t format_version_of(const Description& description) {
  const auto is_newer = [](const StoredFeature& named) {
    return named.include_last_offset || named.sequence || named.position_weights;
  };
  const bool needs_second = std::ranges::any_of(description.features, is_newer) ||
                            std::ranges::any_of(description.tables, &StoredTable::only_used) ||
                            !description.attachments.empty();
  return needs_second ? 2 : 1;
}

// Stops at a tree that is deeper or larger than any description, before it takes much memory.
void parse(const std::string& text, JsonTree& tree) {
  std::int64_t items = 0;
  tree.parse(text, model_key, [&](int depth, Json::parse_event_t /*event*/, const Json& /*item*/) {
    if (depth > 8 || ++items > most_items)
      throw FormatError(std::string(model_key) + " is nested too deeply or has too many items");
  });
}

std::optional<std::string> fault_in(const StoredTable& table) {
  if (table.width * layout(table.format).bits % 8 != 0) return "its format cannot pack its width";
  const bool raw = table.keying == Keying::hashed || table.keying == Keying::ids;
  if (raw && table.rows == 0) return "it takes raw ids, and has no rows";
  if (table.keying == Keying::ids && table.rows > INT32_MAX) return "it has too many rows for ids";
  if (table.default_row && !table.only_used) return "its default row, the last, must have no id";
  if (table.only_used && table.used_rows == table.rows) return "it has only_used, and is full";
  return std::nullopt;
}

std::optional<std::string> fault_in(const StoredFeature& named,
                                    std::span<const StoredTable> tables) {
  const Feature& feature = named.feature;
  if (feature.table < 0 || feature.table >= std::ssize(tables)) return "there is no such table";
  if (feature.pooling > Pooling::none) return "its pooling is not a Pooling";
  if (feature.translated) return "it is translated: give its table the ids instead";
  if (feature.whole_values) return "no file holds whole_values: give it no pooling instead";
  if (named.sequence && feature.pooling != Pooling::none) return "a sequence must have no pooling";
  if (named.position_weights && feature.pooling != Pooling::sum)
    return "position weights need sum pooling";
  if (named.position_weights && named.position_weights->bytes / 4 > max_lookups)
    return "it has more position weights than a call has lookups";
  const StoredTable& table = tables[feature.table];
  if (!feature.padding_idx || table.keying > Keying::row_map) return std::nullopt;
  const std::int64_t rows = table.keying == Keying::row_map ? table.map_size : table.rows;
  if (*feature.padding_idx >= 0 && *feature.padding_idx < rows) return std::nullopt;
  return "its padding_idx is outside its table";
}

static_assert(max_name_bytes == 1024);

template <class Item, class Fault>
std::optional<std::string> first_fault(const char* kind, const std::vector<Item>& items, Fault in) {
  std::set<std::string_view> names;
  for (const Item& item : items) {
    std::optional<std::string> fault = in(item);
    if (!names.insert(item.name).second) fault = "another has the same name";
    if (std::ssize(item.name) > max_name_bytes || item.name.find('\0') != std::string::npos)
      fault = "a name has at most 1024 bytes, and none is zero";
    if (fault) return kind + safetensors::quoted(item.name) + ": " + *fault;
  }
  return std::nullopt;
}

}  // namespace

const char* name_of(Pooling pooling) { return pooling_names[static_cast<int>(pooling)]; }
const char* name_of(Keying keying) { return keying_names[static_cast<int>(keying)]; }

std::string hexadecimal(std::uint64_t number) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%016lx", number);
  return digits.data();
}

Metadata to_metadata(const Description& description) try {
  JsonTree tree;
  Json& json = tree.root;
  json["format_version"] = std::max(format_version_of(description), description.format_version);
  json["version"] = hexadecimal(description.version);
  if (description.base) json["base"] = hexadecimal(*description.base);
  fill(json["tables"], description.tables);
  fill(json["features"], description.features);
  if (!description.attachments.empty()) fill(json["attachments"], description.attachments);
  Metadata metadata{{model_key, json.dump()}};
  if (description.base) metadata[delta_key] = hexadecimal(description.delta_hash.value_or(0));
  return metadata;
} catch (const Json::type_error&) {
  throw Error(ErrorCode::invalid_argument,
              "the name of each table, feature and attachment must be UTF-8");
}

Description from_metadata(const Metadata& metadata) {
  const auto found = metadata.find(model_key);
  if (found == metadata.end()) {
    throw FormatError(std::string("it is safetensors, but its metadata lacks ") + model_key +
                      ": it was not saved as a bagjit model");
  }
  JsonTree tree;
  parse(found->second, tree);
  Fields fields(tree.root, model_key);
  const std::int64_t given = fields.integer("format_version", 1, INT64_MAX);
  if (given > latest_format_version) {
    throw FormatError("its format_version is " + std::to_string(given) +
                      ", and this bagjit reads up to " + std::to_string(latest_format_version));
  }
  Description description{fields.list("tables", read_table), fields.list("features", read_feature),
                          fields.hash("version")};
  if (fields.has("base")) description.base = fields.hash("base");
  if (fields.has("attachments"))
    description.attachments = fields.list("attachments", read_attachment);
  fields.finish();
  if (given < format_version_of(description))
    throw FormatError("it has a field that its format_version lacks");
  description.format_version = given;
  if (const auto own = metadata.find(delta_key); own != metadata.end()) {
    description.delta_hash = from_hexadecimal(own->second);
    if (!description.delta_hash) throw FormatError(own->first + " must be 16 hexadecimal digits");
  }
  return description;
}

std::optional<std::string> inconsistency(const Description& description) {
  const auto in_table = [](const StoredTable& table) { return fault_in(table); };
  const auto in_feature = [&](const StoredFeature& named) {
    return fault_in(named, description.tables);
  };
  const auto in_attachment = [](const StoredAttachment& each) -> std::optional<std::string> {
    if (each.blob.bytes > max_attachment_bytes) return "it has more than 1 TiB";
    return std::nullopt;
  };
  if (auto fault = first_fault("attachment ", description.attachments, in_attachment)) return fault;
  if (!std::ranges::is_sorted(description.attachments, {}, &StoredAttachment::name))
    return "its attachments are not in the order of their names";
  if (auto fault = first_fault("table ", description.tables, in_table)) return fault;
  return first_fault("feature ", description.features, in_feature);
}

}  // namespace bagjit::files
