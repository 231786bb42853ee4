#include "model/disk/row_cache.hpp"

#include <emmintrin.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "bagjit/runtime.hpp"
#include "kernel/integers.hpp"

namespace bagjit {
namespace {

constexpr std::uint32_t no_such_tag = 0xffff;
constexpr std::int64_t tags_in_all = no_such_tag - 1;
// A hit writes nothing once its row has so many, so threads share the lines of hot rows.
constexpr std::uint8_t most_uses = 7;
// Their buckets are asked for together.
constexpr std::size_t lookups_at_once = 64;

void note_absent(std::int64_t& lookup, RowStore::Lookups& lookups) {
  if (lookup >= RowStore::settled) {
    lookup -= RowStore::settled;
    return;
  }
  --lookups.found;
  if (lookup < 0) return;
  lookup = RowCache::missing(lookup);
  ++lookups.missing;
}

}  // namespace

std::int64_t RowCache::least_buckets(std::int64_t keys) {
  return static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(divide_up(keys, tags_in_all)));
}

RowCache::RowCache(void* memory, std::int64_t buckets, std::int64_t row_bytes,
                   const Readers& readers)
    : spread_(buckets),
      buckets_(static_cast<Bucket*>(memory)),
      rows_(reinterpret_cast<std::byte*>(buckets_ + buckets)),
      row_bytes_(row_bytes),
      way_bytes_(buckets * row_bytes),
      has_avx2_(supports(Isa::avx2)),
      readers_(readers) {}

RowCache::Spread::Spread(std::uint32_t buckets)
    : buckets(buckets),
      low_bits(31 - std::countl_zero(buckets)),
      coarse_bits(std::max(low_bits - 15, 0)) {}

// The keys of one tag take neighbouring buckets, from a start that the golden ratio spreads evenly.
// All of it is in 32 bits, for vectors.
inline RowCache::Place RowCache::Spread::operator()(std::uint32_t key) const {
  const std::uint32_t high = key >> low_bits;
  const std::uint32_t start =
      (high * 0x9e3779b9U >> 16) * (buckets >> coarse_bits) >> (16 - coarse_bits);
  const std::uint32_t bucket = start + (key - (high << low_bits));
  return {std::min(bucket, bucket - buckets), high + 1};
}

// Not atomic as a whole, but each of its tags is.
[[gnu::no_sanitize_thread]] inline unsigned RowCache::Bucket::ways_with(std::uint32_t tag) const {
  const auto* const halves = reinterpret_cast<const __m128i*>(this);
  const __m128i wanted = _mm_set1_epi16(static_cast<std::int16_t>(tag));
  return _mm_movemask_epi8(
      _mm_packs_epi16(_mm_cmpeq_epi16(halves[0], wanted), _mm_cmpeq_epi16(halves[1], wanted)));
}

void RowCache::prefetch(Keys keys, std::span<const std::int64_t> rows) const {
  // As assembly, since a compiler drops a loop that does nothing but __builtin_prefetch.
  for (const std::int64_t row : rows)
    asm volatile("prefetcht0 %0" ::"m"(buckets_[spread_(keys.of(row)).bucket]));
}

[[gnu::always_inline]] inline void RowCache::find_inline(Keys keys,
                                                         RowStore::Lookups& lookups) const {
  // Copies, since any store below might change the members.
  const Spread spread = spread_;
  Bucket* const buckets = buckets_;
  const auto start = reinterpret_cast<std::int64_t>(rows_);
  const auto row_bytes = static_cast<std::uint32_t>(row_bytes_);
  const std::int64_t way_bytes = way_bytes_;
  lookups.found = std::ssize(lookups.rows);
  // NOLINTBEGIN(*-member-init): written first
  std::array<Bucket*, lookups_at_once> homes;
  std::array<std::uint32_t, lookups_at_once> tags;
  std::array<std::int64_t, lookups_at_once> first_ways;
  // NOLINTEND(*-member-init)
  for (std::span rest = lookups.rows; !rest.empty();) {
    const std::span rows = rest.first(std::min(rest.size(), lookups_at_once));
    rest = rest.subspan(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const Place place = spread(keys.of(rows[i]));
      homes[i] = buckets + place.bucket;
      tags[i] = keys.cover(rows[i]) ? place.tag : no_such_tag;
      first_ways[i] = start + static_cast<std::int64_t>(std::uint64_t{place.bucket} * row_bytes);
    }
#pragma GCC unroll 4
    for (std::size_t i = 0; i < rows.size(); ++i) __builtin_prefetch(homes[i]);
#pragma GCC unroll 2
    for (std::size_t i = 0; i < rows.size(); ++i) {
      Bucket& bucket = *homes[i];
      const unsigned found = bucket.ways_with(tags[i]);
      if (found == 0) [[unlikely]] {
        note_absent(rows[i], lookups);
        continue;
      }
      const std::int64_t way = std::countr_zero(found);
      static_cast<void>(bucket.tags[way].load());  // which orders the reads of the row
      if (const std::uint8_t uses = bucket.uses[way].load(std::memory_order_relaxed);
          uses < most_uses) [[unlikely]]
        bucket.uses[way].store(uses + 1, std::memory_order_relaxed);
      rows[i] = first_ways[i] + way * way_bytes;
    }
  }
}

[[gnu::target("avx2")]] void RowCache::find_with_avx2(Keys keys, RowStore::Lookups& lookups) const {
  find_inline(keys, lookups);
}

void RowCache::find(Keys keys, RowStore::Lookups& lookups) const {
  has_avx2_ ? find_with_avx2(keys, lookups) : find_inline(keys, lookups);
}

const void* RowCache::insert(std::uint32_t key, const void* row) {
  const Place place = spread_(key);
  std::atomic<bool>& is_taken = buckets_[place.bucket].is_taken;
  if (is_taken.exchange(true, std::memory_order_acquire)) return nullptr;
  const void* const copy = insert_alone(place, row);
  is_taken.store(false, std::memory_order_release);
  return copy;
}

const void* RowCache::insert_alone(Place place, const void* row) {
  Bucket& bucket = buckets_[place.bucket];
  const int open_ways = open_ways_;
  const unsigned open = (1U << open_ways) - 1;
  if (const unsigned same = bucket.ways_with(place.tag) & open)
    return row_at(place.bucket, std::countr_zero(same));
  const unsigned free = bucket.ways_with(0) & open;
  if (free == 0) evict(bucket, open_ways, -1);  // its free way was given up
  if (free == 0 || (bucket.has_evicted && !readers_.has_drained(bucket.evicted_in))) return nullptr;
  const int way = std::countr_zero(free);
  void* const copy = std::memcpy(row_at(place.bucket, way), row, row_bytes_);
  bucket.uses[way].store(0, std::memory_order_relaxed);
  bucket.tags[way].store(place.tag, std::memory_order_release);
  if (std::has_single_bit(free)) evict(bucket, open_ways, way);
  return copy;
}

// The least used row goes. Each eviction also takes a use from one row in turn, so that rows which
// were hot once go in the end.
void RowCache::evict(Bucket& bucket, int open_ways, int newest) const {
  const auto uses_of = [&](int way) { return bucket.uses[way].load(std::memory_order_relaxed); };
  bucket.hand = static_cast<std::uint8_t>((bucket.hand + 1) % open_ways);
  if (const int uses = uses_of(bucket.hand); uses > 0)
    bucket.uses[bucket.hand].store(uses - 1, std::memory_order_relaxed);
  int victim = -1;
  for (int i = 0, way = bucket.hand; i < open_ways; ++i) {
    way = way + 1 == open_ways ? 0 : way + 1;
    if (way != newest && (victim < 0 || uses_of(way) < uses_of(victim))) victim = way;
  }
  bucket.tags[victim] = 0;
  bucket.has_evicted = true;
  bucket.evicted_in = readers_.phase();
}

void RowCache::replace(std::uint32_t key, const void* row) {
  const Place place = spread_(key);
  const Bucket& bucket = buckets_[place.bucket];
  const Readers::Inside inside(readers_);  // so that the way is not filled again meanwhile
  for (int way = 0; way < ways; ++way) {
    if (bucket.tags[way] == place.tag) std::memcpy(row_at(place.bucket, way), row, row_bytes_);
  }
}

void RowCache::give_up(std::int64_t bytes) {
  const int before = open_ways_;
  const int after = ways - static_cast<int>(divide_up(bytes, way_bytes_));
  if (after >= before) return;
  open_ways_ = after;
  readers_.wait_for_earlier();  // none fills those ways now
  for (Bucket& bucket : std::span(buckets_, spread_.buckets)) {
    for (int way = after; way < before; ++way) bucket.tags[way] = 0;
  }
  readers_.wait_for_earlier();  // and none reads them
}

}  // namespace bagjit
