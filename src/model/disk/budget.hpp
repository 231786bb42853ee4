// How a memory limit is shared out among a model's tables.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace bagjit {

struct TableSize {
  std::int64_t rows = 0;
  std::int64_t row_bytes = 0;

  [[nodiscard]] std::int64_t bytes() const { return rows * row_bytes; }
};

struct Budget {
  // The tables on disk whose rows have one size share a cache, so the busier ones get more of it.
  struct Cache {
    std::int64_t row_bytes = 0;
    std::vector<std::size_t> tables{};
    std::int64_t buckets = 0;
  };
  std::vector<Cache> caches{};     // none, if every table fits
  std::int64_t pieces_joined = 1;  // for one hash in memory
  std::int64_t bytes = 0;          // of the caches and the hashes, which are one allocation
  std::int64_t hash_bytes = 0;
  std::int64_t whole_bytes = 0;  // of the tables that stay in memory
};

// `fixed` bytes are taken already. Throws if the limit is too small, and names one that is not.
Budget share_out(std::int64_t limit, std::int64_t fixed, std::span<const TableSize> tables);

// The count of a table's hashes in memory.
std::int64_t hashes_of(const TableSize& table, std::int64_t pieces_joined);

}  // namespace bagjit
