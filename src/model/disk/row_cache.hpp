// A cache of rows of one size, which any number of threads read and fill. None of them waits.
//
// A key has one bucket of 16 ways, whose tags share a cache line, and a way's row lies at a fixed
// address. Kernels read rows there, so an evicted row must outlast the runs that have found it.
// Each bucket therefore evicts one row early, and fills that way only once those runs have ended.
#pragma once

#include <array>
#include <atomic>
#include <span>

#include "kernel/layout.hpp"
#include "plan/row_store.hpp"
#include "runtime/readers.hpp"

namespace bagjit {

class RowCache {
 public:
  static constexpr int ways = 16;

  // For keys in [0, keys), and at most `max_rows` of them.
  static std::int64_t least_buckets(std::int64_t keys);
  static std::int64_t bucket_bytes(std::int64_t row_bytes) { return cache_line + ways * row_bytes; }

  // What `find` leaves for a row that is not here, and that row again.
  static constexpr std::int64_t first_missing = -16;
  static constexpr std::int64_t missing(std::int64_t row) { return first_missing - row; }

  // `memory` is zeros, and starts a cache line. Whoever has a row's address is inside `readers`.
  RowCache(void* memory, std::int64_t buckets, std::int64_t row_bytes, const Readers& readers);

  // The keys of one table's rows. Any further rows are always missing.
  struct Keys {
    std::uint32_t first = 0;
    std::uint32_t count = 0;

    [[nodiscard]] bool cover(std::int64_t row) const {
      const auto high = static_cast<std::uint32_t>(static_cast<std::uint64_t>(row) >> 32);
      return (high == 0 ? static_cast<std::uint32_t>(row) : count) < count;
    }
    [[nodiscard]] std::uint32_t of(std::int64_t row) const {
      return first + static_cast<std::uint32_t>(row);
    }
  };
  void prefetch(Keys keys, std::span<const std::int64_t> rows) const;
  void find(Keys keys, RowStore::Lookups& lookups) const;
  // Returns the copy, or null if there is no room just now.
  const void* insert(std::uint32_t key, const void* row);

  // These are for the readers' writer. No run may look up the row that it replaces.
  void replace(std::uint32_t key, const void* row);
  // Stops using at least so many bytes before `end()`.
  void give_up(std::int64_t bytes);
  [[nodiscard]] std::byte* end() const { return rows_ + ways * way_bytes_; }
  [[nodiscard]] std::int64_t most_to_give_up() const { return way_bytes_ * ways * 3 / 4; }

 private:
  struct alignas(cache_line) Bucket {
    std::array<std::atomic<std::uint16_t>, ways> tags;  // 0 marks a free way
    std::array<std::atomic<std::uint8_t>, ways> uses;
    std::atomic<bool> is_taken;  // by a thread that inserts, which alone uses the rest
    bool has_evicted;
    std::uint8_t hand;
    unsigned evicted_in;  // a phase of the readers

    // A bit for each way.
    [[nodiscard]] unsigned ways_with(std::uint32_t tag) const;
  };
  static_assert(sizeof(Bucket) == cache_line);

  // A bucket and a tag together give the key back, so tags of 16 bits are exact.
  struct Place {
    std::uint32_t bucket;
    std::uint32_t tag;
  };
  struct Spread {
    explicit Spread(std::uint32_t buckets);

    std::uint32_t buckets;
    int low_bits;
    int coarse_bits;  // that leave 16 of `buckets`

    [[nodiscard]] Place operator()(std::uint32_t key) const;
  };

  [[nodiscard]] std::byte* row_at(std::int64_t bucket, int way) const {
    return rows_ + way * way_bytes_ + bucket * row_bytes_;
  }
  void find_inline(Keys keys, RowStore::Lookups& lookups) const;
  [[gnu::target("avx2")]] void find_with_avx2(Keys keys, RowStore::Lookups& lookups) const;
  const void* insert_alone(Place place, const void* row);
  void evict(Bucket& bucket, int open_ways, int newest) const;

  Spread spread_;
  Bucket* buckets_;
  std::byte* rows_;  // way after way, so that the last ones can be given up
  std::int64_t row_bytes_;
  std::int64_t way_bytes_;
  std::atomic<int> open_ways_ = ways;
  bool has_avx2_;
  const Readers& readers_;
};

}  // namespace bagjit
