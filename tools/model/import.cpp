// import: a model from plain matrices.
#include <cstring>
#include <deque>
#include <filesystem>
#include <map>
#include <set>

#include "bagjit/convert.hpp"
#include "kernel/integers.hpp"
#include "meter.hpp"
#include "npy.hpp"

namespace bagjit::tool {
namespace {

using safetensors::quoted;

// The uses of an option, each NAME=VALUE, or a VALUE for all names. Every name must be asked for.
class Settings {
 public:
  Settings(const char* option, const Words& uses, bool needs_names) : option_(option) {
    for (const std::string& use : uses) {
      const std::size_t sign = use.find('=');
      if (sign == std::string::npos && needs_names)
        throw UsageError(option_ + " " + use + " lacks a name and an equals sign");
      const auto name =
          sign == std::string::npos ? std::nullopt : std::optional(use.substr(0, sign));
      if (!values_.emplace(name, use.substr(name ? sign + 1 : 0)).second)
        throw UsageError(option_ + " " + use + " repeats an earlier one");
      if (name) in_order.emplace_back(*name, use.substr(sign + 1));
    }
  }

  std::optional<std::string> of(const std::string& name) {
    auto found = values_.find(name);
    if (found == values_.end()) found = values_.find(std::nullopt);
    if (found == values_.end()) return std::nullopt;
    asked_.insert(found->first);
    return found->second;
  }

  void require_all_asked(const char* kind) const {
    for (const auto& [name, value] : values_) {
      if (!asked_.contains(name))
        throw UsageError(option_ + " " + (name ? *name + "=" : "") + value + " fits no " + kind);
    }
  }

  std::vector<std::pair<std::string, std::string>> in_order;

 private:
  std::string option_;
  std::map<std::optional<std::string>, std::string> values_;
  std::set<std::optional<std::string>> asked_;
};

Format format_named(const std::string& given) {
  for (std::size_t i = 0; i < layouts.size(); ++i) {
    if (given == layouts[i].name) return static_cast<Format>(i);
  }
  throw UsageError(given + " is not a format");
}

std::optional<Format> format_of_dtype(const std::string& dtype) {
  const std::map<std::string, Format> known{
      {"F32", Format::fp32}, {"BF16", Format::bf16},        {"F16", Format::fp16},
      {"F64", Format::fp64}, {"F8_E4M3", Format::fp8_e4m3}, {"F8_E5M2", Format::fp8_e5m2}};
  return known.contains(dtype) ? std::optional(known.at(dtype)) : std::nullopt;
}

Matrix packed_matrix(const InputArray& array, Format format) {
  const Layout& parts = layout(format);
  if (!parts.quantized()) throw UsageError("--packed takes a quantized format");
  const std::int64_t codes = array.shape[1] - (parts.row_bytes(8) - parts.bits);
  if (codes < 0 || codes > max_width)
    throw files::FormatError(std::string("its rows have no size that ") + parts.name + " has");
  return {array.data.data(), format, array.shape[0], codes * 8 / parts.bits};
}

// Some checkpoints have a tensor beside a weight, without which its rows mean something else.
void require_whole(const safetensors::Contents& file, const std::string& tensor) {
  if (tensor != "weight" && !tensor.ends_with(".weight")) return;
  for (const char* part : {"id_map", "weight_scale", "weight_scale_inv"}) {
    const std::string other = tensor.substr(0, tensor.size() - 6) + part;
    if (!file.tensors.contains(other)) continue;
    throw files::FormatError(quoted(tensor) + " would give other results without " + quoted(other) +
                             ": load the model in PyTorch, and save it with bagjit.serving");
  }
}

// For a matrix that lies by columns, or that is fp64 and is to be quantized.
void stream_matrix(ModelTable& named, const InputArray& array, bool narrows) {
  const Matrix given = named.table.weight;
  named.table.weight.data = nullptr;
  if (narrows) named.table.weight.format = Format::fp32;
  named.read_rows = [=](std::int64_t first, const MutableMatrix& rows) {
    const auto size = static_cast<std::int64_t>(safetensors::element_bytes(array.dtype));
    const std::int64_t columns = array.shape[1];
    std::vector<std::byte> wide(narrows ? rows.rows * columns * size : 0);
    void* const copy = narrows ? wide.data() : rows.data;
    for (std::int64_t row = 0; row < rows.rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column) {
        const std::int64_t place =
            array.by_columns ? column * given.rows + first + row : (first + row) * columns + column;
        std::memcpy(advance(copy, (row * columns + column) * size), &array.data[place * size],
                    size);
      }
    }
    const std::int64_t count = rows.rows * columns;
    if (narrows) convert({copy, Format::fp64, count}, {rows.data, Format::fp32, count});
  };
}

class Import {
 public:
  explicit Import(const CommandLine& given) : given_(given) {
    for (const std::string& word : given.files) add_file(word);
    for (const std::string& name : given.table) static_cast<void>(position_of(name, "--table"));
    if (model.tables.empty()) throw std::runtime_error("the files hold no matrix of floats");
    formats_.require_all_asked("table");
    packings_.require_all_asked("table of uint8");
    for (const std::string& name : given.hashed)
      model.tables[position_of(name, "--hashed")].table.hashed = true;
    for (const auto& [name, path] : Settings("--ids", given.ids, true).in_order)
      add_ids(model.tables[position_of(name, "--ids")], path);
    add_features();
    for (const auto& [name, path] : Settings("--attach", given.attach, true).in_order)
      model.attachments[name] = mapped(path);
  }

  Model model;

 private:
  std::string_view mapped(const std::string& path) {
    return files::about_file("", path, [&] { return files_.emplace_back(path).bytes; });
  }

  [[nodiscard]] std::int64_t position_of(const std::string& name, const std::string& option) const {
    const auto found = std::ranges::find(model.tables, name, &ModelTable::name);
    if (found == model.tables.end())
      throw UsageError(option + ": there is no table " + quoted(name));
    return found - model.tables.begin();
  }

  // A word that is a file's path has no name in it, whatever signs it holds.
  void add_file(const std::string& word) {
    const std::size_t sign = std::filesystem::exists(word) ? std::string::npos : word.find('=');
    const auto name =
        sign == std::string::npos ? std::nullopt : std::optional(word.substr(0, sign));
    const std::string path = word.substr(name ? sign + 1 : 0);
    const std::string_view bytes = mapped(path);
    files::about_file("", path, [&] {
      if (is_npy(bytes))
        return add_table(name.value_or(std::filesystem::path(path).stem()), parse_npy(bytes), true);
      const safetensors::Contents file = safetensors::parse(std::as_bytes(std::span(bytes)));
      if (file.metadata.contains("bagjit.model"))
        throw files::FormatError(
            "it is a model file already, and would lose its features and keys");
      const bool is_alone = file.tensors.size() == 1;
      for (const auto& [tensor, contents] : file.tensors) {
        std::string own =
            tensor.ends_with(".weight") ? tensor.substr(0, tensor.size() - 7) : tensor;
        if (name) own = is_alone || own == "weight" ? *name : *name + "." + own;
        const std::size_t earlier = model.tables.size();
        add_table(own, {contents}, is_alone);
        if (model.tables.size() != earlier) require_whole(file, tensor);
      }
    });
  }

  void add_table(const std::string& name, const InputArray& array, bool is_alone) {
    const bool is_named = std::ranges::count(given_.table, name) != 0;
    if (!given_.table.empty() && !is_named) return;
    const std::optional<Format> format = format_of_dtype(array.dtype);
    const auto packing = array.dtype == "U8" ? packings_.of(name) : std::nullopt;
    if (array.shape.size() != 2 || !(format || packing)) {
      const std::string problem =
          quoted(name) + " is no matrix of floats, nor of uint8 with --packed";
      if (is_alone || is_named) throw files::FormatError(problem);
      std::cerr << "bagjit-model: left out: " << problem << '\n';
      return;
    }
    const Matrix weight = packing
                              ? packed_matrix(array, format_named(*packing))
                              : Matrix(array.data.data(), *format, array.shape[0], array.shape[1]);
    ModelTable& named = model.tables.emplace_back(ModelTable{name, weight});
    if (const auto saved_as = formats_.of(name)) named.saved_as = format_named(*saved_as);
    const Format target = named.saved_as.value_or(weight.format);
    if (target != weight.format && layout(weight.format).quantized())
      throw files::FormatError(quoted(name) + " is quantized already, so takes no other --format");
    const bool narrows = weight.format == Format::fp64 && layout(target).quantized();
    if (narrows || array.by_columns) stream_matrix(named, array, narrows);
  }

  void add_ids(ModelTable& named, const std::string& path) {
    const std::string_view bytes = mapped(path);
    files::about_file("", path, [&] {
      const InputArray list = parse_npy(bytes);
      const std::int64_t rows = named.table.weight.rows;
      const std::size_t size = safetensors::element_bytes(list.dtype);
      if (list.shape != std::vector{rows} || list.dtype[0] == 'F' || size < 4)
        throw files::FormatError("it must list " + std::to_string(rows) + " integers, one a row");
      std::vector<std::int64_t>& ids = ids_.emplace_back(rows);
      for (std::int64_t i = 0; i < rows; ++i) {
        std::memcpy(&ids[i], &list.data[i * size], size);
        if (list.dtype == "I32") ids[i] = static_cast<std::int32_t>(ids[i]);
      }
      named.ids = ids;
    });
  }

  void add_features() {
    Settings features("--feature", given_.feature, true);
    for (const ModelTable& named : model.tables) {
      if (given_.feature.empty()) features.in_order.emplace_back(named.name, named.name);
    }
    Settings poolings("--pooling", given_.pooling, false);
    for (const auto& [name, table] : features.in_order) {
      ModelFeature& named =
          model.features.emplace_back(ModelFeature{name, {position_of(table, "--feature")}});
      const std::string wanted = poolings.of(name).value_or("sum");
      named.sequence = wanted == "sequence";
      const std::array all{Pooling::sum, Pooling::mean, Pooling::max, Pooling::none};
      const auto* const found = std::ranges::find_if(all, [&](Pooling each) {
        return (named.sequence ? "none" : wanted) == files::name_of(each);
      });
      if (found == all.end()) throw UsageError(wanted + " is not a pooling");
      named.feature.pooling = *found;
      named.feature.weighted = *found == Pooling::sum || *found == Pooling::none;
    }
    poolings.require_all_asked("feature");
  }

  const CommandLine& given_;
  Settings formats_{"--format", given_.format, false};
  Settings packings_{"--packed", given_.packed, false};
  std::deque<MappedBytes> files_;
  std::deque<std::vector<std::int64_t>> ids_;
};

}  // namespace

void import_tables(const CommandLine& given) { save_output(given, Import(given).model); }

}  // namespace bagjit::tool
