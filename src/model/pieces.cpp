#include "model/pieces.hpp"

#include <algorithm>
#include <utility>

#include "kernel/hash.hpp"
#include "kernel/integers.hpp"
#include "kernel/layout.hpp"
#include "model/hashes.hpp"
#include "model/tensors.hpp"

namespace bagjit {
namespace {

// Most pieces then lie in one page, and their hashes add 0.4% to a file.
constexpr std::int64_t piece_bytes = 1024;
// A server reads a smaller table whole, at little cost.
constexpr std::int64_t least_bytes_in_pieces = 64 << 10;

}  // namespace

std::int64_t rows_in_piece(std::int64_t row_bytes) {
  return divide_up(piece_bytes, std::max<std::int64_t>(row_bytes, 1));
}

std::optional<safetensors::Entry> pieces_entry(const files::StoredTable& table) {
  const std::int64_t rows = table.leading_rows();
  const std::int64_t row_bytes = layout(table.format).row_bytes(table.width);
  if (rows * row_bytes < least_bytes_in_pieces) return std::nullopt;
  const std::int64_t words = divide_up(rows, rows_in_piece(row_bytes)) + 2;
  return {{table.tensor("pieces"), "I32", {words}, words * sizeof(std::uint32_t)}};
}

std::uint32_t hash_piece(std::int64_t first, std::int64_t count, const void* data,
                         std::int64_t row_bytes) {
  std::uint64_t sum = 0;
  for (std::int64_t i = 0; i < count; ++i)
    sum += hash_row(first + i, std::nullopt, advance(data, i * row_bytes), row_bytes);
  return static_cast<std::uint32_t>(sum);
}

void Seal::add_piece(std::int64_t piece, std::uint32_t hash) {
  sum_ += scramble(static_cast<std::uint64_t>(piece) << 32 | hash);
}

void Seal::add_id(std::int64_t row, std::int64_t id) { sum_ += scramble(scramble(row) ^ id); }

std::uint64_t Seal::with(std::uint64_t table_hash, std::uint64_t default_hash) const {
  return sum_ + table_hash + scramble(default_hash);
}

PieceHasher::PieceHasher(const files::StoredTable& table)
    : rows_with_ids_(table.used_rows),
      rows_(table.leading_rows()),
      row_bytes_(layout(table.format).row_bytes(table.width)),
      rows_in_piece_(rows_in_piece(row_bytes_)) {}

std::span<const std::uint32_t> PieceHasher::add(std::int64_t count, const void* data,
                                                const void* ids) {
  ended_.clear();
  for (std::int64_t i = 0; i < count; ++i) {
    const void* const row = advance(data, i * row_bytes_);
    const std::uint64_t hash = hash_row(row_, std::nullopt, row, row_bytes_);
    open_hash_ += static_cast<std::uint32_t>(hash);
    if (row_ < rows_with_ids_) {
      const auto id = read<std::int64_t>(ids, i);
      sum_ += hash_row(row_, id, row, row_bytes_);
      seal_.add_id(row_, id);
    } else {
      sum_ += hash;
    }
    if (++row_ != std::min((piece_ + 1) * rows_in_piece_, rows_)) continue;
    seal_.add_piece(piece_++, open_hash_);
    ended_.push_back(std::exchange(open_hash_, 0));
  }
  return ended_;
}

void PiecesWriter::add(std::int64_t count, const void* data, const void* ids) {
  const std::int64_t leading = std::min(count, table_.leading_rows() - done_);
  const std::string_view hashes = bytes_in(hasher_.add(leading, data, ids));
  file_.write(hashes, std::exchange(offset_, offset_ + hashes.size()));
  done_ += count;
  if (done_ < table_.stored_rows()) return;
  const std::int64_t size = layout(table_.format).row_bytes(table_.width);
  const std::uint64_t seal =
      hasher_.seal(table_.default_row ? hash_row(table_.rows - 1, std::nullopt,
                                                 advance(data, leading * size), size)
                                      : 0);
  file_.write(bytes_in(std::span(&seal, 1)), offset_);
}

}  // namespace bagjit
