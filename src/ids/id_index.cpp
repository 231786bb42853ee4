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

std::int64_t IdIndex::find(std::int64_t id) const {
  std::int64_t bucket = home_of(id);
  for (std::int64_t left = buckets_.size(); left > 0; --left, bucket = after(bucket)) {
    const std::int64_t row = buckets_[bucket].row_of(id);
    if (row >= 0 || buckets_[bucket].passed.load(acquire) == 0) return row;
  }
  return -1;
}

// Each round looks in one bucket for every id that is still open, so that all misses overlap.
void IdIndex::find(std::span<const std::int64_t> ids, std::int64_t* rows) const {
  // NOLINTBEGIN(*-member-init): written before they are read
  std::array<const Bucket*, block + buckets_ahead> places;
  std::array<std::uint16_t, block> open;
  std::array<std::uint8_t, block> goes_on;
  // NOLINTEND(*-member-init)
  const Bucket* const first = buckets_.data();
  const std::int64_t size = buckets_.size();
  const std::uint64_t seed = seed_;
  std::int64_t count = std::ssize(ids);
  for (std::int64_t i = 0; i < count; ++i) {
    places[i] = first + place_of(scramble(ids[i] ^ seed), size);
    open[i] = static_cast<std::uint16_t>(i);
    if (i < buckets_ahead) __builtin_prefetch(places[i]);
  }
  for (std::int64_t round = 0; count != 0 && round < size; ++round) {
    std::fill_n(places.begin() + count, buckets_ahead, first);
    for (std::int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(places[i + buckets_ahead]);
      const std::int64_t row = rows[open[i]] = places[i]->row_of(ids[open[i]]);
      goes_on[i] = int{row < 0} & int{places[i]->passed.load(acquire) != 0};
    }
    std::int64_t left = 0;
    for (std::int64_t i = 0; i < count; left += goes_on[i++]) {
      places[left] = places[i];
      open[left] = open[i];
    }
    count = left;
    for (std::int64_t i = 0; i < count; ++i) {
      places[i] = places[i] + 1 == first + size ? first : places[i] + 1;
      if (i < buckets_ahead) __builtin_prefetch(places[i]);
    }
  }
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
