// ai.bagjit.Lookup: many features over tables that are the graph's initializers.
#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "formats.hpp"
#include "huge_pages.hpp"
#include "operators.hpp"
#include "requests.hpp"

namespace bagjit::ort {
namespace {

constexpr std::array pooling_names{"sum", "mean", "max", "none"};

// What a feature's output still needs after the library's run.
struct Finish {
  std::size_t feature;
  std::int64_t first_column, width;
  std::optional<std::int64_t> padding;
  float empty;   // for a bag without rows
  bool divides;  // a weighted mean has run as a sum
};

struct Description {
  std::vector<Table> tables;
  std::vector<Feature> features;
  std::vector<Source> sources;
  std::vector<Finish> finishes;
  Signature signature;
};

Tensor initializer(const Node& node, std::int64_t input) {
  if (std::optional<Tensor> tensor = node.constant(input)) return *std::move(tensor);
  refuse("'" + node.input_names()[input] + "' must be an initializer, and no input of the graph");
}

ONNXTensorElementDataType element_of(Format format) {
  switch (format) {
    case Format::fp32:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    case Format::bf16:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16;
    case Format::fp16:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
    case Format::fp64:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE;
    default:
      return ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
  }
}

Table table_of(const Node& node, std::int64_t input, Format format, std::int64_t width, float scale,
               std::int64_t row_map) {
  const auto [data, type, shape] = initializer(node, input);
  const bool is_packed = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;  // whose rows may be padded
  const std::int64_t columns = shape.size() < 2 ? -1 : size_of(std::span(shape).subspan(1));
  if (type != element_of(format) ||
      (is_packed ? columns < row_bytes(format, width) : columns != width)) {
    refuse("'" + node.input_names()[input] + "', of shape " + text_of(shape) + ", is no " +
           name(format) + " table of width " + std::to_string(width));
  }
  prefer_huge_pages(data, shape[0] * (is_packed ? columns : row_bytes(format, width)));
  Table table = Matrix(data, format, shape[0], width, is_packed ? columns : dense);
  table.scale = scale;
  if (row_map != none) {
    const Tensor map = initializer(node, row_map);
    if (map.type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 || map.shape.size() != 1)
      refuse("'" + node.input_names()[row_map] + "' must be a list of int32");
    table.row_map = std::span(static_cast<const std::int32_t*>(map.data), map.shape[0]);
  }
  return table;
}

// PyTorch's exporters can give an FP8 scale only as the tensor that its module keeps it in.
std::vector<float> scales_of(const Node& node, std::size_t count) {
  auto scales = one_for_each("scale", node.floats("scale"), count, 1.0F);
  for (std::size_t i = 0; const std::int64_t input : positions(node, "layout", count, false)) {
    float& scale = scales[i++];
    if (input == none) continue;
    const Tensor layout = initializer(node, input);
    if (layout.type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 || layout.shape != Shape{3} ||
        scale != 1)
      refuse("'" + node.input_names()[input] + "' must be a table's layout, and its only scale");
    const auto bits = static_cast<const std::uint64_t*>(layout.data)[2] >> 32;
    if (bits != 0) scale = std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  }
  return scales;
}

// Features share a table where they can, since the tables' total size decides on prefetching.
void read_tables(const Node& node, Description& all) {
  const std::size_t count = std::max<std::size_t>(node.integers("table").size(), 1);
  const auto inputs = positions(node, "table", count, true);
  const auto formats = choices(node, "format", count, format_names());
  const auto widths = one_for_each("width", node.integers("width"), count);
  const auto scales = scales_of(node, count);
  const auto row_maps = positions(node, "row_map", count, false);
  std::map<std::array<std::int64_t, 4>, std::int64_t> latest;
  for (std::size_t i = 0; i < count; ++i) {
    const auto format = static_cast<Format>(formats[i]);
    const auto [at, is_new] =
        latest.try_emplace({inputs[i], static_cast<int>(format), widths[i], row_maps[i]});
    if (is_new || all.tables[at->second].scale != scales[i]) {
      at->second = std::ssize(all.tables);
      all.tables.push_back(table_of(node, inputs[i], format, widths[i], scales[i], row_maps[i]));
    }
    all.features.push_back({.table = at->second});
  }
}

void read_features(const Node& node, Description& all) {
  const std::size_t count = all.features.size();
  const auto poolings = choices(node, "pooling", count, pooling_names);
  const auto paddings = one_for_each("padding_idx", node.integers("padding_idx"), count, none);
  const auto masks = one_for_each("masked", node.integers("masked"), count, not_masked);
  const auto empties = one_for_each("empty", node.floats("empty"), count, 0.0F);
  const bool wraps = node.integer("wraps").value_or(0) != 0;
  const bool is_flat = all.sources.size() != count;
  if (is_flat && (wraps || node.has("masked") || node.has("empty")))
    refuse("wraps, masked and empty need an entry in indices for each feature");
  const auto names = node.input_names();
  const auto tables = node.integers("table");
  std::int64_t column = 0;
  for (std::size_t i = 0; i < count; ++i) {
    Feature& feature = all.features[i];
    Source& source = all.sources[is_flat ? 0 : i];
    const Table& table = all.tables[feature.table];
    feature.pooling = static_cast<Pooling>(poolings[i]);
    feature.whole_values = feature.pooling == Pooling::none;
    feature.weighted = source.weights != none;
    const bool divides = feature.weighted && !is_flat && feature.pooling == Pooling::mean;
    if (divides || feature.whole_values) feature.pooling = Pooling::sum;
    if (is_flat) feature.weighted &= feature.pooling == Pooling::sum;
    if (feature.weighted) all.signature.sample_weights = Format::fp32;
    if (paddings[i] != none) feature.padding_idx = paddings[i];
    feature.translated = masks[i] != not_masked;
    if (feature.translated) source.masked = masks[i];
    if (divides || empties[i] != 0)
      all.finishes.push_back(
          {i, column, table.weight.width, feature.padding_idx, empties[i], divides});
    column += table.weight.width;
    if (is_flat) continue;
    source.rows = table.row_map ? std::ssize(*table.row_map) : table.weight.rows;
    source.table = names[tables[i]];
    source.wraps = wraps;
  }
  if (is_flat && all.sources[0].weights != none) all.signature.sample_weights = Format::fp32;
}

Description description_of(const Node& node) {
  Description all;
  all.sources = sources_of(node);
  read_tables(node, all);
  read_features(node, all);
  const auto copies = [](const Feature& feature) {
    return feature.whole_values && !feature.weighted && !feature.padding_idx;
  };
  const auto has_no_bags = [](const Source& source) { return source.form == Form::each; };
  if (std::ranges::all_of(all.features, copies) && std::ranges::all_of(all.sources, has_no_bags)) {
    for (Feature& feature : all.features) feature.pooling = Pooling::none;
  }
  return all;
}

// The library has checked the bags.
void finish(const Finish& how, const FeatureInput& input, const MutableMatrix& output) {
  const auto* const indices = static_cast<const std::int64_t*>(input.indices.data);
  const auto* const bounds = static_cast<const std::int64_t*>(input.bags.values.data);
  const auto end_of = [&](std::int64_t bag, std::int64_t start) {
    if (input.bags.form == Bags::Form::fixed) return start + input.bags.length;
    if (input.bags.form == Bags::Form::lengths) return start + bounds[bag];
    return bag + 1 < input.bags.values.size ? bounds[bag + 1] : input.indices.size;
  };
  const auto counts = [&](std::int64_t row) { return row != padding_row && row != how.padding; };
  for (std::int64_t bag = 0, end = 0; bag < output.rows; ++bag) {
    const std::int64_t start = end;
    end = end_of(bag, start);
    float* const row = static_cast<float*>(output.data) + bag * output.width + how.first_column;
    if (std::none_of(indices + start, indices + end, counts)) {
      std::fill_n(row, how.width, how.empty);
    } else if (how.divides) {
      const auto count = static_cast<float>(std::count_if(indices + start, indices + end, counts));
      for (std::int64_t i = 0; i < how.width; ++i) row[i] /= count;
    }
  }
}

class Lookup : public Operator {
 public:
  Lookup(const Node& node, Description all)
      : forward_(all.tables, all.features, all.signature, session_threads()),
        requests_(node, std::move(all.sources), std::ssize(all.features), forward_.output_width()),
        finishes_(std::move(all.finishes)) {}

  void run(const Run& run) const override {
    requests_.run(run, [&](const Request& request, std::span<const FeatureInput> inputs,
                           const MutableMatrix& output) {
      forward_.run(request, output);
      for (const Finish& how : finishes_) finish(how, inputs[how.feature], output);
    });
  }

 private:
  PreparedForward forward_;
  Requests requests_;
  std::vector<Finish> finishes_;
};

}  // namespace

std::unique_ptr<Operator> make_lookup(const Node& node) {
  return std::make_unique<Lookup>(node, description_of(node));
}

}  // namespace bagjit::ort
