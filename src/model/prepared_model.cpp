// Serving a model while it changes.
//
// Runs find their plan through one pointer. A delta first swaps in a plan that reads its rows from
// the delta itself. Once no run has the old plan, nothing reads those rows in the tables, so they
// are rewritten there, and a plain plan is swapped back in. No table is ever held twice.
#include "batch/request.hpp"
#include "model/finite.hpp"
#include "model/stored_model.hpp"
#include "plan/kept_plan.hpp"
#include "runtime/readers.hpp"

namespace bagjit {
namespace {

struct Version {
  std::uint64_t number;
  KeptPlan kept;
};

std::vector<FeatureColumns> columns_of(const Model& model) {
  std::vector<FeatureColumns> all;
  std::int64_t first = 0;
  for (const ModelFeature& named : model.features) {
    const std::int64_t width = model.tables[named.feature.table].table.weight.width;
    all.push_back({named.name, std::exchange(first, first + width), width});
  }
  return all;
}

bool is_unpooled(const ModelFeature& named) { return named.feature.pooling == Pooling::none; }

std::vector<Feature> served_features(const Model& model) {
  const bool pools = !std::ranges::all_of(model.features, is_unpooled);
  std::vector<Feature> all;
  for (const ModelFeature& named : model.features) {
    Feature& feature = all.emplace_back(named.feature);
    if (pools && is_unpooled(named)) {
      const Table& table = model.tables[feature.table].table;
      feature.pooling = Pooling::sum;
      feature.whole_values = true;
      if (table.ids == nullptr && !table.hashed) feature.padding_idx.reset();  // read as stored
    }
    feature.weighted &= feature.pooling == Pooling::sum;
  }
  return all;
}

// What a request would mean differently to the two, or null.
const char* difference_in_meaning(const Feature& was, const Table& old_table, const Feature& is,
                                  const Table& table) {
  if (old_table.weight.width != table.weight.width) return "width";
  if (was.pooling != is.pooling) return "pooling";
  if (old_table.hashed != table.hashed || (old_table.ids == nullptr) != (table.ids == nullptr))
    return "keys (rows, hashed or ids)";
  if (was.padding_idx != is.padding_idx) return "padding_idx";
  return was.weighted != is.weighted ? "sample weights" : nullptr;
}

// Callers must be able to go on with the same requests and outputs.
void require_same_interface(const Model& before, const Model& after) {
  const auto refuse = [](const std::string& where) {
    throw Error(ErrorCode::wrong_base, "its features differ from those being served in " + where +
                                           ": open it as a new PreparedModel");
  };
  if (!std::ranges::equal(before.features, after.features, {}, &ModelFeature::name,
                          &ModelFeature::name))
    refuse("their names or order");
  const std::vector<Feature> was = served_features(before);
  const std::vector<Feature> is = served_features(after);
  for (std::size_t i = 0; i < is.size(); ++i) {
    if (const char* const what = difference_in_meaning(was[i], before.tables[was[i].table].table,
                                                       is[i], after.tables[is[i].table].table))
      refuse(std::string("the ") + what + " of " + safetensors::quoted(after.features[i].name));
  }
}

// Saving refuses such rows, but a file may have another writer. It can be opened, so that its other
// rows are not lost, and never replaces what is being served.
void require_finite(const Model& model) {
  for (const ModelTable& named : model.tables) {
    const Matrix& weight = named.table.weight;
    if (const auto row = first_not_finite(weight.format, weight.width, weight.data, weight.rows))
      refuse_row(named.name, *row, not_finite);
  }
}

void require_finite(const Delta& delta) {
  for (std::size_t t = 0; const Change& change : delta.changes) {
    const files::StoredTable& table = delta.file.description.tables[t++];
    if (const auto i = first_not_finite(table.format, table.width, change.bytes, change.count))
      refuse_row(table.name, read<std::int64_t>(change.rows, *i), not_finite);
  }
}

}  // namespace

class PreparedModel::State {
 public:
  State(const std::string& path, const Signature& signature, Loading loading,
        const Execution& execution)
      : signature_(signature),
        loading_(loading),
        execution_(execution),
        stored_(std::make_unique<StoredModel>(OpenedFile(path, loading))),
        columns_(columns_of(stored_->model())),
        owned_(prepare(*stored_)),
        current_(owned_.get()) {
    if (signature.winners)
      fail(ErrorCode::invalid_argument, "signature.winners: must not be set, since nothing trains");
  }

  Report run(const Request& request, const MutableMatrix& output) const {
    const Readers::Inside inside(readers_);
    return run_request(current_.load()->kept.plan, request, output, {}, nullptr);
  }

  void update(const std::string& path) {
    const std::scoped_lock only_writer(readers_.writer());
    OpenedFile file(path, loading_);
    file.description.base ? apply(std::move(file)) : swap(std::move(file));
  }

  [[nodiscard]] std::uint64_t version() const {
    const Readers::Inside inside(readers_);
    return current_.load()->number;
  }
  [[nodiscard]] std::span<const FeatureColumns> columns() const { return columns_; }

 private:
  // With a delta, the plan is for its result.
  [[nodiscard]] std::unique_ptr<Version> prepare(const StoredModel& stored,
                                                 const Delta* delta = nullptr,
                                                 bool overlaid = false) const {
    std::vector<Table> tables;
    std::vector<const Overlay*> overlays;
    for (std::size_t t = 0; t < stored.model().tables.size(); ++t) {
      Table& table = tables.emplace_back(stored.model().tables[t].table);
      if (delta != nullptr) table.scale = delta->file.description.tables[t].scale;
      if (!overlaid) continue;
      const std::optional<Overlay>& overlay = delta->changes[t].overlay;
      overlays.push_back(overlay ? &*overlay : nullptr);
    }
    return std::unique_ptr<Version>(new Version{
        delta != nullptr ? delta->file.description.version : stored.version(),
        {tables, served_features(stored.model()), signature_, execution_, nullptr, overlays}});
  }

  // `next` gets the version that it replaces, which no run uses any more.
  void publish(std::unique_ptr<Version>& next) {
    owned_.swap(next);
    current_ = owned_.get();
    readers_.wait_for_earlier();
  }

  void swap(OpenedFile file) {
    auto next = std::make_unique<StoredModel>(std::move(file));
    require_same_interface(stored_->model(), next->model());
    require_finite(next->model());
    auto version = prepare(*next);
    const NoFork no_fork;
    stored_.swap(next);
    publish(version);
  }

  void apply(OpenedFile file) {
    Delta delta = stored_->check(std::move(file));
    require_finite(delta);
    auto meanwhile = prepare(*stored_, &delta, true);
    auto afterwards = prepare(*stored_, &delta);
    const NoFork no_fork;
    publish(meanwhile);
    stored_->apply(delta);
    publish(afterwards);
  }

  Signature signature_;
  Loading loading_;
  Execution execution_;
  std::unique_ptr<StoredModel> stored_;
  std::vector<FeatureColumns> columns_;
  std::unique_ptr<Version> owned_;
  alignas(cache_line) std::atomic<const Version*> current_;
  Readers readers_;
};

PreparedModel::PreparedModel(const std::string& path, const Signature& signature, Loading loading,
                             const Execution& execution)
    : state_(guarded([&] {
        return files::about_file(
            "", path, [&] { return std::make_unique<State>(path, signature, loading, execution); });
      })) {}

PreparedModel::PreparedModel(PreparedModel&& other) noexcept = default;
PreparedModel& PreparedModel::operator=(PreparedModel&& other) noexcept = default;
PreparedModel::~PreparedModel() = default;

Report PreparedModel::run(const Request& request, const MutableMatrix& output) const {
  return guarded([&] { return state_->run(request, output); });
}

void PreparedModel::update(const std::string& path) {
  guarded([&] { files::about_file("", path, [&] { state_->update(path); }); });
}

std::uint64_t PreparedModel::version() const noexcept { return state_->version(); }
std::span<const FeatureColumns> PreparedModel::features() const noexcept {
  return state_->columns();
}

std::int64_t PreparedModel::output_width() const noexcept {
  return features().back().first + features().back().width;
}

}  // namespace bagjit
