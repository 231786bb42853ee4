// A model file in memory, checked, and the deltas that change it there.
#pragma once

#include <atomic>

#include "model/disk/memory_account.hpp"
#include "model/extras.hpp"
#include "model/held_table.hpp"

namespace bagjit {

// A model or a delta, as far as its header says. Nothing here names the path in an error.
struct OpenedFile : safetensors::MappedFile {
  // A delta is always read, so that nobody can change it once it is checked. Under a limit, a
  // whole model is only reserved.
  OpenedFile(const std::string& path, Loading loading, bool is_limited = false);
  explicit OpenedFile(safetensors::MappedFile file);

  files::Description description;
};

void require_own_version(const files::Description& description);

// One that fits its model.
struct Delta {
  OpenedFile file;
  std::vector<Change> changes{};  // one for each table
  HeldExtras extras{};
  Model result{};                // its tables are as they will be
  std::int64_t added_bytes = 0;  // against a memory limit
};

class StoredModel {
 public:
  // Checks every hash, but those of the rows that a limit leaves on disk.
  explicit StoredModel(OpenedFile file, const DiskSetting* limited = nullptr);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const files::Description& description() const { return file_.description; }
  [[nodiscard]] const HeldExtras& extras() const { return extras_; }
  [[nodiscard]] std::uint64_t version() const { return file_.description.version; }
  // For each table: its overlay if it is on disk, or null.
  [[nodiscard]] std::vector<const Overlay*> overlays() const;
  [[nodiscard]] double changed_share() const { return account_ ? account_->changed_share() : 0; }
  // It checks the hashes of tables on disk too, so no run may read them yet.
  void require_finite() const;

  // For a caller whose copies of the tables, scales included, no delta can reach.
  [[nodiscard]] const Model& lend() const;
  // For a model that replaces `earlier`: it learns which deltas led to its version, and shares the
  // attachments that they have in common.
  void succeed(const StoredModel& earlier);

  // Does all that can fail, and changes no row.
  [[nodiscard]] Delta check(OpenedFile file);
  // After this, readers of the delta's result may run, through its overlays, even during `apply`.
  void stage(Delta& delta) const noexcept;
  void apply(Delta& delta) noexcept;

 private:
  [[nodiscard]] std::uint64_t version_if_saved() const;
  void require_base_of(const files::Description& next) const;
  void require_same_views(const files::Description& next) const;

  OpenedFile file_;
  std::optional<MemoryAccount> account_;
  std::vector<HeldTable> tables_;
  HeldExtras extras_;
  Model model_;
  std::vector<std::uint64_t> history_;  // the versions that it has had, up to its own
  mutable std::atomic<bool> is_lent_ = false;
};

}  // namespace bagjit
