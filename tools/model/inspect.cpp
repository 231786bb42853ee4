// inspect: what a file's header says, as text or as JSON.
#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <iostream>

#include "commands.hpp"
#include "model/hashes.hpp"
#include "model/stored_model.hpp"

namespace bagjit::tool {
namespace {

// Its value is JSON.
struct Field {
  const char* name;
  std::string value;
};
using Record = std::vector<Field>;

std::string json_text(const std::string& text) { return safetensors::json_string(text); }
std::string json_flag(bool flag) { return flag ? "true" : "false"; }

std::int64_t bytes_of_tensor(const OpenedFile& file, const std::string& name) {
  const auto found = file.tensors.find(name);
  return found == file.tensors.end() ? 0 : std::ssize(found->second.data);
}

Record record_of(const files::StoredTable& table, const OpenedFile& file) {
  std::int64_t bytes = 0;
  for (const char* part : {"weight", "ids", "rows", "row_map"})
    bytes += bytes_of_tensor(file, table.tensor(part));
  const std::int64_t stored =
      file.description.base ? bytes_of_tensor(file, table.tensor("rows")) / 8 : table.stored_rows();
  const bool has_ids = table.keying == files::Keying::ids;
  return {{"name", json_text(table.name)},
          {"format", json_text(name(table.format))},
          {"keys", json_text(files::name_of(table.keying))},
          {"rows", std::to_string(table.rows)},
          {"width", std::to_string(table.width)},
          {"ids", has_ids ? std::to_string(table.used_rows) : "null"},
          {"default_row", has_ids ? json_flag(table.default_row) : "null"},
          {"rows_in_file", std::to_string(stored)},
          {"bytes_in_file", std::to_string(bytes)}};
}

Record record_of(const files::StoredFeature& named, const OpenedFile& file) {
  const Feature& feature = named.feature;
  const auto& positions = named.position_weights;
  return {{"name", json_text(named.name)},
          {"table", json_text(file.description.tables[feature.table].name)},
          {"pooling", json_text(files::name_of(feature.pooling))},
          {"sequence", json_flag(named.sequence)},
          {"weighted",
           json_flag(feature.weighted && !named.sequence &&
                     (feature.pooling == Pooling::sum || feature.pooling == Pooling::none))},
          {"position_weights", positions ? std::to_string(positions->bytes / 4) : "null"},
          {"padding_idx", feature.padding_idx ? std::to_string(*feature.padding_idx) : "null"}};
}

Record record_of(const files::StoredAttachment& attachment, const OpenedFile& file) {
  return {{"name", json_text(attachment.name)},
          {"bytes", std::to_string(attachment.blob.bytes)},
          {"hash", json_text(files::hexadecimal(attachment.blob.hash))},
          {"in_file", json_flag(file.tensors.contains(attachment.tensor()))}};
}

template <class Item>
std::vector<Record> records_of(const std::vector<Item>& items, const OpenedFile& file) {
  std::vector<Record> all;
  for (const Item& item : items) all.push_back(record_of(item, file));
  return all;
}

void print_fields(const Record& record, const char* between) {
  for (const char* before = ""; const auto& [name, value] : record)
    std::cout << std::exchange(before, between) << '"' << name << "\": " << value;
}

void print_json_list(const char* title, const std::vector<Record>& records) {
  std::cout << ",\n  \"" << title << "\": [";
  for (const char* before = "\n    {"; const Record& record : records) {
    std::cout << std::exchange(before, ",\n    {");
    print_fields(record, ", ");
    std::cout << '}';
  }
  std::cout << (records.empty() ? "]" : "\n  ]");
}

// A text keeps its quotes where it would be misread without them.
std::string for_people(const std::string& value) {
  if (value == "null") return "-";
  const bool is_plain = value.size() > 2 && value.find_first_of("\\ ") == std::string::npos;
  return value[0] == '"' && is_plain ? value.substr(1, value.size() - 2) : value;
}

void print_text_list(const char* title, const std::vector<Record>& records) {
  if (records.empty()) return;
  std::vector<Words> lines(1);
  for (const Field& field : records[0]) lines[0].emplace_back(field.name);
  for (const Record& record : records) {
    Words& line = lines.emplace_back();
    for (const Field& field : record) line.push_back(for_people(field.value));
  }
  std::vector<std::size_t> widths(lines[0].size());
  for (const Words& line : lines) {
    for (std::size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::cout << '\n' << title << ":\n";
  for (const Words& line : lines) {
    for (std::size_t i = 0, gap = 2; i < line.size(); gap = widths[i] - line[i].size() + 2, ++i)
      std::cout << std::string(gap, ' ') << line[i];
    std::cout << '\n';
  }
}

}  // namespace

void inspect(const CommandLine& given) {
  if (given.files.size() != 1) throw UsageError("inspect takes one file");
  const std::string& path = given.files[0];
  const OpenedFile file = files::about_file("", path, [&] {
    OpenedFile mapped(safetensors::OpenFile(path).map());
    require_own_version(mapped.description);
    return mapped;
  });
  const files::Description& description = file.description;
  const Record head{
      {"kind", json_text(description.base ? "delta" : "model")},
      {"version", json_text(files::hexadecimal(description.version))},
      {"base", description.base ? json_text(files::hexadecimal(*description.base)) : "null"},
      {"format_version", std::to_string(description.format_version)},
      {"bytes", std::to_string(std::filesystem::file_size(path))}};
  const bool is_json = !given.json.empty();
  if (is_json) {
    std::cout << "{\n  ";
    print_fields(head, ",\n  ");
  } else {
    for (const auto& [name, value] : head) std::cout << name << ": " << for_people(value) << '\n';
  }
  const auto print = is_json ? print_json_list : print_text_list;
  print("tables", records_of(description.tables, file));
  print("features", records_of(description.features, file));
  print("attachments", records_of(description.attachments, file));
  if (is_json) std::cout << "\n}\n";
}

}  // namespace bagjit::tool
