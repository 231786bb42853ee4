// The hash table from ids to rows. One thread may write while any number read, and none waits.
//
// A bucket is one cache line, so most lookups have one miss, and a batch overlaps them. Entries
// never move: one that finds its bucket full goes to the next, and each bucket counts those that
// passed it.
#pragma once

#include <array>
#include <atomic>
#include <span>

#include "ids/zeroed.hpp"
#include "kernel/hash.hpp"
#include "kernel/layout.hpp"

namespace bagjit {

class IdIndex {
 public:
  // The most that `find` takes at once.
  static constexpr std::int64_t block = 512;

  // It must never hold more than `capacity` ids.
  explicit IdIndex(std::int64_t capacity);

  // The row, or -1.
  [[nodiscard]] std::int64_t find(std::int64_t id) const;
  void find(std::span<const std::int64_t> ids, std::int64_t* rows) const;
  void prefetch(std::int64_t id) const { __builtin_prefetch(&buckets_[home_of(id)]); }

  // The id must be absent, and present.
  void insert(std::int64_t id, std::int64_t row);
  void erase(std::int64_t id);

  [[nodiscard]] std::size_t bytes() const { return buckets_.bytes(); }

 private:
  static constexpr int slots = 5;

  struct alignas(cache_line) Bucket {
    std::array<std::atomic<std::int64_t>, slots> ids;
    std::array<std::atomic<std::uint32_t>, slots> rows;  // plus 1, so that 0 marks a free slot
    std::atomic<std::uint16_t> insertions;
    std::atomic<std::uint16_t> passed;  // stays at its largest value, once there

    [[nodiscard]] std::int64_t row_of(std::int64_t id) const;
  };
  static_assert(sizeof(Bucket) == cache_line);

  [[nodiscard]] std::int64_t home_of(std::int64_t id) const {
    return place_of(scramble(id ^ seed_), buckets_.size());
  }
  [[nodiscard]] std::int64_t after(std::int64_t bucket) const {
    return bucket + 1 == buckets_.size() ? 0 : bucket + 1;
  }

  Zeroed<Bucket> buckets_;
  std::uint64_t seed_;  // differs from run to run, so that no list of ids always collides
};

}  // namespace bagjit
