#include "call.hpp"

#include <algorithm>

namespace bagjit::python {
namespace {

// A quantized module's `layout` and its code, which bagjit/nn/_quantized_layout.py describes.
constexpr std::int64_t newest_layout = 4;
constexpr std::int64_t format_bits = 255;
constexpr std::int64_t pruned_bit = 1 << 13;

// The format, and the scale that the layout holds now. A layout that was overwritten with other
// settings than the plan's is refused.
Packing packing_in(const TensorMemory& layout, std::int64_t code, std::int64_t width) {
  if (layout.type != ScalarType::Long || layout.sizes.size() != 1 || layout.sizes[0] != 3)
    refuse("layout: must be the three int64 values of a quantized table");
  const auto* values = static_cast<const std::int64_t*>(layout.data);
  const std::int64_t version = values[0];
  const std::int64_t saved_code = values[layout.strides[0]];
  const std::int64_t scale_and_width = values[2 * layout.strides[0]];
  // Version 1 has no settings, and versions before 4 do not say that a table is pruned.
  const bool agrees = version == 1 ? saved_code == (code & format_bits)
                                   : (saved_code | (code & pruned_bit)) == code;
  if (version < 1 || version > newest_layout || !agrees ||
      (scale_and_width & 0xffffffff) != width) {
    refuse(
        "a quantized table now holds a state with another format, width, mode, "
        "include_last_offset, padding_idx or row_map: give that state to the module's "
        "load_state_dict, and capture the module again if this is a captured program");
  }
  return Packing((code & format_bits) | (scale_and_width >> 32 << 8));
}

template <class Index>
void copy_rows(const void* from, void* to, std::int64_t first, std::int64_t last,
               std::int64_t columns, std::array<std::int64_t, 2> strides) {
  const auto* source = static_cast<const Index*>(from);
  auto* target = static_cast<Index*>(to);
  for (std::int64_t column = 0; column < columns; ++column) {
    for (std::int64_t row = first; row < last; ++row)
      target[row * columns + column] = source[row * strides[0] + column * strides[1]];
  }
}

}  // namespace

PlanCall::PlanCall(const Plan& plan, TensorReaders tensors) : tensors_(tensors) {
  if (std::ssize(tensors) != plan.tensors) refuse("the tensors are not those of the plan");
  if (plan.pieces.empty()) return;
  pieces_.reserve(plan.pieces.size());
  for (const PlanPiece& piece : plan.pieces) pieces_.push_back(piece_of(at(piece.tensor), piece));
  close_gaps();
}

TensorReader& PlanCall::at(std::int64_t position) {
  return position == absent ? absent_ : tensors_[position];
}

PlanCall::Piece PlanCall::piece_of(TensorReader& matrix, const PlanPiece& wanted) {
  const auto [data, scalar_type, sizes, strides] = matrix.memory();
  const bool drops = wanted.length == absent;
  const std::int64_t length = drops ? 1 : wanted.length;
  constexpr std::array types{ScalarType::Short, ScalarType::Int, ScalarType::Long};
  const std::int64_t type = std::ranges::find(types, scalar_type) - types.begin();
  if (type == std::ssize(types) || sizes.size() != 2 || length > sizes[wanted.dim] - wanted.start)
    refuse("the indices have another type, or fewer rows or columns, than when they were captured");
  Piece piece{{}, {sizes[0], sizes[1]}, {strides[0], strides[1]}, drops ? 1U : 2U};
  piece.sizes[wanted.dim] = length;
  const std::int64_t count = piece.sizes[0] * piece.sizes[1];
  require_within_limit(count, "indices");
  const std::int64_t first = count == 0 ? 0 : wanted.start * strides[wanted.dim];
  piece.values = {static_cast<const std::byte*>(data) + first * (std::int64_t{2} << type),
                  static_cast<IndexType>(type), count};
  if (drops && wanted.dim == 0) {
    std::ranges::reverse(piece.sizes);
    std::ranges::reverse(piece.strides);
  }
  return piece;
}

void PlanCall::close_gaps() {
  const auto has_gaps = [](const Piece& piece) {
    const auto [rows, columns] = piece.sizes;
    return piece.values.size > 1 &&
           ((columns > 1 && piece.strides[1] != 1) || (rows > 1 && piece.strides[0] != columns));
  };
  std::vector<Piece*> copied;
  std::int64_t count = 0;
  std::int64_t rows = 0;
  for (Piece& piece : pieces_) {
    if (!has_gaps(piece)) continue;
    copied.push_back(&piece);
    count += piece.values.size;
    rows = std::max(rows, piece.sizes[0]);
  }
  if (copied.empty()) return;

  copies_ = std::make_unique_for_overwrite<std::int64_t[]>(count);  // NOLINT(*-avoid-c-arrays)
  constexpr std::array by_type{copy_rows<std::int16_t>, copy_rows<std::int32_t>,
                               copy_rows<std::int64_t>};
  // Neighbouring columns share cache lines, so each gives this many rows before any gives more.
  constexpr std::int64_t rows_at_once = 64;
  for (std::int64_t first = 0; first < rows; first += rows_at_once) {
    for (std::int64_t* next = copies_.get(); Piece * piece : copied) {
      by_type[static_cast<int>(piece->values.type)](piece->values.data, next, first,
                                                    std::min(first + rows_at_once, piece->sizes[0]),
                                                    piece->sizes[1], piece->strides);
      if (first + rows_at_once >= rows) piece->values.data = next;
      next += piece->values.size;
    }
  }
}

Shape PlanCall::shape_of(const PlanInput::Array& array) const {
  if (array.piece == absent) return tensors_[array.tensor].sizes();
  return {pieces_[array.piece].sizes.data(), pieces_[array.piece].dims};
}

Indices PlanCall::values_of(const PlanInput::Array& array, const char* name) {
  return array.piece == absent ? at(array.tensor).indices(name) : pieces_[array.piece].values;
}

Table PlanCall::table(const PlanFeature& feature) {
  TensorReader& weight = at(feature.table);
  if (feature.code == absent) {
    if (weight.dims() != 2) refuse("weight: must have 2 dimensions");
    return weight.matrix();
  }
  const Packing packing = packing_in(at(feature.layout).memory(), feature.code, feature.width);
  Table table = weight.packed_table(packing, feature.width);
  if (TensorReader& row_map = at(feature.row_map)) table.row_map = row_map.int32s();
  return table;
}

FeatureInput PlanCall::input(const PlanBlock& block, std::size_t number) {
  const PlanInput& own = block.inputs[number];
  const std::span features = block.inputs.size() == 1
                                 ? std::span(block.features)
                                 : std::span(block.features).subspan(number, 1);
  FeatureInput input = own_bags(own, features);
  input.shared = own.choices == one_bag;
  if (input.shared || !at(own.choices)) return input;
  TensorReader& choices = at(own.choices);
  if (choices.dims() == 2 ? choices.sizes()[0] != std::ssize(features)
                          : choices.dims() != 1 || features.size() != 1)
    refuse("shared: must have a row of choices for each feature");
  input.choices = choices.indices("shared");
  return input.choices.size == 0 ? without_samples(input) : input;
}

FeatureInput PlanCall::own_bags(const PlanInput& own, std::span<const PlanFeature> features) {
  const Shape shape = shape_of(own.indices);
  TensorReader& weights = at(own.sample_weights);
  if (weights && (!weights.sizes().equals(shape) ||
                  std::ranges::count(features, Pooling::sum, &PlanFeature::pooling) == 0)) {
    refuse("per_sample_weights: must have the shape of the indices, and a feature that sums");
  }
  if (own.has_columns) {
    if (shape.size() != 2 || shape[1] != std::ssize(features))
      refuse("indices: must have a column for each feature");
    at(own.indices.tensor).transpose();
    if (weights) weights.transpose();
  }
  const Indices indices = values_of(own.indices, "indices");
  FeatureInput input{indices, Bags::fixed(indices.size, 1), weights.vector()};
  if (own.has_columns || features[0].pooling == Pooling::none) return input;

  if (at(own.bags.tensor)) {
    if (shape.size() != 1 || shape_of(own.bags).size() != 1)
      refuse("indices and their bags must have 1 dimension each");
    input.bags = {.form = own.form, .values = values_of(own.bags, "offsets")};
  } else if (shape.size() == 2) {
    input.bags = Bags::fixed(shape[0], shape[1]);
  } else if (shape.size() != 1 || own.form == Bags::Form::fixed) {
    refuse("indices without bags must have 2 dimensions");
  }
  require_within_limit(bag_count(input.bags), "bags");
  return input;
}

FeatureInput without_samples(FeatureInput input) {
  input.indices.size = input.sample_weights.size = 0;
  return {input.indices, Bags::fixed(0, 1), input.sample_weights};
}

std::int64_t samples_of(std::span<const FeatureInput> inputs, std::size_t features) {
  const auto first = std::ranges::find(inputs, false, &FeatureInput::shared);
  if (first == inputs.end()) return 1;
  return (first->choices.size != 0 ? first->choices.size : bag_count(first->bags)) /
         static_cast<std::int64_t>(features / inputs.size());
}

Feature feature_of(const PlanFeature& feature) {
  const bool was_unpooled =
      feature.code != absent && static_cast<Pooling>(feature.code >> 8 & 15) == Pooling::none;
  return {.pooling = feature.pooling,
          .padding_idx = feature.reads_padding ? std::nullopt : feature.padding_idx,
          .weighted = feature.pooling == Pooling::sum,
          .translated = feature.translated,
          .whole_values = was_unpooled && feature.pooling == Pooling::sum};
}

Lookups lookups_of(const Feature& feature, const FeatureInput& input) {
  return {.indices = input.indices,
          .bags = input.bags,
          .pooling = feature.pooling,
          .sample_weights = feature.weighted ? input.sample_weights : Vector{},
          .padding_idx = feature.padding_idx,
          .translated = feature.translated,
          .choices = input.choices};
}

}  // namespace bagjit::python
