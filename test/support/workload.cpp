#include "support/workload.hpp"

#include "model/numbers.hpp"
#include "model/quantized.hpp"
#include "support/check.hpp"
#include "support/requests.hpp"

namespace bagjit::test {
namespace {

constexpr std::array pooling_names{"sum", "mean", "max", "none"};

std::string describe(const Feature& feature) {
  return text(pooling_names.at(static_cast<int>(feature.pooling)), " of table ", feature.table,
              feature.padding_idx ? text(" with padding ", *feature.padding_idx) : "",
              feature.weighted ? "; " : ", unweighted; ");
}

std::vector<Feature> features_of(const WorkloadSpec& spec) {
  if (!spec.features.empty()) return spec.features;
  return {
      {.pooling = spec.pooling, .padding_idx = spec.padding_idx, .translated = spec.translated}};
}

WorkloadSpec with_translation(WorkloadSpec spec) {
  if (!spec.translated) return spec;
  spec.padding_idx.reset();
  for (Feature& feature : spec.features) {
    feature.padding_idx.reset();
    feature.translated = true;
  }
  return spec;
}

// Returns the table's scale.
float fill_fp8(Random& random, const Array& array, model::Table& table, bool special_values) {
  const auto scale =
      static_cast<float>(random.uniform(0.1, 2) / model::fp8_largest(array.format()));
  for (std::int64_t r = 0; r < array.rows(); ++r) {
    model::Row& values = table.values.emplace_back();
    for (std::byte& stored : array.row(r)) {
      auto code = static_cast<int>(random.between(0, 255));
      if (!special_values && !std::isfinite(model::fp8_value(array.format(), code))) code &= 0x80;
      stored = static_cast<std::byte>(code);
      values.push_back(model::rounded(model::fp8_value(array.format(), code) * scale));
    }
  }
  return scale;
}

void fill_quantized(Random& random, const Array& array, model::Table& table) {
  const int top = (1 << model::code_bits(array.format())) - 1;
  for (std::int64_t r = 0; r < array.rows(); ++r) {
    const Format format = model::scale_format(array.format());
    model::QuantizedRow row{.scale = model::round_to(format, random.uniform(0.1, 2) / top),
                            .bias = model::round_to(format, random.uniform(-1, 0.2))};
    model::Row& values = table.values.emplace_back();
    for (std::int64_t c = 0; c < array.width(); ++c) {
      row.codes.push_back(static_cast<int>(random.between(0, top)));
      values.emplace_back(row.scale * row.codes.back());
    }
    table.bias.push_back(row.bias);
    model::pack(array.format(), row, array.row(r).data());
  }
}

}  // namespace

std::string describe(const WorkloadSpec& spec) {
  std::string line = text("seed ", spec.seed, ": ");
  for (const TableSpec& table : spec.tables) {
    line += text(name(table.format), " ", table.rows, " x ", table.width,
                 table.pruned ? " pruned; " : "; ");
  }
  for (const Feature& feature : features_of(spec)) line += describe(feature);
  return text(
      line, spec.batches, " x ", spec.bags, " bags of up to ", spec.longest_bag, ", lengths ",
      static_cast<int>(spec.lengths), ", form ", static_cast<int>(spec.form), ", int",
      16 << static_cast<int>(spec.index_type), ", weights ",
      spec.sample_weights ? name(*spec.sample_weights) : "none", ", output ", name(spec.output),
      ", placement ", static_cast<int>(spec.layout.placement), ", gap ", spec.layout.gap,
      spec.hot_share > 0 ? ", a hot row" : "", spec.bad_indices ? ", bad indices" : "",
      spec.stray_indices ? ", stray indices" : "", spec.special_values ? ", special values" : "",
      spec.broadcast_gradient ? ", broadcast gradient" : "", spec.translated ? ", translated" : "");
}

std::int64_t packable_width(Format format, std::int64_t width) {
  const int per_byte = model::is_float(format) ? 1 : 8 / model::code_bits(format);
  return (width + per_byte - 1) / per_byte * per_byte;
}

Workload::Workload(const WorkloadSpec& spec)
    : spec(with_translation(spec)), random(spec.seed + 1'000'000) {
  for (const TableSpec& table : spec.tables) add_table(table);
  draw_batches();
}

void Workload::add_table(const TableSpec& table) {
  const std::int64_t stored = table.pruned ? table.rows / 2 + 1 : table.rows;
  model::Table& numbers = model_tables.emplace_back();
  numbers.width = packable_width(table.format, table.width);
  float scale = 1;
  if (model::is_fp8(table.format)) {
    scale = fill_fp8(random, arrays.emplace_back(table.format, stored, numbers.width, spec.layout),
                     numbers, spec.special_values);
  } else if (model::is_float(table.format)) {
    const model::Grid values = random_values(random, stored, numbers.width, spec.special_values);
    numbers.values = arrays.emplace_back(table.format, values, numbers.width, spec.layout).values();
  } else {
    fill_quantized(random, arrays.emplace_back(table.format, stored, numbers.width, spec.layout),
                   numbers);
  }
  tables.emplace_back(arrays.back().seal().matrix()).scale = scale;
  if (!table.pruned) return;
  std::vector<std::int32_t>& map = numbers.row_map.emplace(table.rows);
  for (std::int32_t& row : map) {
    row = random.chance(0.3) ? -1 : static_cast<std::int32_t>(random.between(0, stored - 1));
  }
  row_maps_.emplace_back(Buffer::of(map, spec.layout.placement)).seal();
  tables.back().row_map = row_maps_.back().as<const std::int32_t>();
}

void Workload::draw_batches() {
  model_batches.clear();
  pooled.clear();
  batches.clear();
  batch_buffers_.clear();
  batch_indices_.clear();
  batch_arrays_.clear();
  skipped = 0;
  for (int b = 0; b < spec.batches; ++b) add_batch();
}

std::int64_t Workload::draw_index(std::int64_t rows) {
  if (spec.translated && random.chance(0.3)) return random.pick({no_row, padding_row});
  if (spec.bad_indices && random.chance(0.15)) {
    const std::int64_t top = INT64_MAX >> (64 - (16 << static_cast<int>(spec.index_type)));
    const std::int64_t wraps_to_zero = spec.index_type == IndexType::int64 ? 1LL << 32 : rows;
    return random.pick<std::int64_t>({-1, rows, top, -top - 1, wraps_to_zero});
  }
  return random.chance(spec.hot_share) ? rows - 1 : random.between(0, rows - 1);
}

std::vector<std::int64_t> Workload::draw_lengths() {
  const auto kind =
      spec.lengths == Lengths::mixed ? static_cast<Lengths>(random.between(0, 4)) : spec.lengths;
  std::vector<std::int64_t> lengths(spec.bags, 1);
  if (spec.pooling == Pooling::none || lengths.empty()) return lengths;
  // Kernels that take several bags at once treat the two ends apart.
  const auto some_bag = [&]() -> std::int64_t& {
    return lengths[random.pick<std::int64_t>({0, spec.bags - 1, random.between(0, spec.bags - 1)})];
  };
  if (spec.form == Bags::Form::fixed) {
    lengths.assign(spec.bags, spec.longest_bag);
  } else if (kind == Lengths::random) {
    for (std::int64_t& length : lengths) length = random.between(0, spec.longest_bag);
  } else if (kind == Lengths::mostly_short) {
    for (std::int64_t& length : lengths) length = random.between(0, 3) / 2 * random.between(1, 2);
    for (std::int64_t length = 3; length <= spec.longest_bag + 1; ++length) some_bag() = length;
  } else if (kind == Lengths::nearly_one_hot) {
    --some_bag();
    ++some_bag();
  } else if (kind != Lengths::ones) {
    lengths.assign(spec.bags, random.between(1, std::max<std::int64_t>(1, spec.longest_bag)));
    if (kind == Lengths::one_odd) some_bag() += random.pick({-1, 1, 7});
  }
  return lengths;
}

model::Batch Workload::draw_lookups() {
  model::Batch batch{.offsets = {0}, .features = features_of(spec)};
  const bool pools = spec.pooling != Pooling::none;
  for (const Feature& feature : batch.features) {
    for (const std::int64_t length : draw_lengths()) {
      for (std::int64_t left = length; left > 0; --left) {
        batch.indices.push_back(draw_index(model_tables[feature.table].rows()));
      }
      batch.offsets.push_back(std::ssize(batch.indices));
    }
  }
  if (spec.stray_indices && pools && spec.form != Bags::Form::starts) {
    batch.indices.insert(batch.indices.end(), {0, -7, 0});
  }
  return batch;
}

Bags Workload::bags_view(const model::Batch& batch) {
  if (spec.pooling == Pooling::none) return {};
  if (spec.form == Bags::Form::fixed) {
    return Bags::fixed(std::ssize(batch.offsets) - 1, spec.longest_bag);
  }
  const IndexType least = batch.offsets.back() > INT16_MAX ? IndexType::int32 : IndexType::int16;
  batch_indices_.emplace_back(bag_values(spec.form, batch.offsets), std::max(spec.bag_type, least),
                              spec.layout.placement);
  return {.form = spec.form, .values = batch_indices_.back().view()};
}

std::span<const std::int32_t> Workload::winners_view(const model::Pooled& result) {
  std::vector<std::int32_t> winners;
  bool any = false;
  for (const std::optional<std::int32_t>& winner : result.winners) {
    winners.push_back(winner.value_or(0));
    any = any || winner.has_value();
  }
  if (!any) return {};
  batch_buffers_.emplace_back(Buffer::of(winners, spec.layout.placement)).seal();
  return batch_buffers_.back().as<const std::int32_t>();
}

void Workload::add_batch() {
  model::Batch& numbers = model_batches.emplace_back(draw_lookups());
  const Placement placement = spec.layout.placement;
  Batch& batch = batches.emplace_back();
  batch.lookups = {
      .indices = batch_indices_.emplace_back(numbers.indices, spec.index_type, placement).view(),
      .bags = bags_view(numbers),
      .pooling = spec.pooling,
      .padding_idx = spec.padding_idx,
      .skip_bad_indices = spec.bad_indices,
      .features = spec.features,
      .translated = spec.translated && spec.features.empty()};

  if (spec.sample_weights) {
    const std::int64_t count = std::ssize(numbers.indices);
    const Array weights(*spec.sample_weights, random_values(random, 1, count), count, {placement});
    batch.lookups.sample_weights = batch_arrays_.emplace_back(weights).seal().vector();
    for (std::int64_t i = 0; i < count; ++i) numbers.weights.push_back(weights.at(0, i));
  }

  const std::int64_t width = model::output_width(model_tables, numbers.features);
  const std::int64_t rows = spec.broadcast_gradient ? 1 : spec.bags;
  const Array gradient(spec.output, random_values(random, rows, width, spec.special_values), width,
                       spec.layout);
  batch.grad_output = batch_arrays_.emplace_back(gradient).seal().matrix();
  numbers.grad_output = gradient.values();
  if (spec.broadcast_gradient) {
    batch.grad_output.rows = spec.bags;
    batch.grad_output.stride_bytes = 0;
    numbers.grad_output = model::Grid(spec.bags, numbers.grad_output[0]);
  }

  batch.winners = winners_view(pooled.emplace_back(model::forward(model_tables, numbers)));
  skipped += pooled.back().skipped;
}

}  // namespace bagjit::test
