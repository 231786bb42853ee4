// The tables of a model that stay in its file, under a memory limit.
//
// A lookup tries the cache, then the rows that deltas have changed, and then the file.
#pragma once

#include <deque>

#include "ids/zeroed.hpp"
#include "model/disk/cache_tally.hpp"
#include "model/disk/changed_rows.hpp"
#include "model/disk/piece_reader.hpp"

namespace bagjit {

// What a served model gives to each whole file that it opens.
struct DiskSetting {
  std::int64_t limit;
  const Readers& readers;
  CacheTally& tally;
  std::string path;
  bool is_update;
};

// The rows of one table that a delta replaces.
struct ListedRows {
  std::int64_t count = 0;
  const void* rows = nullptr;  // int64, ascending
};

class DiskTables final : public RowStore {
 public:
  // `tables` lists all of the model's, without their hashes, which each on disk must then be given.
  DiskTables(std::shared_ptr<const safetensors::OpenFile> file, std::vector<FileTable> tables,
             const Budget& budget, const DiskSetting& setting);

  [[nodiscard]] bool holds(std::size_t table) const { return tables_[table].shelf != nullptr; }
  [[nodiscard]] FileTable& in_file(std::size_t table) { return tables_[table].file; }
  [[nodiscard]] const PieceReader& reader() const { return reader_; }

  void find(std::span<Lookups> some) const noexcept override;
  void fetch(std::span<const Lookups> all, Arena& arena) const override;
  void ask_for(std::span<const Lookups> all, Arena& arena) const override;

  // The rest is for the readers' writer. This calls see(row, its bytes) on each, in any order.
  void read(std::size_t table, std::span<const std::int64_t> rows,
            const std::function<void(std::int64_t, const void*)>& see) const;
  // Throws unless these rows of each table can all be put, once so many bytes are given back.
  void require_room(std::span<const ListedRows> listed, std::int64_t given_back) const;
  // The largest cache gives memory to the rest of the model.
  [[nodiscard]] std::int64_t most_to_give_back() const { return largest_->changed.bytes_left(); }
  void give_back(std::int64_t bytes) noexcept { largest_->changed.give_back(bytes); }
  // No run may look up this row meanwhile.
  void put(std::size_t table, std::int64_t row, const void* bytes) noexcept;
  // The part of their room that changed rows take, where it is largest.
  [[nodiscard]] double changed_share() const;

 private:
  struct Shelf {
    Shelf(void* memory, std::span<ChangedRows::Link> chains, const Budget::Cache& size,
          const Readers& readers)
        : cache(memory, size.buckets, size.row_bytes, readers),
          changed(chains, size.row_bytes, cache) {}

    RowCache cache;
    ChangedRows changed;
  };
  struct Held {
    FileTable file;
    Shelf* shelf = nullptr;
    RowCache::Keys keys{};
  };
  struct alignas(cache_line) Line : std::array<std::byte, cache_line> {};

  // Settles the missing lookups that have changed rows, and lists the others.
  List<WantedRow> rows_to_read(std::span<const Lookups> all, Arena& arena) const;

  PieceReader reader_;
  DiskSetting setting_;
  Zeroed<Line> memory_;
  std::deque<Shelf> shelves_;
  Shelf* largest_ = nullptr;
  std::vector<Held> tables_;
};

}  // namespace bagjit
