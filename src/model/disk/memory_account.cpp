#include "model/disk/memory_account.hpp"

#include <algorithm>

#include "ids/id_table.hpp"
#include "kernel/fail.hpp"
#include "model/extras.hpp"
#include "model/memory_ceiling.hpp"
#include "model/pieces.hpp"
#include "model/tensors.hpp"

namespace bagjit {
namespace {

using files::Keying;
using files::StoredTable;

TableSize size_of(const StoredTable& table) {
  return {table.rows, layout(table.format).row_bytes(table.width)};
}

std::int64_t bytes_of_keys(const StoredTable& table) {
  if (table.keying != Keying::ids) return 4 * table.map_size;
  const IdMap empty(table.rows);  // whose memory is not touched
  return static_cast<std::int64_t>(IdTable::of(empty).bytes());
}

std::int64_t bytes_of_extras(const files::Description& description) {
  std::int64_t bytes = 0;
  for (const Extra& extra : extras_of(description)) bytes += extra.blob.bytes;
  return bytes;
}

// Empty unless the file has it as expected. Whoever takes it later says what is wrong.
std::span<const std::byte> bytes_of(const safetensors::Contents& file,
                                    const std::optional<safetensors::Entry>& entry) {
  const auto found = entry ? file.tensors.find(entry->name) : file.tensors.end();
  if (found == file.tensors.end() || found->second.data.size() != entry->bytes) return {};
  return found->second.data;
}

}  // namespace

MemoryAccount::MemoryAccount(const safetensors::MappedFile& file,
                             const files::Description& description, const DiskSetting& setting)
    : limit_(setting.limit) {
  std::int64_t fixed = bytes_of_extras(description);
  std::vector<TableSize> sizes;
  for (const StoredTable& table : description.tables) {
    fixed += bytes_of_keys(table);
    sizes.push_back(size_of(table));
  }
  const Budget budget = share_out(limit_, fixed, sizes);
  spare_ = limit_ - fixed - budget.whole_bytes - budget.bytes;
  // A new model's caches fill only once the earlier model is gone.
  require_memory(limit_ - spare_ - (setting.is_update ? budget.bytes - budget.hash_bytes : 0),
                 "lower its memory_limit");

  const auto offset_of = [&](const std::optional<safetensors::Entry>& entry) -> std::int64_t {
    const std::span bytes = bytes_of(file, entry);
    return bytes.empty() ? 0 : bytes.data() - static_cast<const std::byte*>(file.pages.get());
  };
  std::vector<FileTable> in_file;
  for (const StoredTable& table : description.tables) {
    in_file.push_back({{table.leading_rows(), size_of(table).row_bytes},
                       table.rows,
                       in_file.size(),
                       table.name,
                       offset_of(weight_entry(table, table.stored_rows())),
                       offset_of(pieces_entry(table))});
  }
  if (!budget.caches.empty())
    disk_ = std::make_unique<DiskTables>(file.unread, std::move(in_file), budget, setting);

  const auto read = [&](const std::optional<safetensors::Entry>& entry) {
    file.fill(bytes_of(file, entry));
  };
  for (std::size_t t = 0; const StoredTable& table : description.tables) {
    if (table.keying == Keying::ids) read(ids_entry(table, table.stored_rows()));
    if (table.keying == Keying::row_map) read(row_map_entry(table));
    if (disk_of(t++) != nullptr) continue;
    read(weight_entry(table, table.stored_rows()));
    read(pieces_entry(table));
  }
  for (const Extra& extra : extras_of(description)) read(extra.entry);
}

std::int64_t MemoryAccount::check(const files::Description& before, const files::Description& after,
                                  std::span<const ListedRows> rows) const {
  std::int64_t added = bytes_of_extras(after) - bytes_of_extras(before);
  for (std::size_t t = 0; const StoredTable& table : after.tables) {
    const StoredTable& earlier = before.tables[t];
    if (table.rows != earlier.rows) added += bytes_of_keys(table) - bytes_of_keys(earlier);
    if (disk_of(t++) == nullptr) added += size_of(table).bytes() - size_of(earlier).bytes();
  }
  const std::int64_t lacking = std::max<std::int64_t>(added - spare_, 0);
  if (lacking > (disk_ != nullptr ? disk_->most_to_give_back() : 0)) {
    fail(ErrorCode::out_of_memory,
         "memory_limit = %ld has no room for the %ld bytes that it adds to id maps, tables and "
         "attachments: update to a whole model, or raise the limit",
         limit_, added);
  }
  if (disk_ != nullptr) disk_->require_room(rows, lacking);
  return added;
}

void MemoryAccount::charge(std::int64_t bytes) noexcept {
  spare_ -= bytes;
  if (spare_ < 0) disk_->give_back(-std::exchange(spare_, 0));
}

}  // namespace bagjit
