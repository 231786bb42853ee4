// Requests on a model file.
#include <algorithm>

#include "bagjit/model.hpp"
#include "job.hpp"
#include "model/stored_model.hpp"
#include "model/tensors.hpp"
#include "random.hpp"

namespace bagjit::cli {
namespace {

// What a table's generated indices are drawn from.
struct Range {
  std::int64_t rows;
  std::vector<std::int64_t> ids;  // of those rows, if the table has a map of them
};

Range range_of(const files::StoredTable& table, OpenedFile& file) {
  if (table.keying != files::Keying::ids || file.description.base)
    return {table.keying == files::Keying::row_map ? table.map_size : table.rows, {}};
  const void* const listed = take_tensor(file, ids_entry(table, table.stored_rows()));
  Range range{std::max<std::int64_t>(table.used_rows, 1), {}};
  for (std::int64_t row = 0; row < table.used_rows; ++row)
    range.ids.push_back(read<std::int64_t>(listed, row));
  return range;
}

// All that making requests needs. It reads no table, since one may not fit in memory.
struct Outline {
  explicit Outline(const std::string& path) {
    files::about_file("", path, [&] {
      OpenedFile file(safetensors::OpenFile(path).map());
      for (const files::StoredTable& each : file.description.tables) {
        ranges.push_back(range_of(each, file));
        has_fp64 |= each.format == Format::fp64;
      }
      for (const files::StoredFeature& each : file.description.features) {
        tables_read.push_back(each.feature.table);
        pools |= each.feature.pooling != Pooling::none;
      }
    });
  }

  std::vector<Range> ranges;
  std::vector<std::int64_t> tables_read;  // by feature
  bool has_fp64 = false;
  bool pools = false;
};

class ModelJob final : public Job {
 public:
  explicit ModelJob(const Source& source)
      : source_(source),
        settings_(source.settings()),
        loading_(settings_.huge_pages ? Loading::huge_pages : Loading::mapped),
        outline_(settings_.model),
        features_(std::ssize(outline_.tables_read)),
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
                   ModelOptions{.loading = loading_,
                                .execution = {.threads = execution.threads, .isa = execution.isa},
                                .memory_limit = settings_.memory_limit});
    for (const std::string& path : settings_.updates) model_->update(path);
    output_ = Array(signature.output, {samples_, model_->output_width()});
    run(execution);
    untimed_ = model_->cache_counts();
    return {.tensors = {{"output", output_.tensor()}}};
  }

  void redraw() override {
    const std::int64_t each = std::ssize(indices_.values) / features_;
    for (std::int64_t f = 0; each != 0 && f < features_; ++f) {
      const Range& range = outline_.ranges[outline_.tables_read[f]];
      if (range.rows == 0) source_.fail("a table has no rows to look up");
      const std::span own = indices_.values.subspan(f * each, each);
      random_.draw_indices(own, range.rows, settings_.distribution);
      for (std::int64_t& index : own) index = range.ids.empty() ? index : range.ids[index];
    }
  }

  [[nodiscard]] Record describe() const override {
    return {{"model", files::hexadecimal(model_.value().version())},
            {"tables", std::ssize(outline_.ranges)},
            {"features", features_},
            {"bags", samples_},
            {"lookups", lookups()},
            {"out_dtype", name(output_.format())}};
  }
  [[nodiscard]] Record describe_timed_calls() const override {
    if (settings_.memory_limit == 0) return {};
    const CacheCounts counts = model_.value().cache_counts();
    const auto hits = static_cast<double>(counts.hits - untimed_.hits);
    const auto misses = static_cast<double>(counts.misses - untimed_.misses);
    return {{"memory_limit", settings_.memory_limit},
            {"hit_rate", misses == 0 ? 1 : hits / (hits + misses)},
            {"bytes_read", counts.bytes_read - untimed_.bytes_read}};
  }
  [[nodiscard]] std::int64_t lookups() const override { return indices_.view.size; }
  [[nodiscard]] bool has_fp64() const override {
    return output_.format() == Format::fp64 || outline_.has_fp64;
  }

 private:
  void generate_request() {
    samples_ = settings_.bags;
    const std::int64_t length = settings_.bag_length.value_or(1);
    source_.require_at_most("the count of bags", features_ * samples_, max_lookups);
    source_.require_at_most("the count of lookups", features_ * samples_ * length, max_lookups);
    if (!outline_.pools && length != 1) source_.fail("--bag-length must be 1: no feature pools");
    indices_ = Integers::zeros({features_ * samples_ * length});
    request_ = {indices_.view, Bags::fixed(features_ * samples_, length)};
    redraw();
  }

  void read_request() {
    indices_ = source_.integers("indices");
    if (source_.has("per_sample_weights")) weights_ = source_.floats("per_sample_weights");
    request_ = {indices_.view, {}, weights_.vector()};
    const bool has_offsets = source_.has("offsets");
    if (!outline_.pools) {
      if (has_offsets || source_.has("lengths")) source_.fail("it has bags, but no feature pools");
      samples_ = indices_.view.size / features_;
      return;
    }
    bags_ = source_.integers(has_offsets || !source_.has("lengths") ? "offsets" : "lengths");
    request_.bags = has_offsets ? Bags::offsets(bags_.view) : Bags::lengths(bags_.view);
    samples_ = std::max<std::int64_t>(bags_.view.size - (has_offsets ? 1 : 0), 0) / features_;
  }

  const Source& source_;
  const Settings& settings_;
  Loading loading_;
  Outline outline_;
  std::int64_t features_;
  Random random_;
  std::int64_t samples_ = 0;
  Integers indices_;
  Integers bags_;
  Array weights_;
  Request request_;
  std::optional<PreparedModel> model_;
  CacheCounts untimed_;
  Array output_;
};

}  // namespace

std::unique_ptr<Job> make_model(const Source& source) { return std::make_unique<ModelJob>(source); }

}  // namespace bagjit::cli
