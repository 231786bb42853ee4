// Serving a model while it changes.
//
// Runs find their plan through one pointer. A delta first swaps in a plan that reads its rows from
// the delta itself. Once no run has the old plan, nothing reads those rows in the tables, so they
// are rewritten there, and a plain plan is swapped back in. No table is ever held twice.
#include <algorithm>

#include "model/callers_code.hpp"
#include "model/finite.hpp"
#include "model/served_scores.hpp"
#include "model/served_version.hpp"
#include "model/stored_model.hpp"
#include "runtime/readers.hpp"

namespace bagjit {
namespace {

// A server's object, with the attachments that it may refer to.
struct Built {
  std::shared_ptr<const HeldExtras> extras;
  std::shared_ptr<void> object{};
};

std::shared_ptr<void> object_in(const std::shared_ptr<Built>& built) {
  return {built, built->object.get()};
}

// Saving refuses such values, but a file may have another writer. It can be opened, so that its
// other rows are not lost, and never replaces what is being served.
void require_finite(const StoredModel& stored) {
  stored.require_finite();
  std::ranges::for_each(stored.model().features, require_finite_positions);
}

void require_finite(const Delta& delta) {
  for (std::size_t t = 0; const Change& change : delta.changes) {
    const files::StoredTable& table = delta.file.description.tables[t++];
    if (const auto i = first_not_finite(table.format, table.width, change.bytes, change.count))
      refuse_row(table.name, read<std::int64_t>(change.rows, *i), not_finite);
  }
  std::ranges::for_each(delta.result.features, require_finite_positions);
}

}  // namespace

class PreparedModel::State {
 public:
  State(const std::string& path, const Signature& signature, const ModelOptions& options)
      : options_(options),
        stored_(load(open(path), path, false)),
        service_(stored_->model(), signature, options.execution),
        columns_(columns_of(stored_->model())),
        owned_(std::make_unique<ServedVersion>(service_, stored_->model(), stored_->version(),
                                               stored_->overlays())),
        current_(owned_.get()) {
    for (const FeatureColumns& feature : columns_) width_ += feature.sequence ? 0 : feature.width;
    owned_->object = build(stored_->description(), stored_->extras(), false);
  }

  ModelReport run(const Request& request, const MutableMatrix& output,
                  std::span<const MutableMatrix> sequences) const {
    const Readers::Inside inside(readers_);
    const ServedVersion& version = *current_.load();
    ModelReport report{version.run(request, output, sequences), version.object};
    report.version = version.number;
    return report;
  }

  void prefetch(const Request& request) const {
    const Readers::Inside inside(readers_);
    current_.load()->prefetch(request);
  }

  void update(const std::string& path) {
    const std::scoped_lock only_writer(readers_.writer());
    OpenedFile file = open(path);
    file.description.base ? apply(std::move(file)) : swap(load(std::move(file), path, true));
    changed_share_ = stored_->changed_share();
  }

  // Calls body(the feature's place) on one version.
  template <class Body>
  ModelReport on_feature(std::int64_t feature, Body body) const {
    const Readers::Inside inside(readers_);
    const ServedVersion& version = *current_.load();
    ModelReport report{body(version.place_of(feature)), version.object};
    report.version = version.number;
    return report;
  }

  [[nodiscard]] std::uint64_t version() const {
    const Readers::Inside inside(readers_);
    return current_.load()->number;
  }
  [[nodiscard]] std::span<const FeatureColumns> columns() const { return columns_; }

  [[nodiscard]] std::int64_t output_width() const { return width_; }

  [[nodiscard]] std::vector<FeatureCounts> counts() const {
    std::vector<FeatureCounts> all(columns_.size());
    for (unsigned group = 0; group < FeatureTallies::groups; ++group) {
      const FeatureTallies::Tally* tally = service_.tallies.of_group(group);
      for (FeatureCounts& counts : all) {
        counts.unknown += tally->unknown;  // first, so that it never passes `ids`
        counts.ids += tally->ids;
        counts.skipped += tally++->skipped;
      }
    }
    return all;
  }

  [[nodiscard]] CacheCounts cache_counts() const {
    CacheCounts counts = cache_tally_.sum();
    counts.changed_share = changed_share_;
    return counts;
  }

 private:
  [[nodiscard]] OpenedFile open(const std::string& path) const {
    const std::int64_t limit = options_.memory_limit;
    if (limit < 0)
      fail(ErrorCode::invalid_argument, "memory_limit = %ld: must not be negative", limit);
    return {path, options_.loading, limit != 0};
  }

  [[nodiscard]] std::unique_ptr<StoredModel> load(OpenedFile file, const std::string& path,
                                                  bool is_update) {
    const DiskSetting setting{options_.memory_limit, readers_, cache_tally_, path, is_update};
    return std::make_unique<StoredModel>(std::move(file), setting.limit != 0 ? &setting : nullptr);
  }

  // The last step of an update that can fail.
  [[nodiscard]] std::shared_ptr<void> build(const files::Description& next,
                                            const HeldExtras& extras, bool is_update = true) {
    if (options_.build == nullptr) return nullptr;
    const auto built = std::make_shared<Built>(Built{std::make_shared<HeldExtras>(extras)});
    const NewVersion version{next.version, extras.attachments(next),
                             is_update && next.attachments == stored_->description().attachments,
                             is_update ? built_.lock()->object : nullptr, built->extras};
    run_callers_code([&] { built->object = options_.build(version); });
    // A later version may take the object over, and it may still refer to these attachments.
    if (built->object == version.previous) {
      built->object = version.previous;
    } else if (built->object != nullptr) {
      built->object = object_in(std::make_shared<Built>(*built));
    }
    built_ = built;
    return object_in(built);
  }

  // `next` gets the version that it replaces, which no run uses any more.
  void publish(std::unique_ptr<ServedVersion>& next) {
    owned_.swap(next);
    current_ = owned_.get();
    readers_.wait_for_earlier();
  }

  void note_rows(std::span<const FeatureColumns> next) {
    for (std::size_t f = 0; f < next.size(); ++f) {
      if (columns_[f].rows != next[f].rows) std::atomic_ref(columns_[f].rows) = next[f].rows;
    }
  }

  void swap(std::unique_ptr<StoredModel> next) {
    require_same_interface(stored_->model(), next->model());
    require_finite(*next);
    next->succeed(*stored_);
    const std::vector<FeatureColumns> columns = columns_of(next->model());
    auto version =
        std::make_unique<ServedVersion>(service_, next->model(), next->version(), next->overlays());
    version->object = build(next->description(), next->extras());
    const NoFork no_fork;
    stored_.swap(next);
    note_rows(columns);
    publish(version);
  }

  void apply(OpenedFile file) {
    Delta delta = stored_->check(std::move(file));
    require_finite(delta);
    std::vector<const Overlay*> overlays;
    std::vector<const Overlay*> lasting;
    for (const Change& change : delta.changes) {
      lasting.push_back(change.on_disk != nullptr ? &change.on_disk->overlay : nullptr);
      overlays.push_back(change.overlay ? &*change.overlay : lasting.back());
    }
    const files::Description& next = delta.file.description;
    const std::vector<FeatureColumns> columns = columns_of(delta.result);
    auto meanwhile =
        std::make_unique<ServedVersion>(service_, delta.result, next.version, overlays);
    auto afterwards =
        std::make_unique<ServedVersion>(service_, delta.result, next.version, lasting);
    stored_->stage(delta);
    meanwhile->object = afterwards->object = build(next, delta.extras);
    const NoFork no_fork;
    note_rows(columns);
    publish(meanwhile);
    stored_->apply(delta);
    publish(afterwards);
  }

  Readers readers_;
  CacheTally cache_tally_;
  std::atomic<double> changed_share_ = 0;
  ModelOptions options_;
  std::unique_ptr<StoredModel> stored_;
  Service service_;
  std::vector<FeatureColumns> columns_;
  std::int64_t width_ = 0;
  std::weak_ptr<Built> built_;  // of the version that is served, which keeps it alive
  std::unique_ptr<ServedVersion> owned_;
  alignas(cache_line) std::atomic<const ServedVersion*> current_;
};

PreparedModel::PreparedModel(const std::string& path, const Signature& signature, Loading loading,
                             const Execution& execution)
    : PreparedModel(path, signature, ModelOptions{loading, execution}) {}

PreparedModel::PreparedModel(const std::string& path, const Signature& signature,
                             const ModelOptions& options)
    : state_(guarded([&] {
        return files::about_file("", path,
                                 [&] { return std::make_unique<State>(path, signature, options); });
      })) {}

PreparedModel::PreparedModel(PreparedModel&& other) noexcept = default;
PreparedModel& PreparedModel::operator=(PreparedModel&& other) noexcept = default;
PreparedModel::~PreparedModel() = default;

ModelReport PreparedModel::run(const Request& request, const MutableMatrix& output,
                               std::span<const MutableMatrix> sequences) const {
  return guarded([&] { return state_->run(request, output, sequences); });
}

void PreparedModel::prefetch(const Request& request) const {
  guarded([&] { state_->prefetch(request); });
}

CacheCounts PreparedModel::cache_counts() const noexcept { return state_->cache_counts(); }

void PreparedModel::update(const std::string& path) {
  guarded([&] { files::about_file("", path, [&] { state_->update(path); }); });
}

ModelReport PreparedModel::score(std::int64_t feature, const Indices& indices, const Bags& bags,
                                 const Matrix& queries, const MutableVector& scores) const {
  return guarded([&] {
    return state_->on_feature(feature, [&](const ServedVersion::Place& place) {
      return score_served(place, indices, bags, queries, scores);
    });
  });
}

ModelReport PreparedModel::score_all(std::int64_t feature, const Matrix& queries,
                                     const MutableMatrix& scores) const {
  return guarded([&] {
    return state_->on_feature(feature, [&](const ServedVersion::Place& place) {
      score_all_served(place, queries, scores);
      return Report{};
    });
  });
}

std::uint64_t PreparedModel::version() const noexcept { return state_->version(); }
std::span<const FeatureColumns> PreparedModel::features() const noexcept {
  return state_->columns();
}

std::int64_t PreparedModel::output_width() const noexcept { return state_->output_width(); }

std::vector<FeatureCounts> PreparedModel::counts() const {
  return guarded([&] { return state_->counts(); });
}

}  // namespace bagjit
