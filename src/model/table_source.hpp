// One table's rows as a file holds them, a few at a time, so that saving needs no copy of it.
#pragma once

#include <vector>

#include "files/description.hpp"
#include "plan/checks.hpp"

namespace bagjit {

class TableSource {
 public:
  // It refers to `given`, which must have passed forward's checks.
  TableSource(const ModelTable& given, const Execution& execution);

  // Without its hash.
  [[nodiscard]] const files::StoredTable& description() const { return description_; }
  [[nodiscard]] const Table& table() const { return given_->table; }
  [[nodiscard]] std::int64_t row_bytes() const { return row_bytes_; }
  [[nodiscard]] std::int64_t rows_at_once() const;
  [[nodiscard]] std::optional<std::int64_t> id_of(std::int64_t row) const {
    return row < std::ssize(ids_) ? std::optional(ids_[row]) : std::nullopt;
  }

  struct Buffers {
    std::vector<char> gathered;
    std::vector<char> converted;
  };
  // A dense copy of these rows, in one of the buffers.
  std::string_view read(std::span<const std::int64_t> rows, Buffers& buffers) const;

 private:
  const ModelTable* given_;
  Execution execution_;
  Rows weight_;
  std::span<const std::int64_t> ids_;
  files::StoredTable description_;
  std::int64_t row_bytes_;
};

}  // namespace bagjit
