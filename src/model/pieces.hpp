// The hashes that let a server check a few rows of a table without reading the others.
//
// A large table of a whole model has the tensor `pieces`: a 32-bit hash for each run of rows of
// about 1 KiB, and then a seal of 64 bits. Hashes are sums over rows, so neighbours add up to the
// hash of a longer piece. Files hold them, so they never change.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "files/description.hpp"
#include "files/replace_file.hpp"
#include "files/safetensors.hpp"

namespace bagjit {

std::int64_t rows_in_piece(std::int64_t row_bytes);

// Nothing, if the table is too small to have pieces. A default row is in none.
std::optional<safetensors::Entry> pieces_entry(const files::StoredTable& table);

// Of `count` dense rows, the first of which has the number `first`. It leaves out their ids, since
// a delta may give a row another id while the file keeps its neighbours.
std::uint32_t hash_piece(std::int64_t first, std::int64_t count, const void* data,
                         std::int64_t row_bytes);

// Ties a table's pieces, ids and default row to its hash, and so to the model's version.
class Seal {
 public:
  void add_piece(std::int64_t piece, std::uint32_t hash);
  void add_id(std::int64_t row, std::int64_t id);
  // The second is the `hash_row` of the default row, or 0.
  [[nodiscard]] std::uint64_t with(std::uint64_t table_hash, std::uint64_t default_hash) const;

 private:
  std::uint64_t sum_ = 0;
};

// Makes the tensor from a table's leading rows, in their order.
class PieceHasher {
 public:
  explicit PieceHasher(const files::StoredTable& table);

  // Takes the next rows, and the ids of those that have one. Returns the hashes of the pieces that
  // they end, which last until the next call.
  std::span<const std::uint32_t> add(std::int64_t count, const void* data, const void* ids);

  // Both are for after the last row. The first is the table's hash.
  [[nodiscard]] std::uint64_t sum(std::uint64_t default_hash) const { return sum_ + default_hash; }
  [[nodiscard]] std::uint64_t seal(std::uint64_t default_hash) const {
    return seal_.with(sum(default_hash), default_hash);
  }

 private:
  std::int64_t rows_with_ids_;
  std::int64_t rows_;
  std::int64_t row_bytes_;
  std::int64_t rows_in_piece_;
  std::int64_t row_ = 0;
  std::int64_t piece_ = 0;
  std::uint32_t open_hash_ = 0;
  std::uint64_t sum_ = 0;
  Seal seal_;
  std::vector<std::uint32_t> ended_;
};

// Writes the tensor at `offset`, from all the rows that a file stores, in their order.
class PiecesWriter {
 public:
  // It refers to its first two arguments.
  PiecesWriter(const files::StoredTable& table, const files::Replacement& file, std::size_t offset)
      : table_(table), file_(file), offset_(offset), hasher_(table) {}

  void add(std::int64_t count, const void* data, const void* ids);

 private:
  const files::StoredTable& table_;
  const files::Replacement& file_;
  std::size_t offset_;
  std::int64_t done_ = 0;
  PieceHasher hasher_;
};

}  // namespace bagjit
