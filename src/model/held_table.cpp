#include "model/held_table.hpp"

#include <numeric>

#include "files/progress.hpp"
#include "ids/id_table.hpp"
#include "model/finite.hpp"
#include "model/hashes.hpp"
#include "model/pieces.hpp"
#include "model/tensors.hpp"
#include "plan/checks.hpp"

namespace bagjit {
namespace {

using files::Keying;
using files::StoredTable;

constexpr std::int64_t rows_at_once = 4096;
constexpr const char* mismatch = "its bytes do not match their hash: the file is damaged";

[[noreturn]] void refuse_table(const StoredTable& table, const std::string& problem) {
  throw files::FormatError("table " + safetensors::quoted(table.name) + ": " + problem);
}

std::int64_t size_of_row(const StoredTable& table) {
  return layout(table.format).row_bytes(table.width);
}

Table view_without_memory(const StoredTable& stored) {
  Table table(Matrix(nullptr, stored.format, stored.rows, stored.width, size_of_row(stored)));
  table.scale = stored.scale;
  table.hashed = stored.keying == Keying::hashed;
  table.default_row = stored.default_row;
  return table;
}

// Calls visit(row) on each that a file holds before a delta, and not after it.
template <class Visit>
void for_dropped_rows(const StoredTable& before, const StoredTable& after, Visit visit) {
  for (std::int64_t position = after.leading_rows(); position < before.leading_rows(); ++position) {
    if (!after.holds(position)) visit(position);
  }
  if (before.default_row && !after.holds(before.rows - 1)) visit(before.rows - 1);
}

// The overlay gets each id that has one of these rows afterwards, and then each that loses one.
void overlay_ids(Change& change, const StoredTable& after, const IdTable& before) {
  IdIndex& places = change.overlay->places;
  const auto row_at = [&](std::int64_t i) { return read<std::int64_t>(change.rows, i); };
  const std::int64_t used_before = std::ssize(before.ids());
  std::int64_t new_rows = 0;
  std::int64_t moved = 0;
  std::int64_t listed = 0;
  for (; listed < change.count && row_at(listed) < after.used_rows; ++listed) {
    const auto id = read<std::int64_t>(change.ids, listed);
    if (places.find(id) >= 0) refuse_table(after, "id " + std::to_string(id) + " has two rows");
    places.insert(id, listed);
    new_rows += row_at(listed) >= used_before ? 1 : 0;
    moved += before.index().find(id) >= 0 ? 1 : 0;
  }
  const auto lose = [&](std::int64_t row) {
    const std::int64_t id = before.ids()[row];
    places.find(id) >= 0 ? static_cast<void>(--moved) : places.insert(id, change.count);
  };
  for (std::int64_t i = 0; i < listed && row_at(i) < used_before; ++i) lose(row_at(i));
  std::int64_t unlisted = 0;  // of the rows that lose their ids and stay in the file
  for (std::int64_t row = after.used_rows; row < used_before; ++row) {
    lose(row);
    unlisted += after.holds(row) ? 1 : 0;
  }
  for (std::int64_t i = listed; i < change.count && row_at(i) < used_before; ++i) --unlisted;
  if (unlisted != 0 || new_rows != std::max<std::int64_t>(after.used_rows - used_before, 0))
    refuse_table(after, "the delta lacks a row that has come into use, or gone out of it");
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

}  // namespace

Change listed_change(const StoredTable& after, safetensors::Contents& delta) {
  Change change;
  if (const auto rows = delta.tensors.find(after.tensor("rows")); rows != delta.tensors.end()) {
    change.count = std::ssize(rows->second.data) / 8;
    require_at_most("rows in one table of a delta", change.count, max_capacity);
    change.rows = take_tensor(delta, row_numbers_entry(after, change.count));
    change.bytes = take_tensor(delta, weight_entry(after, change.count));
    if (after.keying == Keying::ids)
      change.ids = take_tensor(delta, ids_entry(after, change.count));
  }
  return change;
}

std::uint64_t hash_of_row(const StoredTable& after, const Change& change, std::int64_t i) {
  const auto row = read<std::int64_t>(change.rows, i);
  std::optional<std::int64_t> id;
  if (row >= 0 && row < after.used_rows) id = read<std::int64_t>(change.ids, i);
  const std::int64_t size = size_of_row(after);
  return hash_row(row, id, advance(change.bytes, i * size), size);
}

HeldTable::HeldTable(const StoredTable& stored, safetensors::Contents& file)
    : view_(view_without_memory(stored)) {
  view_.weight.data = take_tensor(file, weight_entry(stored, stored.stored_rows()));
  if (stored.keying == Keying::row_map) {
    const void* const map = take_tensor(file, row_map_entry(stored));
    view_.row_map.emplace(static_cast<const std::int32_t*>(map), stored.map_size);
  }
  if (stored.keying == Keying::ids)
    listed_ids_ = take_tensor(file, ids_entry(stored, stored.stored_rows()));
  if (const auto pieces = pieces_entry(stored); pieces && file.tensors.contains(pieces->name))
    listed_pieces_ = take_tensor(file, *pieces);
}

HeldTable::HeldTable(const StoredTable& stored, bool is_on_disk)
    : view_(view_without_memory(stored)),
      ids_(std::make_unique<IdMap>(stored.rows)),
      room_{(is_on_disk ? safetensors::reserved_addresses
                        : safetensors::zeroed_memory)(stored.rows * size_of_row(stored))} {
  view_.weight.data = room_.memory.get();
  view_.ids = ids_.get();
}

void HeldTable::load(const StoredTable& stored, const safetensors::MappedFile& file,
                     DiskTables* disk, std::size_t number) {
  const std::int64_t size = size_of_row(stored);
  if (disk != nullptr) {
    room_ = {safetensors::reserved_addresses(stored.rows * size)};
    view_.weight.data = room_.memory.get();
  } else if (stored.only_used) {
    const void* const after_used = row_at(stored.used_rows);
    room_ = file.move_to_room(view_.weight.data, stored.used_rows * size, stored.rows * size);
    view_.weight.data = room_.memory.get();
    if (stored.default_row) std::memcpy(row_at(stored.rows - 1), after_used, size);
  }
  if (stored.keying == Keying::ids) read_ids(stored);
  if (const auto& map = view_.row_map;
      map && hash_bytes(0, map->data(), stored.map_size * 4) != stored.map_hash)
    refuse_table(stored, mismatch);
  if (disk != nullptr) {
    on_disk_ = std::make_unique<TableOnDisk>(*disk, number, stored, ids());
  } else if (size != 0 || stored.keying == Keying::ids) {
    check_rows(stored);
  }
}

void HeldTable::check_rows(const StoredTable& stored) {
  const std::int64_t rows = stored.leading_rows();
  const std::uint64_t default_hash = stored.default_row ? hash_of(stored.rows - 1, stored.rows) : 0;
  if (listed_pieces_ == nullptr) {
    if (hash_of(0, rows) + default_hash != stored.hash) refuse_table(stored, mismatch);
    return;
  }
  PieceHasher hasher(stored);
  const void* listed = listed_pieces_;
  for (std::int64_t first = 0; first < rows; first += rows_at_once) {
    const std::int64_t count = std::min(rows - first, rows_at_once);
    const std::span hashes =
        hasher.add(count, row_at(first), advance<const void>(ids().data(), 8 * first));
    if (!std::ranges::equal(bytes_in(hashes),
                            std::span(static_cast<const char*>(listed), hashes.size_bytes())))
      refuse_table(stored, mismatch);
    listed = advance(listed, 4 * std::ssize(hashes));
    files::note_progress(count * view_.weight.stride_bytes);
  }
  if (hasher.sum(default_hash) != stored.hash ||
      hasher.seal(default_hash) != read<std::uint64_t>(listed, 0))
    refuse_table(stored, mismatch);
  safetensors::MappedFile::discard(std::exchange(listed_pieces_, nullptr),
                                   pieces_entry(stored).value().bytes);
}

void HeldTable::read_ids(const StoredTable& stored) {
  ids_ = std::make_unique<IdMap>(stored.rows);
  view_.ids = ids_.get();
  IdTable& ids = IdTable::of(*ids_);
  for (std::int64_t row = 0; row < stored.used_rows; ++row) {
    if (row + 16 < stored.used_rows)
      ids.index().prefetch(read<std::int64_t>(listed_ids_, row + 16));
    const auto id = read<std::int64_t>(listed_ids_, row);
    if (ids.index().find(id) >= 0)
      refuse_table(stored, "id " + std::to_string(id) + " has two rows: the file is damaged");
    ids.assign(row, id);
  }
  safetensors::MappedFile::discard(std::exchange(listed_ids_, nullptr),
                                   stored.stored_rows() * sizeof(std::int64_t));
}

void* HeldTable::row_at(std::int64_t row) const {
  return const_cast<void*>(advance(view_.weight.data, row * view_.weight.stride_bytes));
}

std::span<const std::int64_t> HeldTable::ids() const {
  return ids_ != nullptr ? IdTable::of(*ids_).ids() : std::span<const std::int64_t>();
}

std::uint64_t HeldTable::hash_of(std::span<const std::int64_t> rows) const {
  std::uint64_t hash = 0;
  const auto add = [&, ids = ids()](std::int64_t row, const void* bytes) {
    hash += hash_row(row, row < std::ssize(ids) ? std::optional(ids[row]) : std::nullopt, bytes,
                     view_.weight.stride_bytes);
  };
  if (on_disk_ != nullptr) {
    on_disk_->read(rows, add);
  } else {
    for (const std::int64_t row : rows) add(row, row_at(row));
  }
  return hash;
}

std::uint64_t HeldTable::hash_of(std::int64_t first, std::int64_t last) const {
  std::uint64_t hash = 0;
  for (std::vector<std::int64_t> rows; first < last; first += std::ssize(rows)) {
    rows.resize(std::min(last - first, rows_at_once));
    std::iota(rows.begin(), rows.end(), first);
    hash += hash_of(rows);
    files::note_progress(std::ssize(rows) * view_.weight.stride_bytes);
  }
  return hash;
}

void HeldTable::require_finite(const StoredTable& stored) const {
  const auto check_some = [&](std::int64_t first, std::int64_t count, const void* rows) {
    if (const auto i = first_not_finite(stored.format, stored.width, rows, count))
      refuse_row(stored.name, first + *i, not_finite);
  };
  if (on_disk_ != nullptr) return on_disk_->check_whole(stored, ids(), check_some);
  check_some(0, stored.leading_rows(), row_at(0));
  if (stored.default_row) check_some(stored.rows - 1, 1, row_at(stored.rows - 1));
}

Change HeldTable::check(const StoredTable& before, const StoredTable& after,
                        safetensors::Contents& delta) const {
  const bool has_ids = after.keying == Keying::ids;
  Change change = listed_change(after, delta);
  const std::int64_t freed = std::max<std::int64_t>(before.used_rows - after.used_rows, 0);
  Overlay& overlay = change.overlay.emplace(
      Overlay{IdIndex(change.count * (has_ids ? 2 : 1) + freed), change.bytes, change.count});

  const std::int64_t size = size_of_row(after);
  std::uint64_t hash = before.hash;
  std::int64_t stored_rows = before.stored_rows();
  std::vector<std::int64_t> replaced;  // which a disk reads together
  const auto take_out = [&](std::int64_t row) {
    --stored_rows;
    replaced.push_back(row);
    if (std::ssize(replaced) < rows_at_once) return;
    hash -= hash_of(replaced);
    replaced.clear();
  };
  for_dropped_rows(before, after, take_out);
  for (std::int64_t i = 0, least = 0; i < change.count; ++i) {
    const auto row = read<std::int64_t>(change.rows, i);
    if (row < least || !after.holds(row))
      refuse_table(after, "the delta's rows must ascend, and lie within the table");
    least = row + 1;
    hash += hash_of_row(after, change, i);
    ++stored_rows;
    if (before.holds(row)) take_out(row);
    if (!has_ids) overlay.places.insert(row, i);
    if (after.default_row && row == after.rows - 1)
      overlay.default_row = advance(change.bytes, i * size);
  }
  hash -= hash_of(replaced);
  if (has_ids) overlay_ids(change, after, IdTable::of(*ids_));
  if (hash != after.hash || stored_rows != after.stored_rows())
    refuse_table(after, "the result would not match its hash: the delta or the model is damaged");
  const bool is_on_disk = on_disk_ != nullptr;
  if (is_on_disk) change.on_disk = on_disk_->followed_by(after, overlay);
  if (after.rows != before.rows) change.resized = std::make_unique<HeldTable>(after, is_on_disk);
  // Both capacities of a table on disk read the same rows, so those still need the overlay.
  if ((change.resized != nullptr && !is_on_disk) || change.count + freed == 0)
    change.overlay.reset();
  return change;
}

void HeldTable::write_rows(const Change& change) const noexcept {
  const std::int64_t size = view_.weight.stride_bytes;
  for (std::int64_t i = 0; size != 0 && i < change.count; ++i)
    std::memcpy(row_at(read<std::int64_t>(change.rows, i)), advance(change.bytes, i * size), size);
}

void HeldTable::stage(const StoredTable& before, const StoredTable& after, Change& change,
                      bool consumes) const noexcept {
  if (change.resized == nullptr || std::exchange(change.is_staged, true)) return;
  const HeldTable& next = *change.resized;
  const std::int64_t size = size_of_row(after);
  if (on_disk_ == nullptr) {
    const std::int64_t bytes = std::min(before.leading_rows(), after.leading_rows()) * size;
    consumes ? safetensors::move_bytes(next.row_at(0), row_at(0), bytes)
             : static_cast<void>(std::memcpy(next.row_at(0), row_at(0), bytes));
    next.write_rows(change);
  }
  for (std::int64_t row = 0, i = 0; row < after.used_rows; ++row) {
    const bool is_listed = i < change.count && read<std::int64_t>(change.rows, i) == row;
    IdTable::of(*next.ids_)
        .assign(row,
                is_listed ? read<std::int64_t>(change.ids, i++) : IdTable::of(*ids_).ids()[row]);
  }
}

void HeldTable::apply(const StoredTable& before, const StoredTable& after,
                      Change& change) noexcept {
  const std::int64_t size = size_of_row(after);
  const bool is_on_disk = on_disk_ != nullptr;
  if (is_on_disk) change.on_disk->write(change, change.bytes);
  if (change.resized != nullptr) {
    stage(before, after, change, true);
    safetensors::MappedFile::discard(row_at(0), before.leading_rows() * size);
    std::swap(*this, *change.resized);
    change.resized.reset();
  } else {
    if (!is_on_disk) {
      for_dropped_rows(before, after, [&](std::int64_t row) { std::memset(row_at(row), 0, size); });
      write_rows(change);
    }
    if (ids_ != nullptr) apply_ids(change, after.used_rows, IdTable::of(*ids_));
    view_.scale = after.scale;
  }
  on_disk_ = std::move(change.on_disk);
}

}  // namespace bagjit
