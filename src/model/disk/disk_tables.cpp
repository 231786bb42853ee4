#include "model/disk/disk_tables.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "kernel/fail.hpp"
#include "kernel/integers.hpp"
#include "model/pieces.hpp"

namespace bagjit {
namespace {

// So few lookups cannot hide their own misses, so their buckets are asked for before any is read.
constexpr std::size_t few_lookups = 16;

std::int64_t changed_key(std::size_t table, std::int64_t row) {
  return static_cast<std::int64_t>(table) * (max_rows + 1) + row;
}

std::int64_t as_lookup(const void* row) { return reinterpret_cast<std::int64_t>(row); }

}  // namespace

DiskTables::DiskTables(std::shared_ptr<const safetensors::OpenFile> file,
                       std::vector<FileTable> tables, const Budget& budget,
                       const DiskSetting& setting)
    : reader_(std::move(file)), setting_(setting), memory_(divide_up(budget.bytes, cache_line)) {
  for (FileTable& table : tables) tables_.push_back({std::move(table)});
  Line* next = memory_.data();
  const auto take = [&]<class T>(std::type_identity<T>, std::int64_t count) {
    Line* const start = std::exchange(next, next + divide_up(count * sizeof(T), cache_line));
    return std::span(reinterpret_cast<T*>(start), count);
  };
  for (const Budget::Cache& size : budget.caches) {
    const std::span chains =
        take(std::type_identity<ChangedRows::Link>(), size.buckets * ChangedRows::chains_in_bucket);
    const std::span rows = take(std::type_identity<std::byte>(),
                                size.buckets * RowCache::bucket_bytes(size.row_bytes));
    Shelf& shelf = shelves_.emplace_back(rows.data(), chains, size, setting.readers);
    if (largest_ == nullptr || shelf.changed.bytes_left() > largest_->changed.bytes_left())
      largest_ = &shelf;
    for (std::uint32_t keys = 0; const std::size_t t : size.tables) {
      FileTable& table = tables_[t].file;
      tables_[t].shelf = &shelf;
      tables_[t].keys = {keys, static_cast<std::uint32_t>(table.capacity)};
      keys += tables_[t].keys.count;
      table.pieces_joined = budget.pieces_joined;
      table.rows_in_hash = rows_in_piece(table.row_bytes) * budget.pieces_joined;
      table.hashes =
          take(std::type_identity<std::uint32_t>(), hashes_of(table, table.pieces_joined));
    }
  }
}

void DiskTables::find(std::span<Lookups> some) const noexcept {
  for (const Lookups& lookups : some) {
    const Held& table = tables_[lookups.table];
    if (lookups.rows.size() <= few_lookups) table.shelf->cache.prefetch(table.keys, lookups.rows);
  }
  for (Lookups& lookups : some) {
    const Held& table = tables_[lookups.table];
    table.shelf->cache.find(table.keys, lookups);
  }
}

List<WantedRow> DiskTables::rows_to_read(std::span<const Lookups> all, Arena& arena) const {
  List<WantedRow> wanted(&arena);
  std::int64_t missing = 0;
  for (const Lookups& lookups : all) missing += lookups.missing;
  for (const Lookups& lookups : all) {
    const Held& table = tables_[lookups.table];
    for (std::int64_t& lookup :
         lookups.rows.first(lookups.missing != 0 ? lookups.rows.size() : 0)) {
      if (lookup > RowCache::first_missing) continue;
      const std::int64_t row = RowCache::missing(lookup);
      if (const void* bytes = table.shelf->changed.find(changed_key(lookups.table, row))) {
        if (table.keys.cover(row)) table.shelf->cache.insert(table.keys.of(row), bytes);
        lookup = as_lookup(bytes);
      } else if (row < table.file.rows) {
        if (wanted.empty()) wanted.reserve(missing);
        wanted.push_back({&table.file, row, &lookup});
      } else {
        fail(ErrorCode::internal, "row %ld is neither in the file nor in a delta", row);
      }
    }
  }
  return wanted;
}

void DiskTables::fetch(std::span<const Lookups> all, Arena& arena) const {
  std::int64_t lookups = 0;
  std::int64_t missing = 0;
  for (const Lookups& each : all) {
    lookups += each.found + each.missing;
    missing += each.missing;
  }
  if (missing == 0) return setting_.tally.add(lookups, 0, 0);
  List<WantedRow> wanted = rows_to_read(all, arena);
  const WantedRow* last = nullptr;
  const auto keep = [&](const WantedRow& one, const void* bytes) {
    if (last != nullptr && last->is_same(one)) {
      *one.lookup = *last->lookup;
      return;
    }
    const Held& table = tables_[one.table->number];
    const std::int64_t size = table.file.row_bytes;
    const void* copy = table.shelf->cache.insert(table.keys.of(one.row), bytes);
    if (copy == nullptr) copy = std::memcpy(arena.array<std::byte>(size), bytes, size);
    *one.lookup = as_lookup(copy);
    last = &one;
  };
  const std::int64_t bytes = files::about_file(
      "", setting_.path, [&] { return reader_.read(wanted, arena, std::cref(keep)); });
  setting_.tally.add(lookups - std::ssize(wanted), std::ssize(wanted), bytes);
  setting_.readers.advance();
}

void DiskTables::ask_for(std::span<const Lookups> all, Arena& arena) const {
  List<WantedRow> wanted = rows_to_read(all, arena);
  reader_.ask_for(wanted);
}

void DiskTables::read(std::size_t table, std::span<const std::int64_t> rows,
                      const std::function<void(std::int64_t, const void*)>& see) const {
  const Held& held = tables_[table];
  std::vector<WantedRow> wanted;
  for (const std::int64_t row : rows) {
    if (const void* bytes = held.shelf->changed.find(changed_key(table, row))) {
      see(row, bytes);
    } else {
      wanted.push_back({&held.file, row, nullptr});
    }
  }
  Arena arena(nullptr);
  files::about_file("the served model ", setting_.path, [&] {
    reader_.read(wanted, arena, [&](const WantedRow& one, const void* at) { see(one.row, at); });
  });
}

void DiskTables::require_room(std::span<const ListedRows> listed, std::int64_t given_back) const {
  std::map<const Shelf*, std::int64_t> added{{largest_, largest_->changed.rows_in(given_back)}};
  for (std::size_t t = 0; t < listed.size(); ++t) {
    if (!holds(t)) continue;
    const ChangedRows& changed = tables_[t].shelf->changed;
    std::int64_t& count = added[tables_[t].shelf];
    for (std::int64_t i = 0; i < listed[t].count; ++i) {
      const auto row = bagjit::read<std::int64_t>(listed[t].rows, i);
      count += changed.find(changed_key(t, row)) == nullptr ? 1 : 0;
    }
    if (changed.size() + count <= changed.capacity()) continue;
    fail(ErrorCode::out_of_memory,
         "memory_limit = %ld has room for %ld changed rows like those of table %s, and deltas "
         "would change %ld: update to a whole model, or raise the limit",
         setting_.limit, changed.capacity(), safetensors::quoted(tables_[t].file.name).c_str(),
         changed.size() + count);
  }
}

void DiskTables::put(std::size_t table, std::int64_t row, const void* bytes) noexcept {
  const Held& held = tables_[table];
  if (held.keys.cover(row)) held.shelf->cache.replace(held.keys.of(row), bytes);
  held.shelf->changed.put(changed_key(table, row), bytes);
}

double DiskTables::changed_share() const {
  double most = 0;
  for (const Shelf& shelf : shelves_) {
    most = std::max(most,
                    static_cast<double>(shelf.changed.size()) /
                        static_cast<double>(std::max<std::int64_t>(shelf.changed.capacity(), 1)));
  }
  return most;
}

}  // namespace bagjit
