// A model file in memory, checked, and the deltas that change it there.
#pragma once

#include <atomic>
#include <deque>

#include "bagjit/ids.hpp"
#include "files/description.hpp"
#include "files/mapped_file.hpp"
#include "ids/overlay.hpp"

namespace bagjit {

// A model or a delta, as far as its header says. Nothing here names the path in an error.
struct OpenedFile : safetensors::MappedFile {
  // A delta is always read, so that nobody can change it once it is checked.
  OpenedFile(const std::string& path, Loading loading);
  explicit OpenedFile(safetensors::MappedFile file);

  files::Description description;
};

// The rows of one table that a delta replaces.
struct Change {
  std::int64_t count = 0;
  const void* rows = nullptr;  // int64, ascending
  const void* bytes = nullptr;
  const void* ids = nullptr;  // int64, if the table has them
  std::optional<Overlay> overlay{};
};

// One that fits its model.
struct Delta {
  OpenedFile file;
  std::vector<Change> changes{};  // one for each table
};

class StoredModel {
 public:
  // Checks every hash.
  explicit StoredModel(OpenedFile file);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] std::uint64_t version() const { return file_.description.version; }

  // For a caller whose copies of the tables, scales included, no delta can reach.
  [[nodiscard]] const Model& lend() const;

  // Does all that can fail, and changes no row.
  [[nodiscard]] Delta check(OpenedFile file);
  // Readers that go through the delta's overlays may run meanwhile.
  void apply(Delta& delta) noexcept;

 private:
  void add_table(const files::StoredTable& stored);
  void check_rows(std::size_t table) const;
  void require_same_scales(const files::Description& next) const;
  [[nodiscard]] Change check_change(std::size_t table, OpenedFile& file) const;
  [[nodiscard]] std::uint64_t hash_of(std::size_t table, std::int64_t row) const;

  OpenedFile file_;
  Model model_;
  std::deque<IdMap> id_maps_;
  mutable std::atomic<bool> is_lent_ = false;
};

}  // namespace bagjit
