#include "model/stored_model.hpp"

#include <algorithm>

#include "model/hashes.hpp"
#include "model/memory_ceiling.hpp"
#include "model/tensors.hpp"
#include "plan/call.hpp"

namespace bagjit {
namespace {

using files::FormatError;
using files::hexadecimal;
using files::StoredTable;

constexpr std::size_t longest_history = 1 << 16;
constexpr std::int64_t bytes_for_an_id = 19;  // in a map, besides those that the file has for it

OpenedFile read_whole(const safetensors::OpenFile& file) {
  auto bytes = static_cast<std::int64_t>(file.size());
  if (bytes >= least_checked_bytes) {
    const files::Description description = files::from_metadata(file.read_metadata());
    for (const StoredTable& table : description.tables)
      bytes += description.base ? 0 : bytes_for_an_id * std::min(table.used_rows, bytes / 8);
    require_memory(bytes, description.base ? "update to a whole model instead"
                                           : "serve it from disk, with a memory_limit");
  }
  return OpenedFile(file.read());
}

OpenedFile open_as(const std::string& path, Loading loading, bool is_limited) {
  if (loading > Loading::mapped)
    fail(ErrorCode::invalid_argument, "loading = %d: must be a Loading", static_cast<int>(loading));
  if (is_limited && loading == Loading::mapped)
    fail(ErrorCode::invalid_argument, "memory_limit: must not be set for a model that is mapped");
  safetensors::OpenFile file(path);
  if (is_limited) {
    OpenedFile reserved(std::move(file).reserve());
    return reserved.description.base ? read_whole(*reserved.unread) : std::move(reserved);
  }
  if (loading == Loading::mapped) {
    OpenedFile mapped(file.map());
    mapped.mapped_from = file.duplicate();
    if (!mapped.description.base) return mapped;
  }
  return read_whole(file);
}

}  // namespace

void require_own_version(const files::Description& description) {
  if (version_of(description) == description.version) return;
  throw FormatError("its version is not the hash of its description: the header was changed");
}

OpenedFile::OpenedFile(const std::string& path, Loading loading, bool is_limited)
    : OpenedFile(open_as(path, loading, is_limited)) {}

OpenedFile::OpenedFile(safetensors::MappedFile file)
    : MappedFile(std::move(file)), description(files::from_metadata(metadata)) {
  if (const auto fault = files::inconsistency(description)) throw FormatError(*fault);
  metadata.clear();
}

StoredModel::StoredModel(OpenedFile file, const DiskSetting* limited) : file_(std::move(file)) {
  if (file_.description.base) {
    throw FormatError("it is a delta: open the model of version " +
                      hexadecimal(*file_.description.base) + ", and then apply it");
  }
  if (limited != nullptr && file_.unread == nullptr)
    throw FormatError("the file changed while it was read");
  if (limited != nullptr) account_.emplace(file_, description(), *limited);
  for (const StoredTable& table : description().tables) tables_.emplace_back(table, file_);
  extras_ = HeldExtras(description(), file_, {});
  require_all_taken(file_);
  require_own_version(description());
  for (std::size_t t = 0; const StoredTable& table : description().tables) {
    tables_[t].load(table, file_, account_ ? account_->disk_of(t) : nullptr, t);
    model_.tables.push_back({table.name, tables_[t++].view()});
  }
  model_.features = extras_.features(description());
  model_.attachments = extras_.attachments(description());
  history_.push_back(version());
  file_.mapped_from.reset();
  file_.unread.reset();
}

std::vector<const Overlay*> StoredModel::overlays() const {
  std::vector<const Overlay*> all;
  for (const HeldTable& table : tables_) all.push_back(table.overlay());
  return all;
}

void StoredModel::require_finite() const {
  for (std::size_t t = 0; t < tables_.size(); ++t)
    tables_[t].require_finite(description().tables[t]);
}

const Model& StoredModel::lend() const {
  if (!is_lent_) is_lent_ = true;  // threads that call this often then share the cache line
  return model_;
}

void StoredModel::succeed(const StoredModel& earlier) {
  const auto own = std::ranges::find(earlier.history_, version());
  if (own != earlier.history_.end()) history_.assign(earlier.history_.begin(), own + 1);
  extras_.share_with(earlier.extras_);
  model_.features = extras_.features(description());
  model_.attachments = extras_.attachments(description());
}

// Files of the first format hold the rows without an id too, and count them in their version.
std::uint64_t StoredModel::version_if_saved() const {
  files::Description saved = description();
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    StoredTable& table = saved.tables[t];
    if (table.keying != files::Keying::ids || table.leading_rows() == table.used_rows) continue;
    table.hash -= tables_[t].hash_of(table.used_rows, table.rows);
    table.only_used = true;
  }
  return version_of(saved);
}

void StoredModel::require_base_of(const files::Description& next) const {
  const std::uint64_t base = next.base.value();
  if (base == version()) return;
  const std::uint64_t saved = version_if_saved();
  if (base == saved) return;
  const auto refuse = [&](ErrorCode code, const char* cause) {
    throw Error(code, "it leads from version " + hexadecimal(base) + " to " +
                          hexadecimal(next.version) + ", and the model is at " +
                          hexadecimal(version()) + ": " + cause);
  };
  const auto is_this_step = [&](std::uint64_t from, std::uint64_t to) {
    return from == base && to == next.version;
  };
  if (next.version == version() || next.version == saved || next.version == history_.front() ||
      std::ranges::adjacent_find(history_, is_this_step) != history_.end())
    refuse(ErrorCode::already_applied, "it has been applied already");
  if (std::ranges::count(history_, base) != 0 || difference_in_form(description(), next))
    refuse(ErrorCode::wrong_base, "it is for another base");
  refuse(ErrorCode::too_early, "it is out of order, and needs the files that lead to its base");
}

void StoredModel::require_same_views(const files::Description& next) const {
  const auto refuse = [](const char* what, const std::string& name) {
    throw Error(ErrorCode::wrong_base,
                std::string("it changes the ") + what + safetensors::quoted(name) +
                    ", which operations made from model() would miss: open the file again and "
                    "apply its deltas before calling model(), or serve it as a PreparedModel");
  };
  for (std::size_t t = 0; const StoredTable& table : next.tables) {
    const StoredTable& before = description().tables[t++];
    if (table.scale != before.scale) refuse("scale of table ", table.name);
    if (table.rows != before.rows) refuse("capacity of table ", table.name);
  }
  for (std::size_t f = 0; const files::StoredFeature& feature : next.features) {
    if (feature.position_weights != description().features[f++].position_weights)
      refuse("position weights of feature ", feature.name);
  }
}

Delta StoredModel::check(OpenedFile file) {
  Delta delta{std::move(file)};
  const files::Description& next = delta.file.description;
  if (!next.base) throw FormatError("it is a whole model, not a delta");
  require_base_of(next);
  if (const auto difference = difference_in_form(description(), next))
    throw FormatError("it changes " + *difference + ", which a delta cannot");
  require_own_version(next);
  if (is_lent_) require_same_views(next);
  bool writes = false;
  for (std::size_t t = 0; const StoredTable& after : next.tables) {
    const StoredTable& before = description().tables[t];
    const Change& change = delta.changes.emplace_back(tables_[t].check(before, after, delta.file));
    const HeldTable& result = change.resized != nullptr ? *change.resized : tables_[t];
    delta.result.tables.emplace_back(ModelTable{after.name, result.view()}).table.scale =
        after.scale;
    writes |= change.count != 0 || after.stored_rows() != before.stored_rows();
    ++t;
  }
  delta.extras = HeldExtras(next, delta.file, extras_);
  delta.result.features = delta.extras.features(next);
  delta.result.attachments = delta.extras.attachments(next);
  require_all_taken(delta.file);
  if (account_) {
    const std::vector<ListedRows> rows(delta.changes.begin(), delta.changes.end());
    delta.added_bytes = account_->check(description(), next, rows);
  }
  if (writes) {
    file_.allow_writes();
    for (HeldTable& table : tables_) table.allow_writes();
  }
  if (history_.size() == 2 * longest_history)
    history_.erase(history_.begin(), history_.begin() + longest_history);
  if (history_.size() == history_.capacity()) history_.reserve(2 * history_.size());
  return delta;
}

void StoredModel::stage(Delta& delta) const noexcept {
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    tables_[t].stage(description().tables[t], delta.file.description.tables[t], delta.changes[t],
                     false);
  }
}

// A caller may hold references into the lists of `model_`, so those stay where they are.
void StoredModel::apply(Delta& delta) noexcept {
  if (account_) account_->charge(delta.added_bytes);
  for (std::size_t t = 0; t < tables_.size(); ++t) {
    tables_[t].apply(description().tables[t], delta.file.description.tables[t], delta.changes[t]);
    model_.tables[t].table = tables_[t].view();
  }
  for (std::size_t f = 0; ModelFeature & named : model_.features)
    named.feature = delta.result.features[f++].feature;
  model_.attachments.swap(delta.result.attachments);
  std::swap(extras_, delta.extras);
  history_.back() = *delta.file.description.base;
  file_.description = std::move(delta.file.description);
  file_.description.base.reset();
  history_.push_back(version());
}

ModelFile::ModelFile(const std::string& path, Loading loading)
    : stored_(guarded([&] {
        return files::about_file(
            "", path, [&] { return std::make_unique<StoredModel>(OpenedFile(path, loading)); });
      })) {}

ModelFile::ModelFile(ModelFile&& other) noexcept = default;
ModelFile& ModelFile::operator=(ModelFile&& other) noexcept = default;
ModelFile::~ModelFile() = default;

const Model& ModelFile::model() const noexcept { return stored_->lend(); }
std::uint64_t ModelFile::version() const noexcept { return stored_->version(); }

void ModelFile::apply(const std::string& delta_path) {
  guarded([&] {
    files::about_file("", delta_path, [&] {
      Delta delta = stored_->check(OpenedFile(delta_path, Loading::automatic));
      stored_->apply(delta);
    });
  });
}

}  // namespace bagjit
