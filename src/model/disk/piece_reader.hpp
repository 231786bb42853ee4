// Reads a table's rows from its file, many at once, and checks each piece against its hash.
//
// The system is told of all the pieces first, so that the disk works on them together, and then
// each is read with pread. That needs no io_uring, no thread and no particular file system, and a
// read that fails is an error and not a signal.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "files/description.hpp"
#include "files/mapped_file.hpp"
#include "model/disk/budget.hpp"
#include "runtime/arena.hpp"

namespace bagjit {

// A table's rows as its file holds them.
struct FileTable : TableSize {
  std::int64_t capacity = 0;  // its rows, with those that the file leaves out
  std::size_t number = 0;     // in its model
  std::string name;
  std::int64_t offset = 0;
  std::int64_t pieces_offset = 0;  // or 0 if it has none
  std::int64_t pieces_joined = 1;
  std::int64_t rows_in_hash = 1;
  std::span<std::uint32_t> hashes{};
};

struct WantedRow {
  const FileTable* table;
  std::int64_t row;
  std::int64_t* lookup;  // the caller's

  [[nodiscard]] bool is_same(const WantedRow& other) const {
    return table == other.table && row == other.row;
  }
};

// These throw Error or std::system_error, which do not name the path.
class PieceReader {
 public:
  explicit PieceReader(std::shared_ptr<const safetensors::OpenFile> file);

  // Both sort `wanted`. This calls take(one, its bytes) on each, and returns the bytes it read.
  using Take = std::function<void(const WantedRow&, const void*)>;
  std::int64_t read(std::span<WantedRow> wanted, Arena& arena, const Take& take) const;
  void ask_for(std::span<WantedRow> wanted) const;

  // Empty if it has none.
  [[nodiscard]] std::vector<std::byte> default_row(const FileTable& table,
                                                   const files::StoredTable& stored) const;

  // Each of these fills a table's hashes, and checks them, its ids and its default row against
  // `stored.hash`. The first reads only the tensor of pieces.
  void load_hashes(FileTable& table, const files::StoredTable& stored,
                   std::span<const std::int64_t> ids, std::uint64_t default_hash) const;
  // The second reads every row, and calls see(first row, count, their bytes).
  using See = std::function<void(std::int64_t, std::int64_t, const void*)>;
  void compute_hashes(FileTable& table, const files::StoredTable& stored,
                      std::span<const std::int64_t> ids, std::uint64_t default_hash,
                      const See& see) const;

 private:
  // Calls see(first item, count, their bytes) along an array in the file.
  void stream(std::int64_t offset, TableSize array, const See& see) const;

  std::shared_ptr<const safetensors::OpenFile> file_;
};

}  // namespace bagjit
