#include "ids/id_index.hpp"

#include <algorithm>
#include <chrono>
#include <limits>

namespace bagjit {
namespace {

constexpr std::int64_t buckets_ahead = 24;
constexpr std::uint16_t most_passed = std::numeric_limits<std::uint16_t>::max();
constexpr auto acquire = std::memory_order_acquire;
constexpr auto release = std::memory_order_release;

}  // namespace

// Seven slots in ten are taken at most, and one id in 14 then lies outside its own bucket.
IdIndex::IdIndex(std::int64_t capacity)
    : buckets_(capacity * 2 / 7 + 2),
      seed_(scramble(reinterpret_cast<std::uintptr_t>(this) ^
                     std::chrono::steady_clock::now().time_since_epoch().count())) {}

// A slot that is given to another id between the two reads would pair the old id with the new row.
// The writer counts an insertion between writing the one and the other, which shows that.
[[gnu::always_inline]] inline std::int64_t IdIndex::Bucket::row_of(std::int64_t id) const {
  for (;;) {
    const std::uint16_t before = insertions.load(acquire);
    std::uint32_t found = 0;
#pragma GCC unroll 5
    for (int slot = 0; slot < slots; ++slot) {
      const std::uint32_t matches = -static_cast<std::uint32_t>(ids[slot].load(acquire) == id);
      found |= rows[slot].load(acquire) & matches;
    }
    if (insertions.load(acquire) == before) [[likely]]
      return std::int64_t{found} - 1;
  }
}

std::int64_t IdIndex::find_from(std::int64_t bucket, std::int64_t id) const {
  for (std::int64_t left = buckets_.size(); left > 0; --left, bucket = after(bucket)) {
    const std::int64_t row = buckets_[bucket].row_of(id);
    if (row >= 0 || buckets_[bucket].passed.load(acquire) == 0) return row;
  }
  return -1;
}

std::int64_t IdIndex::find(std::int64_t id) const { return find_from(home_of(id), id); }

// An id that may lie in a later bucket waits for a second round, while that bucket is fetched.
void IdIndex::find(std::span<const std::int64_t> ids, std::int64_t* rows) const {
  std::array<const Bucket*, block> homes;  // NOLINT(*-member-init): written before it is read
  std::array<std::uint16_t, block> open;   // NOLINT(*-member-init): the same
  const std::int64_t count = std::ssize(ids);
  const Bucket* const buckets = buckets_.data();
  const std::int64_t size = buckets_.size();
  const std::uint64_t seed = seed_;
  const auto fetch = [&](std::int64_t i) {
    __builtin_prefetch(homes[i] = buckets + place_of(scramble(ids[i] ^ seed), size));
  };
  for (std::int64_t i = 0; i < std::min(count, buckets_ahead); ++i) fetch(i);
  std::int64_t waiting = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    if (i + buckets_ahead < count) fetch(i + buckets_ahead);
    const Bucket* const home = homes[i];
    const std::int64_t row = rows[i] = home->row_of(ids[i]);
    const int goes_on = int{row < 0} & int{home->passed.load(acquire) != 0};
    __builtin_prefetch(home + goes_on);
    open[waiting] = static_cast<std::uint16_t>(i);
    waiting += goes_on;
  }
  for (const std::uint16_t i : std::span(open).first(waiting))
    rows[i] = find_from(after(homes[i] - buckets), ids[i]);
}

void IdIndex::insert(std::int64_t id, std::int64_t row) {
  for (std::int64_t at = home_of(id);; at = after(at)) {
    Bucket& bucket = buckets_[at];
    for (int slot = 0; slot < slots; ++slot) {
      if (bucket.rows[slot].load(acquire) != 0) continue;
      bucket.ids[slot].store(id, release);
      bucket.insertions.store(bucket.insertions.load(acquire) + 1, release);
      bucket.rows[slot].store(static_cast<std::uint32_t>(row + 1), release);
      return;
    }
    if (const auto passed = bucket.passed.load(acquire); passed != most_passed)
      bucket.passed.store(passed + 1, release);
  }
}

void IdIndex::erase(std::int64_t id) {
  for (std::int64_t at = home_of(id);; at = after(at)) {
    Bucket& bucket = buckets_[at];
    for (int slot = 0; slot < slots; ++slot) {
      if (bucket.ids[slot].load(acquire) == id && bucket.rows[slot].load(acquire) != 0)
        return bucket.rows[slot].store(0, release);
    }
    if (const auto passed = bucket.passed.load(acquire); passed != most_passed)
      bucket.passed.store(passed - 1, release);
  }
}

}  // namespace bagjit
