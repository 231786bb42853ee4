#include "workload.hpp"

#include <algorithm>
#include <numeric>

#include "dlrm_v2.hpp"
#include "packed_table.hpp"

namespace bagjit::cli {

using std::to_string;

std::int64_t rows_needed(const Source& source, const Integers& indices, std::int64_t count) {
  const Settings& settings = source.settings();
  if (settings.rows) return *settings.rows;
  std::int64_t last = std::clamp<std::int64_t>(settings.padding_idx.value_or(0), 0, max_rows - 1);
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t index = indices.at(i);
    if (index < max_rows) {
      last = std::max(last, index);
    } else if (!settings.skip_bad_indices) {
      source.fail("indices[" + to_string(i) + "] = " + to_string(index) + ": must be below " +
                  to_string(max_rows) + ", the most rows that a table can have");
    }
  }
  return last + 1;
}

Workload::Workload(const Source& source)
    : source_(&source),
      settings_(&source.settings()),
      random_(settings_->seed, "indices"),
      width_(settings_->width.value_or(default_width)),
      dtype_(settings_->dtype.value_or(default_dtype)) {
  if (source.has_file()) {
    read_lookups();
    read_table_shape();
    require_room();
  } else {
    generate_lookups();
  }
}

// Returns each table's bag length.
std::vector<std::int64_t> Workload::plan_tables() {
  if (!settings_->dlrm_v2) {
    rows_ = {settings_->rows.value_or(default_rows)};
    return {settings_->bag_length.value_or(default_bag_length)};
  }
  using bench::dlrm_v2::bag_lengths, bench::dlrm_v2::rows;
  std::vector<std::int64_t> lengths;
  for (std::int64_t table = 0; table < settings_->tables.value_or(rows.size()); ++table) {
    features_.push_back(
        {.table = table, .pooling = settings_->mode, .padding_idx = settings_->padding_idx});
    rows_.push_back(std::min(rows[table % rows.size()], settings_->max_rows));
    lengths.push_back(settings_->bag_length.value_or(bag_lengths[table % rows.size()]));
  }
  return lengths;
}

// For the large arrays that the command will make, before the time is spent on the first.
void Workload::require_room() const {
  const Settings& settings = *settings_;
  const std::int64_t rows = std::reduce(rows_.begin(), rows_.end());
  const std::int64_t bags = bag_count_ * std::ssize(rows_);
  const Format stored = settings.format.value_or(dtype_);
  const Format result = settings.out_dtype.value_or(is_packed(stored) ? Format::fp32 : stored);
  const std::int64_t outputs = settings.mode == Pooling::none ? lookup_count_ : bags;
  double bytes = 0;
  if (!source_->has_file())
    bytes += static_cast<double>((lookup_count_ + bags) * sizeof(std::int64_t));
  if (settings.pools()) {
    bytes += bytes_of(result, outputs, width_);
  } else if (!source_->has("grad_output")) {
    bytes += bytes_of(dtype_, outputs, width_);
  }
  const bool backward = settings.command == Command::backward;
  if (!stored_table_ && (!backward || settings.mode == Pooling::max)) {
    bytes += bytes_of(dtype_, rows, width_);
  }
  if (stored != dtype_) bytes += bytes_of(stored, rows, width_);
  if (backward && !settings.sparse) bytes += bytes_of(result, rows, width_);
  if (settings.command == Command::train) {
    const StateSize state = state_size(settings.optimizer.rule, rows, width_);
    bytes += static_cast<double>((state.first_moment + state.second_moment) * sizeof(float));
  }
  source_->require_room(bytes);
}

void Workload::generate_lookups() {
  const std::vector<std::int64_t> lengths = plan_tables();
  if (lengths.size() > 1 && settings_->mode == Pooling::none)
    source_->fail("--mode none needs --tables 1: several tables share a row only by pooling");
  bag_count_ = settings_->bags;
  source_->require_at_most("the count of bags", bag_count_ * std::ssize(lengths), max_lookups);
  lookup_count_ = bag_count_ * std::reduce(lengths.begin(), lengths.end());
  source_->require_at_most("the count of lookups", lookup_count_, max_lookups);
  require_room();
  indices_ = Integers::zeros({lookup_count_});
  offsets_ = Integers::zeros({bag_count_ * std::ssize(lengths) + 1});
  for (std::int64_t bag = 0; bag + 1 < offsets_.view.size; ++bag) {
    offsets_.values[bag + 1] = offsets_.values[bag] + lengths[bag / bag_count_];
  }
  bags_ = Bags::offsets(offsets_.view);
  if (settings_->weighted) {
    sample_weights_ = source_->generate("per_sample_weights", Format::fp32, {lookup_count_});
  }
  redraw();
}

void Workload::redraw() {
  if (source_->has_file()) return;
  for (std::size_t table = 0; table < tables(); ++table) {
    const std::int64_t begin = offsets_.values[table * bag_count_];
    const std::int64_t end = offsets_.values[(table + 1) * bag_count_];
    random_.draw_indices(indices_.values.subspan(begin, end - begin), rows_[table],
                         settings_->distribution);
  }
}

void Workload::read_lookups() {
  indices_ = source_->integers("indices");
  lookup_count_ = indices_.view.size;
  if (source_->has("per_sample_weights")) sample_weights_ = source_->floats("per_sample_weights");
  if (settings_->mode != Pooling::none) read_bags();
}

void Workload::read_bags() {
  const Shape& shape = indices_.shape;
  if (shape.size() == 2 && !source_->has("offsets") && !source_->has("lengths")) {
    bag_count_ = shape[0];
    source_->require_at_most("indices has shape " + to_text(shape) + ", so the count of bags",
                             bag_count_, max_lookups);
    bags_ = Bags::fixed(shape[0], shape[1]);
    return;
  }
  if (source_->has("lengths") && !source_->has("offsets")) return read_lengths();
  offsets_ = source_->integers("offsets");
  if (shape.size() != 1) {
    source_->fail("indices has shape " + to_text(shape) + ": must be [N] beside offsets");
  }
  if (offsets_.shape.size() != 1 || offsets_.view.size == 0) {
    source_->fail("offsets has shape " + to_text(offsets_.shape) + ": must be [B + 1]");
  }
  bag_count_ = offsets_.view.size - 1;
  bags_ = Bags::offsets(offsets_.view);
  const std::int64_t end = offsets_.at(bag_count_);
  if (end >= 0 && end < lookup_count_) {
    source_->note("offsets ends at " + to_string(end) + " of " + to_string(lookup_count_) +
                  " indices, so the rest are in no bag; if it holds each bag's start, append " +
                  to_string(lookup_count_));
    lookup_count_ = end;
  }
}

void Workload::read_lengths() {
  const Integers lengths = source_->integers("lengths");
  if (indices_.shape.size() != 1 || lengths.shape.size() != 1) {
    source_->fail("indices and lengths have shapes " + to_text(indices_.shape) + " and " +
                  to_text(lengths.shape) + ": must be [N] and [B]");
  }
  bag_count_ = lengths.view.size;
  offsets_ = Integers::zeros({bag_count_ + 1});
  bags_ = Bags::offsets(offsets_.view);
  for (std::int64_t bag = 0; bag < bag_count_; ++bag) {
    const std::int64_t left = lookup_count_ - offsets_.values[bag];
    if (lengths.at(bag) < 0 || lengths.at(bag) > left) {
      source_->fail("lengths[" + to_string(bag) + "] = " + to_string(lengths.at(bag)) +
                    ": must be in [0, " + to_string(left) + "], the indices left");
    }
    offsets_.values[bag + 1] = offsets_.values[bag] + lengths.at(bag);
  }
  const std::int64_t end = offsets_.values[bag_count_];
  if (end == lookup_count_) return;
  source_->note("lengths add up to " + to_string(end) + " of " + to_string(lookup_count_) +
                " indices, so the rest are in no bag");
  lookup_count_ = end;
}

void Workload::read_table_shape() {
  if (source_->has("weight")) {
    stored_table_ = settings_->pools() ? read_pooled_table(*source_) : source_->table("weight");
    source_->check_flags("weight", stored_table_);
    rows_ = {stored_table_.rows()};
    width_ = stored_table_.width();
    dtype_ = stored_table_.format();
    return;
  }
  rows_ = {rows_needed(*source_, indices_, lookup_count_)};
  if (source_->has("grad_output")) {
    source_->require_width("grad_output");
    const Array gradient = source_->floats("grad_output");
    width_ = settings_->width.value_or(gradient.width());
    dtype_ = settings_->dtype.value_or(gradient.format());
  }
}

std::vector<Array> Workload::load_tables() const {
  if (stored_table_) return {stored_table_};
  std::vector<Array> loaded;
  for (std::size_t i = 0; i < tables(); ++i) {
    loaded.push_back(source_->generate(tensor_name("weight", i), dtype_, table_shape(i)));
  }
  return loaded;
}

std::string Workload::tensor_name(const std::string& base, std::size_t table) const {
  return tables() == 1 ? base : base + "." + to_string(table);
}

Lookups Workload::lookups() const {
  Lookups lookups{.indices = indices_.view,
                  .bags = bags_,
                  .sample_weights = sample_weights_.vector(),
                  .skip_bad_indices = settings_->skip_bad_indices,
                  .features = features_};
  if (features_.empty()) {
    lookups.pooling = settings_->mode;
    lookups.padding_idx = settings_->padding_idx;
  }
  return lookups;
}

Shape Workload::output_shape() const {
  Shape shape = settings_->mode == Pooling::none ? indices_.shape : Shape{bag_count_};
  shape.push_back(width_ * std::ssize(rows_));
  return shape;
}

Record Workload::describe() const {
  Record record{{"mode", name_in(mode_names, settings_->mode)},
                {"dtype", name(dtype_)},
                {"tables", std::ssize(rows_)},
                {"rows", std::reduce(rows_.begin(), rows_.end())},
                {"width", width_},
                {"bags", bag_count_},
                {"lookups", lookup_count_}};
  if (!source_->has_file()) {
    record.emplace_back("distribution", name_in(distribution_names, settings_->distribution));
  }
  if (!features_.empty()) record.emplace_back("max_rows", settings_->max_rows);
  return record;
}

}  // namespace bagjit::cli
