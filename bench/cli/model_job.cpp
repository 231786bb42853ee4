// Requests on a model file.
#include <algorithm>

#include "bagjit/ids.hpp"
#include "bagjit/model.hpp"
#include "files/description.hpp"
#include "job.hpp"
#include "random.hpp"

namespace bagjit::cli {
namespace {

// What a feature's generated indices are drawn from.
struct Range {
  std::int64_t rows;
  std::span<const std::int64_t> ids;  // of those rows, if the table has a map of them
};

Range range_of(const Table& table) {
  if (table.ids != nullptr)
    return {std::max<std::int64_t>(std::ssize(table.ids->ids()), 1), table.ids->ids()};
  return {table.row_map ? std::ssize(*table.row_map) : table.weight.rows, {}};
}

class ModelJob final : public Job {
 public:
  explicit ModelJob(const Source& source)
      : source_(source),
        settings_(source.settings()),
        file_(settings_.model),
        features_(std::ssize(file_.model().features)),
        random_(settings_.seed, "indices") {
    source.has_file() ? read_request() : generate_request();
  }

  void run(const Execution& /*execution*/) override {
    model_.value().run(request_, output_.mutable_matrix());
  }

  safetensors::Contents compute(const Execution& execution) override {
    Signature signature{.output = settings_.out_dtype.value_or(Format::fp32),
                        .index_type = indices_.view.type,
                        .bags_type = bags_.view.type};
    if (weights_) signature.sample_weights = weights_.format();
    model_.emplace(settings_.model, signature,
                   settings_.huge_pages ? Loading::huge_pages : Loading::mapped,
                   Execution{.threads = execution.threads, .isa = execution.isa});
    for (const std::string& path : settings_.updates) model_->update(path);
    output_ = Array(signature.output, {samples_, model_->output_width()});
    run(execution);
    return {.tensors = {{"output", output_.tensor()}}};
  }

  void redraw() override {
    const std::int64_t each = std::ssize(indices_.values) / features_;
    for (std::int64_t f = 0; each != 0 && f < features_; ++f) {
      const Model& model = file_.model();
      const Range range = range_of(model.tables[model.features[f].feature.table].table);
      if (range.rows == 0) source_.fail("a table has no rows to look up");
      const std::span own = indices_.values.subspan(f * each, each);
      random_.draw_indices(own, range.rows, settings_.distribution);
      for (std::int64_t& index : own) index = range.ids.empty() ? index : range.ids[index];
    }
  }

  [[nodiscard]] Record describe() const override {
    return {{"model", files::hexadecimal(model_.value().version())},
            {"tables", std::ssize(file_.model().tables)},
            {"features", features_},
            {"bags", samples_},
            {"lookups", lookups()},
            {"out_dtype", name(output_.format())}};
  }
  [[nodiscard]] std::int64_t lookups() const override { return indices_.view.size; }
  [[nodiscard]] bool has_fp64() const override {
    const auto is_fp64 = [](const auto& each) { return each.table.weight.format == Format::fp64; };
    return output_.format() == Format::fp64 || std::ranges::any_of(file_.model().tables, is_fp64);
  }

 private:
  void generate_request() {
    samples_ = settings_.bags;
    const std::int64_t length = settings_.bag_length.value_or(1);
    source_.require_at_most("the count of bags", features_ * samples_, max_lookups);
    source_.require_at_most("the count of lookups", features_ * samples_ * length, max_lookups);
    if (is_unpooled() && length != 1) source_.fail("--bag-length must be 1: no feature pools");
    indices_ = Integers::zeros({features_ * samples_ * length});
    request_ = {indices_.view, Bags::fixed(features_ * samples_, length)};
    redraw();
  }

  void read_request() {
    indices_ = source_.integers("indices");
    if (source_.has("per_sample_weights")) weights_ = source_.floats("per_sample_weights");
    request_ = {indices_.view, {}, weights_.vector()};
    const bool has_offsets = source_.has("offsets");
    if (is_unpooled()) {
      if (has_offsets || source_.has("lengths")) source_.fail("it has bags, but no feature pools");
      samples_ = indices_.view.size / features_;
      return;
    }
    bags_ = source_.integers(has_offsets || !source_.has("lengths") ? "offsets" : "lengths");
    request_.bags = has_offsets ? Bags::offsets(bags_.view) : Bags::lengths(bags_.view);
    samples_ = std::max<std::int64_t>(bags_.view.size - (has_offsets ? 1 : 0), 0) / features_;
  }

  [[nodiscard]] bool is_unpooled() const {
    const auto pools = [](const auto& each) { return each.feature.pooling != Pooling::none; };
    return std::ranges::none_of(file_.model().features, pools);
  }

  const Source& source_;
  const Settings& settings_;
  ModelFile file_;
  std::int64_t features_;
  Random random_;
  std::int64_t samples_ = 0;
  Integers indices_;
  Integers bags_;
  Array weights_;
  Request request_;
  std::optional<PreparedModel> model_;
  Array output_;
};

}  // namespace

std::unique_ptr<Job> make_model(const Source& source) { return std::make_unique<ModelJob>(source); }

}  // namespace bagjit::cli
