// One version of a table whose rows are on disk. A delta makes the next.
#pragma once

#include <memory>

#include "ids/overlay.hpp"
#include "model/disk/disk_tables.hpp"

namespace bagjit {

class TableOnDisk {
 public:
  // Reads the hashes of its pieces. A file without them is read through once instead.
  TableOnDisk(DiskTables& disk, std::size_t number, const files::StoredTable& stored,
              std::span<const std::int64_t> ids);
  TableOnDisk(DiskTables& disk, std::size_t number, const files::StoredTable& stored,
              std::vector<std::byte> default_row);
  TableOnDisk(const TableOnDisk&) = delete;

  // Reads and checks every row, and shows them to `see`. No run may use the table yet.
  void check_whole(const files::StoredTable& stored, std::span<const std::int64_t> ids,
                   const PieceReader::See& see) const;
  // Calls see(row, its bytes) on each, in any order.
  void read(std::span<const std::int64_t> rows,
            const std::function<void(std::int64_t, const void*)>& see) const;

  // It also leads the delta's overlay to the rows that the delta lacks.
  [[nodiscard]] std::unique_ptr<TableOnDisk> followed_by(const files::StoredTable& after,
                                                         Overlay& of_delta) const;
  // For the version that they lead to. Runs must go through the delta's overlay meanwhile.
  void write(const ListedRows& listed, const void* bytes) const noexcept;

  Overlay overlay;  // for runs at any other time

 private:
  void lead_here(Overlay& some) const;
  [[nodiscard]] std::uint64_t default_hash() const;

  DiskTables& disk_;
  std::size_t number_;
  std::int64_t rows_;
  std::int64_t leading_rows_;
  std::vector<std::byte> default_row_;  // empty if it has none
};

}  // namespace bagjit
