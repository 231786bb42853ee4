#include "model/stored_model.hpp"

#include "ids/id_table.hpp"
#include "model/hashes.hpp"
#include "model/tensors.hpp"
#include "plan/call.hpp"

namespace bagjit {
namespace {

using files::FormatError;
using files::hexadecimal;
using files::Keying;
using files::StoredTable;

[[noreturn]] void refuse_table(const StoredTable& table, const std::string& problem) {
  throw FormatError("table " + safetensors::quoted(table.name) + ": " + problem);
}

void require_own_version(const files::Description& description) {
  if (version_of(description) == description.version) return;
  throw FormatError("its version is not the hash of its description: the header was changed");
}

std::int64_t size_of_row(const StoredTable& table) {
  return layout(table.format).row_bytes(table.width);
}

void* row_in(const Table& table, std::int64_t row) {
  return const_cast<void*>(advance(table.weight.data, row * table.weight.stride_bytes));
}

// The overlay gets each id that has one of these rows afterwards, and then each that loses one.
void overlay_ids(Change& change, const StoredTable& after, const IdTable& before) {
  IdIndex& places = change.overlay->places;
  const auto row_at = [&](std::int64_t i) { return read<std::int64_t>(change.rows, i); };
  std::int64_t new_rows = 0;
  for (std::int64_t i = 0; i < change.count && row_at(i) < after.used_rows; ++i) {
    const auto id = read<std::int64_t>(change.ids, i);
    if (places.find(id) >= 0) refuse_table(after, "id " + std::to_string(id) + " has two rows");
    places.insert(id, i);
    new_rows += row_at(i) >= std::ssize(before.ids()) ? 1 : 0;
  }
  std::int64_t freed_rows = 0;
  for (std::int64_t i = 0; i < change.count; ++i)
    freed_rows += row_at(i) >= after.used_rows && row_at(i) < std::ssize(before.ids()) ? 1 : 0;
  if (std::ssize(before.ids()) + new_rows - freed_rows != after.used_rows)
    refuse_table(after, "the delta lacks a row that has come into use, or gone out of it");
  std::int64_t moved = 0;
  for (std::int64_t i = 0; i < change.count; ++i) {
    if (row_at(i) < after.used_rows)
      moved += before.index().find(read<std::int64_t>(change.ids, i)) >= 0 ? 1 : 0;
    if (row_at(i) >= std::ssize(before.ids())) continue;
    const std::int64_t old_id = before.ids()[row_at(i)];
    places.find(old_id) >= 0 ? static_cast<void>(--moved) : places.insert(old_id, change.count);
  }
  if (moved != 0) refuse_table(after, "the delta gives a second row to an id");
}

void apply_ids(const Change& change, std::int64_t used_rows, IdTable& ids) {
  for (std::int64_t row = used_rows; row < std::ssize(ids.ids()); ++row) ids.release(row);
  ids.keep_first(used_rows);
  const std::int64_t used_before = std::ssize(ids.ids());
  const auto for_new_ids = [&](auto visit) {
    for (std::int64_t i = 0; i < change.count; ++i) {
      const auto row = read<std::int64_t>(change.rows, i);
      const auto id = read<std::int64_t>(change.ids, i);
      if (row < used_before ? ids.ids()[row] != id : row < used_rows) visit(row, id);
    }
  };
  for_new_ids([&](std::int64_t row, std::int64_t /*id*/) {
    if (row < used_before) ids.release(row);
  });
  for_new_ids([&](std::int64_t row, std::int64_t id) { ids.assign(row, id); });
}

OpenedFile open_as(const std::string& path, Loading loading) {
  if (loading > Loading::mapped)
    fail(ErrorCode::invalid_argument, "loading = %d: must be a Loading", static_cast<int>(loading));
  const safetensors::OpenFile file(path);
  if (loading == Loading::mapped) {
    OpenedFile mapped(file.map());
    if (!mapped.description.base) return mapped;
  }
  return OpenedFile(file.read());
}

}  // namespace

OpenedFile::OpenedFile(const std::string& path, Loading loading)
    : OpenedFile(open_as(path, loading)) {}

OpenedFile::OpenedFile(safetensors::MappedFile file)
    : MappedFile(std::move(file)), description(files::from_metadata(metadata)) {
  if (const auto fault = files::inconsistency(description)) throw FormatError(*fault);
  metadata.clear();
}

StoredModel::StoredModel(OpenedFile file) : file_(std::move(file)) {
  if (file_.description.base) {
    throw FormatError("it is a delta: open the model of version " +
                      hexadecimal(*file_.description.base) + ", and then apply it");
  }
  for (const StoredTable& table : file_.description.tables) add_table(table);
  model_.features = file_.description.features;
  require_all_taken(file_);
  require_own_version(file_.description);
  for (std::size_t t = 0; t < model_.tables.size(); ++t) check_rows(t);
}

void StoredModel::add_table(const StoredTable& stored) {
  Table& table = model_.tables.emplace_back(ModelTable{stored.name}).table;
  table.weight = {take_tensor(file_, weight_entry(stored, stored.rows)), stored.format, stored.rows,
                  stored.width, size_of_row(stored)};
  table.scale = stored.scale;
  table.hashed = stored.keying == Keying::hashed;
  if (stored.keying == Keying::row_map) {
    const void* const map = take_tensor(file_, row_map_entry(stored));
    table.row_map.emplace(static_cast<const std::int32_t*>(map), stored.map_size);
  }
  if (stored.keying != Keying::ids) return;
  const void* const list = take_tensor(file_, ids_entry(stored, stored.rows));
  table.ids = &id_maps_.emplace_back(stored.rows);
  IdTable& ids = IdTable::of(*table.ids);
  for (std::int64_t row = 0; row < stored.used_rows; ++row) {
    if (row + 16 < stored.used_rows) ids.index().prefetch(read<std::int64_t>(list, row + 16));
    const auto id = read<std::int64_t>(list, row);
    if (ids.index().find(id) >= 0)
      refuse_table(stored, "id " + std::to_string(id) + " has two rows: the file is damaged");
    ids.assign(row, id);
  }
  OpenedFile::discard(list, stored.rows * sizeof(std::int64_t));
}

std::uint64_t StoredModel::hash_of(std::size_t t, std::int64_t row) const {
  const Table& table = model_.tables[t].table;
  std::optional<std::int64_t> id;
  if (row < file_.description.tables[t].used_rows) id = table.ids->ids()[row];
  return hash_row(row, id, row_in(table, row), table.weight.stride_bytes);
}

void StoredModel::check_rows(std::size_t t) const {
  const StoredTable& stored = file_.description.tables[t];
  const auto& map = model_.tables[t].table.row_map;
  const bool has_bytes = size_of_row(stored) != 0 || stored.keying == Keying::ids;
  std::uint64_t hash = 0;
  for (std::int64_t row = 0; has_bytes && row < stored.rows; ++row) hash += hash_of(t, row);
  if ((has_bytes && hash != stored.hash) ||
      (map && hash_bytes(0, map->data(), stored.map_size * 4) != stored.map_hash))
    refuse_table(stored, "its bytes do not match their hash: the file is damaged");
}

const Model& StoredModel::lend() const {
  if (!is_lent_) is_lent_ = true;  // threads that call this often then share the cache line
  return model_;
}

void StoredModel::require_same_scales(const files::Description& next) const {
  for (std::size_t t = 0; const StoredTable& table : next.tables) {
    if (table.scale == model_.tables[t++].table.scale) continue;
    throw Error(ErrorCode::wrong_base,
                "it changes the scale of table " + safetensors::quoted(table.name) +
                    ", which operations made from model() would miss: open the file again and "
                    "apply its deltas before calling model(), or serve it as a PreparedModel");
  }
}

Delta StoredModel::check(OpenedFile file) {
  const files::Description& next = file.description;
  if (!next.base) throw FormatError("it is a whole model, not a delta");
  if (*next.base != version()) {
    throw Error(ErrorCode::wrong_base,
                "it leads from version " + hexadecimal(*next.base) + " to " +
                    hexadecimal(next.version) + ", and the model is at " + hexadecimal(version()) +
                    (next.version == version() ? ": it has been applied already"
                                               : ": it is for another base, or out of order"));
  }
  if (const auto difference = difference_in_form(file_.description, next))
    throw FormatError("it changes " + *difference + ", which a delta cannot");
  Delta delta{std::move(file)};
  for (std::size_t t = 0; t < model_.tables.size(); ++t)
    delta.changes.push_back(check_change(t, delta.file));
  require_all_taken(delta.file);
  require_own_version(delta.file.description);
  if (is_lent_) require_same_scales(delta.file.description);
  if (std::ranges::any_of(delta.changes, &Change::count)) file_.allow_writes();
  return delta;
}

Change StoredModel::check_change(std::size_t t, OpenedFile& file) const {
  const StoredTable& before = file_.description.tables[t];
  const StoredTable& after = file.description.tables[t];
  const bool has_ids = after.keying == Keying::ids;
  Change change;
  if (const auto rows = file.tensors.find(after.tensor("rows")); rows != file.tensors.end()) {
    change.count = std::ssize(rows->second.data) / 8;
    require_at_most("rows in one table of a delta", change.count, max_capacity);
    change.rows = take_tensor(file, row_numbers_entry(after, change.count));
    change.bytes = take_tensor(file, weight_entry(after, change.count));
    if (has_ids) change.ids = take_tensor(file, ids_entry(after, change.count));
  }
  change.overlay.emplace(
      Overlay{IdIndex(change.count * (has_ids ? 2 : 1)), change.bytes, change.count});

  const std::int64_t size = size_of_row(after);
  std::uint64_t hash = before.hash;
  for (std::int64_t i = 0, least = 0; i < change.count; ++i) {
    const auto row = read<std::int64_t>(change.rows, i);
    if (row < least || row >= after.rows)
      refuse_table(after, "the delta's rows must ascend, and lie within the table");
    least = row + 1;
    std::optional<std::int64_t> id;
    if (row < after.used_rows) id = read<std::int64_t>(change.ids, i);
    hash += hash_row(row, id, advance(change.bytes, i * size), size) - hash_of(t, row);
    if (!has_ids) change.overlay->places.insert(row, i);
  }
  if (has_ids) overlay_ids(change, after, IdTable::of(*model_.tables[t].table.ids));
  if (hash != after.hash)
    refuse_table(after, "the result would not match its hash: the delta or the model is damaged");
  if (change.count == 0) change.overlay.reset();
  return change;
}

void StoredModel::apply(Delta& delta) noexcept {
  for (std::size_t t = 0; const Change& change : delta.changes) {
    const StoredTable& after = delta.file.description.tables[t];
    Table& table = model_.tables[t++].table;
    const std::int64_t size = size_of_row(after);
    for (std::int64_t i = 0; size != 0 && i < change.count; ++i) {
      std::memcpy(row_in(table, read<std::int64_t>(change.rows, i)),
                  advance(change.bytes, i * size), size);
    }
    if (table.ids != nullptr) apply_ids(change, after.used_rows, IdTable::of(*table.ids));
    table.scale = after.scale;
  }
  file_.description = std::move(delta.file.description);
  file_.description.base.reset();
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
