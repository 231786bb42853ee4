#include "model/disk/table_on_disk.hpp"

#include <cstring>

#include "model/hashes.hpp"

namespace bagjit {

TableOnDisk::TableOnDisk(DiskTables& disk, std::size_t number, const files::StoredTable& stored,
                         std::vector<std::byte> default_row)
    : overlay{.places = IdIndex(0), .is_empty = true},
      disk_(disk),
      number_(number),
      rows_(stored.rows),
      leading_rows_(stored.leading_rows()),
      default_row_(std::move(default_row)) {
  lead_here(overlay);
}

TableOnDisk::TableOnDisk(DiskTables& disk, std::size_t number, const files::StoredTable& stored,
                         std::span<const std::int64_t> ids)
    : TableOnDisk(disk, number, stored, disk.reader().default_row(disk.in_file(number), stored)) {
  if (FileTable& table = disk.in_file(number); table.pieces_offset != 0) {
    disk.reader().load_hashes(table, stored, ids, default_hash());
  } else {
    check_whole(stored, ids, [](std::int64_t, std::int64_t, const void*) {});
  }
}

void TableOnDisk::lead_here(Overlay& some) const {
  some.store = &disk_;
  some.table = static_cast<std::int64_t>(number_);
  some.default_row = default_row_.empty() ? nullptr : default_row_.data();
}

std::uint64_t TableOnDisk::default_hash() const {
  if (default_row_.empty()) return 0;
  return hash_row(rows_ - 1, std::nullopt, default_row_.data(), std::ssize(default_row_));
}

void TableOnDisk::check_whole(const files::StoredTable& stored, std::span<const std::int64_t> ids,
                              const PieceReader::See& see) const {
  disk_.reader().compute_hashes(disk_.in_file(number_), stored, ids, default_hash(), see);
  if (!default_row_.empty()) see(rows_ - 1, 1, default_row_.data());
}

void TableOnDisk::read(std::span<const std::int64_t> rows,
                       const std::function<void(std::int64_t, const void*)>& see) const {
  std::vector<std::int64_t> leading;
  for (const std::int64_t row : rows)
    row < leading_rows_ ? leading.push_back(row) : see(row, default_row_.data());
  disk_.read(number_, leading, see);
}

std::unique_ptr<TableOnDisk> TableOnDisk::followed_by(const files::StoredTable& after,
                                                      Overlay& of_delta) const {
  std::vector<std::byte> row = default_row_;
  if (of_delta.default_row != nullptr) std::memcpy(row.data(), of_delta.default_row, row.size());
  auto next = std::make_unique<TableOnDisk>(disk_, number_, after, std::move(row));
  next->lead_here(of_delta);
  return next;
}

void TableOnDisk::write(const ListedRows& listed, const void* bytes) const noexcept {
  const std::int64_t size = disk_.in_file(number_).row_bytes;
  for (std::int64_t i = 0; i < listed.count; ++i) {
    const auto row = bagjit::read<std::int64_t>(listed.rows, i);
    if (row < leading_rows_) disk_.put(number_, row, advance(bytes, i * size));
  }
}

}  // namespace bagjit
