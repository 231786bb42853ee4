// Keeps one whole model, and the deltas that follow it, within a memory limit.
#pragma once

#include <memory>

#include "model/disk/disk_tables.hpp"

namespace bagjit {

class MemoryAccount {
 public:
  // `file` comes from `OpenFile::reserve`. This reads all that stays in memory into it.
  MemoryAccount(const safetensors::MappedFile& file, const files::Description& description,
                const DiskSetting& setting);

  // Null if that table is in memory.
  [[nodiscard]] DiskTables* disk_of(std::size_t table) const {
    return disk_ != nullptr && disk_->holds(table) ? disk_.get() : nullptr;
  }
  [[nodiscard]] double changed_share() const {
    return disk_ != nullptr ? disk_->changed_share() : 0;
  }

  // Throws unless a delta's result fits. Returns the bytes that it adds, apart from rows on disk.
  [[nodiscard]] std::int64_t check(const files::Description& before,
                                   const files::Description& after,
                                   std::span<const ListedRows> rows) const;
  void charge(std::int64_t bytes) noexcept;

 private:
  std::int64_t limit_;
  std::int64_t spare_ = 0;
  std::unique_ptr<DiskTables> disk_;
};

}  // namespace bagjit
