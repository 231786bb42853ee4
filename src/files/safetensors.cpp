#include "files/safetensors.hpp"

#include <algorithm>
#include <cstring>
#include <optional>
#include <tuple>
#include <utility>

#include "files/json.hpp"
#include "files/replace_file.hpp"

namespace bagjit::safetensors {
namespace {

using files::Json;
using Event = Json::parse_event_t;
using std::to_string;

constexpr const char* metadata_key = "__metadata__";
constexpr int max_entry_items = 256;

[[noreturn]] void fail(const std::string& name, const std::string& problem) {
  throw FormatError("tensor " + safetensors::quoted(name) + ": " + problem);
}

std::vector<std::int64_t> read_sizes(const std::string& name, const Json& entry,
                                     const std::string& field) {
  const auto is_size = [](const Json& value) {
    return value.is_number_unsigned() && std::in_range<std::int64_t>(value.get<std::uint64_t>());
  };
  const auto list = entry.find(field);
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    fail(name, field + " must be a list of integers in [0, 2^63)");
  }
  return list->get<std::vector<std::int64_t>>();
}

void check_size(const std::string& name, const Tensor& tensor) {
  const std::size_t element = element_bytes(tensor.dtype);
  // Zeros are left out, so that no product of some of the extents can overflow either.
  auto bound = static_cast<std::int64_t>(std::max<std::size_t>(element, 1));
  for (const std::int64_t extent : tensor.shape) {
    if (extent != 0 && __builtin_mul_overflow(bound, extent, &bound)) {
      fail(name, "its shape is too large: the size overflows 63 bits");
    }
  }
  const std::size_t needed = static_cast<std::size_t>(tensor.elements()) * element;
  if (element != 0 && needed != tensor.data.size()) {
    fail(name, "its shape and dtype need " + to_string(needed) + " bytes, but data_offsets give " +
                   to_string(tensor.data.size()));
  }
}

Tensor read_tensor(const std::string& name, const Json& entry, std::span<const std::byte> data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string()) fail(name, "dtype must be a string");
  const auto range = read_sizes(name, entry, "data_offsets");
  if (range.size() != 2 || range[0] > range[1]) {
    fail(name, "data_offsets must be a start and an end, in that order");
  }
  if (range[1] > std::ssize(data)) {
    fail(name, "it ends at byte " + to_string(range[1]) + " of the data, but there are only " +
                   to_string(data.size()) + ": the file is truncated");
  }
  Tensor tensor{dtype->get<std::string>(), read_sizes(name, entry, "shape"),
                data.first(range[1]).subspan(range[0])};
  check_size(name, tensor);
  return tensor;
}

// Takes each entry as the JSON parser finishes it and then drops it, so that a hostile header
// cannot build a deep or a large tree.
class HeaderReader {
 public:
  // Without the data, it takes only the metadata.
  HeaderReader(std::optional<std::span<const std::byte>> data, Json& root, Contents& contents)
      : data_(data), root_(&root), contents_(&contents) {}

  void operator()(int depth, Event event, const Json& parsed) {
    if (depth == 0) {
      if (event != Event::object_start && event != Event::object_end) {
        throw FormatError("the header must be a JSON object");
      }
    } else if (depth > 1) {
      if (event == Event::object_start || (event == Event::array_start && depth > 2)) {
        fail(name_, "its entry is nested too deeply");
      }
      if (name_ != metadata_key && ++items_ > max_entry_items) fail(name_, "its entry is too long");
    } else if (event == Event::key) {
      name_ = parsed.get<std::string>();
      items_ = 0;
    } else if (event == Event::object_end) {
      take(parsed);
      files::dismantle(*root_);
    } else if (event != Event::object_start && !(name_ == metadata_key && parsed.is_null())) {
      fail(name_, "its entry must be a JSON object");
    }
  }

 private:
  void take(const Json& entry) {
    if (name_ == metadata_key) {
      for (const auto& [key, value] : entry.get_ref<const Json::object_t&>()) {
        contents_->metadata[key] = value.is_string() ? value.get<std::string>() : value.dump();
      }
    } else if (data_ &&
               !contents_->tensors.emplace(name_, read_tensor(name_, entry, *data_)).second) {
      fail(name_, "it is listed twice");
    }
  }

  std::optional<std::span<const std::byte>> data_;
  Json* root_;
  Contents* contents_;
  std::string name_;
  int items_ = 0;
};

// The format has every byte of the data belong to exactly one tensor.
void check_coverage(const Contents& contents, std::span<const std::byte> data) {
  std::vector<std::tuple<std::size_t, std::size_t, const std::string*>> ranges;
  ranges.reserve(contents.tensors.size());
  for (const auto& [name, tensor] : contents.tensors) {
    if (tensor.data.empty()) continue;
    ranges.emplace_back(tensor.data.data() - data.data(), tensor.data.size(), &name);
  }
  std::sort(ranges.begin(), ranges.end());
  std::size_t end = 0;
  for (const auto& [start, size, name] : ranges) {
    if (start < end) fail(*name, "its bytes overlap another tensor's");
    if (start > end) fail(*name, "the bytes before it belong to no tensor");
    end += size;
  }
  if (end != data.size()) {
    throw FormatError("the last " + to_string(data.size() - end) + " bytes belong to no tensor");
  }
}

}  // namespace

std::int64_t Tensor::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return count;
}

std::size_t element_bytes(const std::string& dtype) {
  if (dtype == "U8" || dtype == "I8" || dtype == "F8_E4M3" || dtype == "F8_E5M2") return 1;
  if (dtype == "U16" || dtype == "I16" || dtype == "F16" || dtype == "BF16") return 2;
  if (dtype == "U32" || dtype == "I32" || dtype == "F32") return 4;
  if (dtype == "U64" || dtype == "I64" || dtype == "F64") return 8;
  return 0;
}

std::size_t header_length(const void* start, std::size_t file_size) {
  if (file_size < length_bytes) {
    throw FormatError("the file is empty or truncated: it has " + to_string(file_size) +
                      " bytes, and the header's length alone takes 8");
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start, length_bytes);
  const std::string claim = "the header claims " + to_string(length) + " bytes, ";
  if (length > max_header_bytes) {
    throw FormatError(claim + "past the limit of " + to_string(max_header_bytes) +
                      ": the file is damaged or is not safetensors (torch.save and numpy.save "
                      "write other formats)");
  }
  if (length > file_size - length_bytes) {
    throw FormatError(claim + "but only " + to_string(file_size - length_bytes) +
                      " follow: the file is truncated");
  }
  return length;
}

std::map<std::string, std::string> metadata_in(std::string_view header) {
  Contents contents;
  files::JsonTree tree;
  tree.parse(header, "the header", HeaderReader(std::nullopt, tree.root, contents));
  return std::move(contents.metadata);
}

Contents parse(std::span<const std::byte> file) {
  const std::size_t length = header_length(file.data(), file.size());
  const auto* header = reinterpret_cast<const char*>(file.data()) + length_bytes;
  const auto data = file.subspan(length_bytes + length);
  Contents contents;
  files::JsonTree tree;
  tree.parse({header, length}, "the header", HeaderReader(data, tree.root, contents));
  check_coverage(contents, data);
  return contents;
}

std::string json_string(const std::string& text) {
  return Json(text).dump(-1, ' ', true, Json::error_handler_t::replace);
}

std::string quoted(const std::string& name) {
  return json_string(name.substr(0, 100)).substr(0, 102);
}

std::string header_for(std::span<const Entry> entries,
                       const std::map<std::string, std::string>& metadata, std::size_t alignment) {
  files::JsonTree all;
  if (!metadata.empty()) all.root[metadata_key] = Json::object();
  for (const auto& [key, value] : metadata) all.root[metadata_key][key] = value;
  std::size_t end = 0;
  for (const Entry& entry : entries) {
    Json& json = all.root[entry.name] = Json::object();
    json["dtype"] = entry.dtype;
    Json& shape = json["shape"] = Json::array();
    for (const std::int64_t extent : entry.shape) shape.push_back(extent);
    Json& offsets = json["data_offsets"] = Json::array();
    offsets.push_back(end);
    offsets.push_back(end += entry.bytes);
  }
  std::string header = std::string(length_bytes, 0) + all.root.dump();
  header.append((alignment - header.size() % alignment) % alignment, ' ');
  const std::uint64_t length = header.size() - length_bytes;
  if (length > max_header_bytes) {
    throw Error(ErrorCode::too_large, "the header would have " + to_string(length) +
                                          " bytes, past the limit of " +
                                          to_string(max_header_bytes));
  }
  std::memcpy(header.data(), &length, length_bytes);
  return header;
}

void save(const std::string& path, const Contents& contents) {
  std::vector<Entry> entries;
  for (const auto& [name, tensor] : contents.tensors)
    entries.push_back({name, tensor.dtype, tensor.shape, tensor.data.size()});
  // Wide elements go first, which aligns every tensor.
  std::ranges::stable_sort(entries, std::greater{},
                           [](const Entry& entry) { return element_bytes(entry.dtype); });
  const std::string header = header_for(entries, contents.metadata, length_bytes);
  std::vector<std::string_view> pieces{header};
  for (const Entry& entry : entries) {
    const auto data = contents.tensors.at(entry.name).data;
    pieces.emplace_back(reinterpret_cast<const char*>(data.data()), data.size());
  }
  files::replace_file(path, pieces);
}

}  // namespace bagjit::safetensors
