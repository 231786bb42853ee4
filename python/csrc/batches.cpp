#include "batches.hpp"

#include <algorithm>
#include <cstddef>

namespace bagjit::python {
namespace {

constexpr std::size_t integers_per_feature = 4;
constexpr std::size_t arrays_per_batch = 5;

void require(bool holds) {
  if (!holds) refuse("the saved lookups do not match their gradient: were they changed in place?");
}

const void* advance(const void* data, std::int64_t bytes) {
  return static_cast<const std::byte*>(data) + bytes;
}

// Where bag `last` starts, given that bag `first` starts at `start`.
std::int64_t start_of(const Lookups& lookups, std::int64_t last, std::int64_t first,
                      std::int64_t start) {
  if (lookups.bags.form == Bags::Form::offsets) return element(lookups.bags.values, last);
  for (std::int64_t bag = first; bag < last; ++bag) {
    const std::int64_t length = element(lookups.bags.values, bag);
    require(length >= 0 && length <= lookups.indices.size);
    start += length;
  }
  return start;
}

Lookups slice(const Lookups& whole, std::int64_t start, std::int64_t end) {
  const Indices& indices = whole.indices;
  const Vector& weights = whole.sample_weights;
  require(0 <= start && start <= end && end <= indices.size);
  const std::int64_t index_bytes = std::int64_t{2} << static_cast<int>(indices.type);
  Lookups part{.indices = {advance(indices.data, start * index_bytes), indices.type, end - start}};
  if (weights.data != nullptr) {
    require(weights.size == indices.size);
    part.sample_weights = {advance(weights.data, start * row_bytes(weights.format, 1)),
                           weights.format, end - start};
  }
  return part;
}

Matrix columns_of(const Matrix& matrix, std::int64_t first, std::int64_t width) {
  require(width >= 0 && width <= matrix.width - first);
  return {advance(matrix.data, first * row_bytes(matrix.format, 1)), matrix.format, matrix.rows,
          width, matrix.stride_bytes};
}

}  // namespace

std::int64_t element(const Indices& values, std::int64_t position) {
  switch (values.type) {
    case IndexType::int16:
      return static_cast<const std::int16_t*>(values.data)[position];
    case IndexType::int32:
      return static_cast<const std::int32_t*>(values.data)[position];
    default:
      return static_cast<const std::int64_t*>(values.data)[position];
  }
}

std::optional<std::int64_t> padding_of(std::int64_t padding_idx) {
  return padding_idx < 0 ? std::nullopt : std::optional(padding_idx);
}

std::vector<FeatureCode> feature_codes(std::span<const std::int64_t> integers) {
  if (integers.empty() || integers.size() % integers_per_feature != 0) {
    refuse("features: must hold four integers for each of one or more features");
  }
  std::vector<FeatureCode> codes;
  for (; !integers.empty(); integers = integers.subspan(integers_per_feature)) {
    codes.push_back({integers[0], integers[1], integers[2], integers[3]});
  }
  return codes;
}

Lookups lookups_of(Tensor& indices, OptionalTensor& bags, OptionalTensor& sample_weights,
                   std::int64_t form) {
  Lookups lookups{.indices = indices_of(indices, "indices"),
                  .sample_weights = vector_of(sample_weights, "per_sample_weights")};
  if (bags) {
    lookups.bags = {.form = static_cast<Bags::Form>(form), .values = indices_of(*bags, "offsets")};
  } else if (indices.dim() == 2) {
    lookups.bags = Bags::fixed(indices.size(0), indices.size(1));
  }
  return lookups;
}

std::int64_t bag_count(const Bags& bags) {
  if (bags.form == Bags::Form::fixed) return bags.count;
  return std::max<std::int64_t>(bags.values.size - (bags.form == Bags::Form::offsets ? 1 : 0), 0);
}

Tensor allocate_output(Shape indices, const Lookups& lookups, std::int64_t width, ScalarType type) {
  if (lookups.pooling == Pooling::none) {
    thread_local Integers shape;
    shape.assign(indices.begin(), indices.end());
    shape.push_back(width);
    return allocate(shape, type);
  }
  require_within_limit(bag_count(lookups.bags), "bags");
  const std::int64_t features = std::max<std::int64_t>(std::ssize(lookups.features), 1);
  return allocate({bag_count(lookups.bags) / features, width}, type);
}

void set_feature(Lookups& lookups, const FeatureCode& code) {
  lookups.table = code.table;
  lookups.pooling = static_cast<Pooling>(code.pooling);
  lookups.padding_idx = padding_of(code.padding_idx);
  lookups.translated = code.padding_idx == translated_code;
  if (lookups.pooling != Pooling::sum) lookups.sample_weights = {};
}

std::vector<Feature> set_features(Lookups& lookups, std::span<const FeatureCode> codes) {
  std::vector<Feature> features;
  if (codes.size() == 1 && !codes[0].whole_values) {
    set_feature(lookups, codes[0]);
    return features;
  }
  for (const FeatureCode& code : codes) {
    const auto pooling = static_cast<Pooling>(code.pooling);
    features.push_back({.table = code.table,
                        .pooling = pooling,
                        .padding_idx = padding_of(code.padding_idx),
                        .weighted = pooling == Pooling::sum,
                        .translated = code.padding_idx == translated_code,
                        .whole_values = code.whole_values});
  }
  lookups.features = features;
  return features;
}

Batches::Batches(std::vector<OptionalTensor>& arrays, const Integers& layouts, Features features) {
  require(arrays.size() % arrays_per_batch == 0);
  std::span rest(layouts);
  for (std::size_t first = 0; first < arrays.size(); first += arrays_per_batch) {
    require(rest.size() >= 2);
    const std::size_t integers = integers_per_feature * static_cast<std::size_t>(rest[1]);
    require(integers <= rest.size() - 2);
    add(std::span(arrays).subspan(first, arrays_per_batch), rest[0],
        feature_codes(rest.subspan(2, integers)), features);
    rest = rest.subspan(2 + integers);
  }
}

void Batches::add(std::span<OptionalTensor> arrays, std::int64_t form,
                  std::span<const FeatureCode> codes, Features features) {
  OptionalTensor& indices = arrays[0];
  OptionalTensor& winners = arrays[3];
  OptionalTensor& grad_output = arrays[4];
  if (!indices || !grad_output) refuse("a batch needs its indices and its grad_output");
  Batch batch{.lookups = lookups_of(*indices, arrays[1], arrays[2], form),
              .grad_output = matrix_of(*grad_output, "grad_output")};
  if (winners) batch.winners = int32s_of(*winners, "winners");

  if ((features == Features::apart && codes.size() > 1) ||
      std::ranges::any_of(codes, [](const FeatureCode& code) { return code.table < 0; })) {
    add_features_apart(batch, codes);
  } else {
    features_.push_back(set_features(batch.lookups, codes));
    batches_.push_back(batch);
  }
}

// The library takes all of a batch's features or none, so each wanted one becomes a batch.
void Batches::add_features_apart(const Batch& whole, std::span<const FeatureCode> codes) {
  const Bags& all_bags = whole.lookups.bags;
  const std::int64_t bags = whole.grad_output.rows;
  require(all_bags.form == Bags::Form::offsets || all_bags.form == Bags::Form::lengths);
  require(all_bags.values.size ==
          bags * std::ssize(codes) + (all_bags.form == Bags::Form::offsets ? 1 : 0));

  std::int64_t first_bag = 0;
  std::int64_t start = 0;
  std::int64_t column = 0;
  for (const FeatureCode& code : codes) {
    const std::int64_t end = start_of(whole.lookups, first_bag + bags, first_bag, start);
    Batch part{.lookups = slice(whole.lookups, start, end),
               .grad_output = columns_of(whole.grad_output, column, code.width)};
    if (code.table >= 0) {
      part.lookups.bags = lengths_of(all_bags, first_bag, bags);
      set_feature(part.lookups, code);
      if (part.lookups.pooling == Pooling::max) {
        part.winners = winners_of(whole, column, code.width);
      }
      batches_.push_back(part);
    }
    first_bag += bags;
    start = end;
    column += code.width;
  }
}

Bags Batches::lengths_of(const Bags& bags, std::int64_t first, std::int64_t count) {
  Integers& lengths = lengths_.emplace_back(count);
  for (std::int64_t bag = 0; bag < count; ++bag) {
    const std::int64_t value = element(bags.values, first + bag);
    lengths[bag] =
        bags.form == Bags::Form::lengths ? value : element(bags.values, first + bag + 1) - value;
  }
  return Bags::lengths(lengths);
}

std::span<const std::int32_t> Batches::winners_of(const Batch& whole, std::int64_t column,
                                                  std::int64_t width) {
  const Matrix& shape = whole.grad_output;
  require(std::ssize(whole.winners) == shape.rows * shape.width);
  std::vector<std::int32_t>& winners = winners_.emplace_back(shape.rows * width);
  for (std::int64_t row = 0; row < shape.rows; ++row) {
    std::copy_n(whole.winners.data() + row * shape.width + column, width,
                winners.data() + row * width);
  }
  return winners;
}

}  // namespace bagjit::python
