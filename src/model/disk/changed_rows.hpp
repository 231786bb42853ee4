// The rows that deltas have changed, which the file therefore no longer holds. They take their
// memory from a cache, as they come. One thread may add rows while any number read the others.
#pragma once

#include <atomic>
#include <span>

#include "kernel/integers.hpp"
#include "model/disk/row_cache.hpp"

namespace bagjit {

class ChangedRows {
 public:
  using Link = std::atomic<std::uint32_t>;  // an entry's number from 1, or 0
  static constexpr std::int64_t chains_in_bucket = 4;

  // `chains` is zeros.
  ChangedRows(std::span<Link> chains, std::int64_t row_bytes, RowCache& cache)
      : chains_(chains), row_bytes_(row_bytes), cache_(cache) {}

  [[nodiscard]] const void* find(std::int64_t key) const;
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t capacity() const { return cache_.most_to_give_up() / entry_bytes(); }

  // There must be room, and no run may look up this row.
  void put(std::int64_t key, const void* row);
  // Returns so much of the cache's memory to the system, in the room of as many rows as these.
  void give_back(std::int64_t bytes);
  [[nodiscard]] std::int64_t rows_in(std::int64_t bytes) const {
    return divide_up(bytes, entry_bytes());
  }
  [[nodiscard]] std::int64_t bytes_left() const { return (capacity() - size()) * entry_bytes(); }

 private:
  // An entry is a key, a link and a row.
  static constexpr std::int64_t link_at = sizeof(std::int64_t);
  static constexpr std::int64_t row_at = link_at + sizeof(std::uint32_t);

  [[nodiscard]] std::int64_t entry_bytes() const { return row_at + row_bytes_; }
  [[nodiscard]] std::byte* entry(std::int64_t number) const {
    return cache_.end() - number * entry_bytes();
  }
  [[nodiscard]] Link& chain_of(std::int64_t key) const;

  std::span<Link> chains_;
  std::int64_t row_bytes_;
  RowCache& cache_;
  std::atomic<std::int64_t> size_ = 0;
};

}  // namespace bagjit
