// One table of an open model, with its ids, and the part of a delta that changes it.
#pragma once

#include "bagjit/ids.hpp"
#include "files/description.hpp"
#include "files/mapped_file.hpp"
#include "model/disk/table_on_disk.hpp"

namespace bagjit {

class HeldTable;

// The rows of one table that a delta replaces, with all that applying them takes.
struct Change : ListedRows {
  const void* bytes = nullptr;
  const void* ids = nullptr;  // int64, if the table has them
  // What runs read while the table is rewritten: an overlay, or a table of the new capacity.
  std::optional<Overlay> overlay{};
  std::unique_ptr<HeldTable> resized{};
  bool is_staged = false;                  // whether `resized` has its rows
  std::unique_ptr<TableOnDisk> on_disk{};  // as it will be, for a table that is there
};

// Takes a table's tensors from a delta.
Change listed_change(const files::StoredTable& after, safetensors::Contents& delta);
std::uint64_t hash_of_row(const files::StoredTable& after, const Change& change, std::int64_t i);

// Its functions take its description, which the model keeps.
class HeldTable {
 public:
  // Takes its tensors from a whole model, which must outlive it. It reads none of them.
  HeldTable(const files::StoredTable& stored, safetensors::Contents& file);
  // Of zeros, and with no id yet.
  HeldTable(const files::StoredTable& stored, bool is_on_disk);

  // Makes the map, and room for the rows that the file leaves out. Checks every hash. With
  // `disk`, in which it has this `number`, its rows stay there, and its view has only addresses.
  void load(const files::StoredTable& stored, const safetensors::MappedFile& file, DiskTables* disk,
            std::size_t number);

  [[nodiscard]] const Table& view() const { return view_; }
  [[nodiscard]] const Overlay* overlay() const {
    return on_disk_ != nullptr ? &on_disk_->overlay : nullptr;
  }
  // The sum of the hashes of these rows.
  [[nodiscard]] std::uint64_t hash_of(std::int64_t first, std::int64_t last) const;
  void require_finite(const files::StoredTable& stored) const;

  // Does all that can fail, and changes no row.
  [[nodiscard]] Change check(const files::StoredTable& before, const files::StoredTable& after,
                             safetensors::Contents& delta) const;
  void allow_writes() { room_.allow_writes(); }
  // Fills `change.resized`, if there is one. With `consumes`, this table's rows are lost.
  void stage(const files::StoredTable& before, const files::StoredTable& after, Change& change,
             bool consumes) const noexcept;
  void apply(const files::StoredTable& before, const files::StoredTable& after,
             Change& change) noexcept;

 private:
  void read_ids(const files::StoredTable& stored);
  void check_rows(const files::StoredTable& stored);
  void write_rows(const Change& change) const noexcept;
  [[nodiscard]] void* row_at(std::int64_t row) const;
  [[nodiscard]] std::span<const std::int64_t> ids() const;
  [[nodiscard]] std::uint64_t hash_of(std::span<const std::int64_t> rows) const;

  Table view_;
  const void* listed_ids_ = nullptr;  // in the file, until `load`
  const void* listed_pieces_ = nullptr;
  std::unique_ptr<TableOnDisk> on_disk_;
  std::unique_ptr<IdMap> ids_;
  safetensors::Room room_;  // unless its rows lie in the file's memory
};

}  // namespace bagjit
