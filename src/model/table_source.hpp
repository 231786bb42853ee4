// One table's rows as a file holds them, a few at a time, so that saving needs no copy of it.
#pragma once

#include <string_view>
#include <vector>

#include "files/description.hpp"
#include "plan/checks.hpp"

namespace bagjit {

class TableSource {
 public:
  // Rows that `read_rows` gave. Tables take turns with one.
  struct Window {
    const ModelTable* table = nullptr;
    std::int64_t first = 0;
    std::int64_t count = 0;
    std::vector<char> bytes;
  };

  // What must pass forward's checks.
  static Table checkable(const ModelTable& given);
  // It refers to `given` and `window`.
  TableSource(const ModelTable& given, Window& window, const Execution& execution,
              bool unused_rows);

  // Without its hash.
  [[nodiscard]] const files::StoredTable& description() const { return description_; }
  [[nodiscard]] const Table& table() const { return given_->table; }
  [[nodiscard]] std::int64_t row_bytes() const { return row_bytes_; }
  [[nodiscard]] std::int64_t rows_at_once() const;
  [[nodiscard]] bool is_streamed() const { return given_->read_rows != nullptr; }
  // Whether the table still has the count of ids and the row map of its description.
  [[nodiscard]] bool has_same_keys() const;

  // A copy of some rows, so that what is hashed is what is written.
  struct Piece {
    std::vector<std::int64_t> rows;
    std::vector<std::int64_t> ids;  // if the table has them; 0 for a row without one
    std::string_view bytes;         // dense, in one of the two below
    std::vector<char> gathered;
    std::vector<char> converted;
  };
  // Fills in the rest from `piece.rows`.
  void read(Piece& piece) const;
  [[nodiscard]] std::uint64_t hash_of(const Piece& piece, std::int64_t position) const;
  void require_finite(const Piece& piece) const;

 private:
  void take_ids(bool unused_rows);
  // Some rows from `first` on: at least one, and none that the file leaves out.
  [[nodiscard]] Matrix rows_from(std::int64_t first) const;
  [[nodiscard]] float scale_for_fp8() const;
  void convert_rows(Piece& piece, std::int64_t first, std::int64_t count) const;
  [[noreturn]] void refuse(const Piece& piece, std::int64_t position) const;

  const ModelTable* given_;
  Window* window_;
  Execution execution_;
  Rows weight_;
  std::span<const std::int64_t> ids_;
  files::StoredTable description_;
  std::int64_t row_bytes_;
};

}  // namespace bagjit
