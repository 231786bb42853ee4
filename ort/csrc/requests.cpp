#include "requests.hpp"

#include <algorithm>
#include <array>

namespace bagjit::ort {
namespace {

constexpr std::array form_names{"each", "last_axis", "starts", "offsets", "all_offsets", "lengths"};
constexpr std::int64_t max_rank = 32;

}  // namespace

std::vector<std::size_t> choices(const Node& node, const char* name, std::size_t count,
                                 std::span<const char* const> known) {
  std::vector<std::size_t> all;
  for (const std::string& word : one_for_each(name, node.words(name), count)) {
    all.push_back(std::find(known.begin(), known.end(), word) - known.begin());
    if (all.back() < known.size()) continue;
    std::string message = std::string("the attribute ") + name + " holds " + word + ": must be";
    for (const char* const allowed : known) (message += ' ') += allowed;
    refuse(message);
  }
  return all;
}

std::vector<std::int64_t> positions(const Node& node, const char* name, std::size_t count,
                                    bool is_required) {
  const std::int64_t inputs = std::ssize(node.input_names());
  auto all = one_for_each(name, node.integers(name), count,
                          is_required ? std::nullopt : std::optional(none));
  for (const std::int64_t position : all) {
    if (position >= (is_required ? 0 : none) && position < inputs) continue;
    refuse(std::string("the attribute ") + name + " holds " + std::to_string(position) +
           ": must be the position of one of " + std::to_string(inputs) + " inputs");
  }
  return all;
}

std::vector<Source> sources_of(const Node& node) {
  const std::size_t count = std::max<std::size_t>(node.integers("indices").size(), 1);
  const auto indices = positions(node, "indices", count, true);
  const auto columns = one_for_each("column", node.integers("column"), count, none);
  const auto bags = positions(node, "bags", count, false);
  const auto weights = positions(node, "weights", count, false);
  const auto forms = choices(node, "form", count, form_names);
  std::vector<Source> all;
  for (std::size_t i = 0; i < count; ++i) {
    const auto form = static_cast<Form>(forms[i]);
    if ((form >= Form::starts) != (bags[i] != none)) {
      refuse(std::string("the form ") + form_names[forms[i]] +
             (bags[i] == none ? " needs an input in bags" : " takes no input in bags"));
    }
    if (columns[i] < none) refuse("the attribute column must hold -1 or a position of axis 1");
    all.push_back({indices[i], columns[i], bags[i], weights[i], form});
  }
  return all;
}

Requests::Requests(const Node& node, std::vector<Source> sources, std::int64_t features,
                   std::int64_t width)
    : names_(node.input_names()),
      sources_(std::move(sources)),
      features_of_each_(sources_.size() == 1 ? features : 1),
      width_(width),
      batch_rank_(node.integer("batch_rank")),
      row_shape_(node.integers("row_shape")) {
  if (sources_.size() != 1 && std::ssize(sources_) != features) {
    refuse("the attribute indices has " + std::to_string(sources_.size()) +
           " values: must have 1, or one for each of " + std::to_string(features) + " features");
  }
  if (features_of_each_ != 1 && sources_[0].form < Form::starts)
    refuse("features that share their indices need starts, offsets or lengths");
  if (batch_rank_ && (*batch_rank_ < 0 || *batch_rank_ > max_rank))
    refuse("the attribute batch_rank must be in [0, " + std::to_string(max_rank) + "]");
  if (row_shape_.empty()) row_shape_.push_back(width);
  if (size_of(row_shape_) != width) {
    refuse("the attribute row_shape is " + text_of(row_shape_) + ": must hold " +
           std::to_string(width) + " values, the widths of the features");
  }
}

Shape Requests::read(const Source& source, Arrays& arrays, FeatureInput& input) const {
  Array<std::int64_t> indices = arrays.integers(source.indices, source.column);
  if (source.weights != none) {
    Array<float> weights = arrays.floats(source.weights);
    arrays.broadcast(indices, weights);
    input.sample_weights = weights.values;
  }
  input.indices = arrays.rows_of(indices.values, source.rows, source.wraps, source.masked);
  if (source.form < Form::starts) {
    std::int64_t length = 1;
    if (source.form == Form::last_axis) {
      if (indices.shape.empty()) refuse("'" + names_[source.indices] + "' must have an axis");
      length = indices.shape.back();
      indices.shape.pop_back();
    }
    input.bags = Bags::fixed(size_of(indices.shape), length);
    return std::move(indices.shape);
  }

  auto [bounds, shape] = arrays.integers(source.bags);
  if (shape.size() != 1)
    refuse("'" + names_[source.bags] + "' has the shape " + text_of(shape) +
           ": must have one axis");
  if (source.form == Form::starts || source.form == Form::lengths) {
    input.bags = source.form == Form::starts ? Bags::starts(bounds) : Bags::lengths(bounds);
  } else {
    if (bounds.empty()) refuse("'" + names_[source.bags] + "' must hold the last offset");
    if (source.form == Form::all_offsets && bounds.back() != input.indices.size) {
      refuse("'" + names_[source.bags] + "' ends at " + std::to_string(bounds.back()) +
             ": must end at " + std::to_string(input.indices.size) + ", the number of indices");
    }
    input.bags = Bags::offsets(bounds);
    --shape[0];
  }
  shape[0] /= features_of_each_;  // the library refuses a remainder
  return std::move(shape);
}

// Only axes of size 1 come or go.
Shape Requests::batch_of(const Source& source, Shape bags) const {
  if (!batch_rank_) return bags;
  for (; std::ssize(bags) > *batch_rank_; bags.pop_back()) {
    if (bags.back() == 1) continue;
    refuse("the bags of '" + names_[source.indices] + "' have the shape " + text_of(bags) +
           ": must have the size 1 from axis " + std::to_string(*batch_rank_) + " on");
  }
  bags.resize(*batch_rank_, 1);
  return bags;
}

MutableMatrix Requests::read(const Run& run, Arrays& arrays, std::span<FeatureInput> inputs) const {
  Shape shape = batch_of(sources_[0], read(sources_[0], arrays, inputs[0]));
  for (std::size_t i = 1; i < sources_.size(); ++i) {
    const Shape own = batch_of(sources_[i], read(sources_[i], arrays, inputs[i]));
    if (own == shape) continue;
    refuse("the bags of '" + names_[sources_[i].indices] + "' have the shape " + text_of(own) +
           ": must have " + text_of(shape) + ", as those of '" + names_[sources_[0].indices] + "'");
  }
  const std::int64_t bags = size_of(shape);
  shape.insert(shape.end(), row_shape_.begin(), row_shape_.end());
  return {run.output(shape), bags, width_};
}

// The library knows neither the graph's names nor what a negative index was.
void Requests::name_bad_index(Arrays& arrays) const {
  for (const Source& source : sources_) {
    if (source.rows == 0) continue;
    const std::int64_t least = source.wraps ? -source.rows : 0;
    for (const std::int64_t index : arrays.integers(source.indices, source.column).values) {
      if ((index >= least && index < source.rows) || index == source.masked) continue;
      refuse("the index " + std::to_string(index) + " must be in [" + std::to_string(least) + ", " +
                 std::to_string(source.rows) + "): '" + names_[source.indices] +
                 "' holds it, for the table '" + source.table + "'",
             ErrorCode::bad_index);
    }
  }
}

}  // namespace bagjit::ort
