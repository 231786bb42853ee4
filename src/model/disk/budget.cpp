#include "model/disk/budget.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>

#include "kernel/fail.hpp"
#include "kernel/integers.hpp"
#include "model/disk/changed_rows.hpp"
#include "model/pieces.hpp"

namespace bagjit {
namespace {

// Of the room, the most that whole tables and that hashes may take.
constexpr std::int64_t part_for_small_tables = 4;
constexpr std::int64_t part_for_hashes = 8;
// Past this, a miss would read more than 64 KiB.
constexpr std::int64_t most_pieces_joined = 64;
// So that 32 bits can count a cache's rows.
constexpr std::int64_t most_buckets = 1 << 28;
constexpr std::int64_t past_any_memory = std::int64_t{1} << 60;
constexpr std::int64_t huge_page_bytes = 2 << 20;

struct Claim {
  Budget::Cache cache;
  std::int64_t rows = 0;
  // Lookups are skewed, so a table's need grows more slowly than its size.
  double weight = 0;

  [[nodiscard]] std::int64_t bucket_bytes() const {
    return RowCache::bucket_bytes(cache.row_bytes) +
           ChangedRows::chains_in_bucket * std::int64_t{sizeof(ChangedRows::Link)};
  }
  // With these it holds every row, even once deltas have changed them all.
  [[nodiscard]] std::int64_t enough_buckets() const {
    return std::min(divide_up(rows * (cache.row_bytes + 16), 11 * cache.row_bytes), most_buckets);
  }
};

// Returns the bytes that are left, or less than 0.
std::int64_t size_caches(std::vector<Claim>& claims, std::int64_t room) {
  double weight = 0;
  for (Claim& claim : claims) {
    claim.cache.buckets = RowCache::least_buckets(claim.rows);
    room -= claim.cache.buckets * claim.bucket_bytes() + 2 * cache_line;  // and their alignment
    weight += claim.weight;
  }
  if (room < 0) return room;
  // Those that may leave some of their share go first.
  std::ranges::sort(claims, {}, [](const Claim& claim) {
    return static_cast<double>(claim.enough_buckets() * claim.bucket_bytes()) / claim.weight;
  });
  for (Claim& claim : claims) {
    const double part = std::min(claim.weight / weight, 1.0);
    const auto share = std::min(static_cast<std::int64_t>(static_cast<double>(room) * part), room);
    const std::int64_t more = std::clamp<std::int64_t>(claim.enough_buckets() - claim.cache.buckets,
                                                       0, share / claim.bucket_bytes());
    claim.cache.buckets += more;
    room -= more * claim.bucket_bytes();
    weight -= claim.weight;
  }
  return room;
}

// `on_disk` lists the tables, smallest first.
std::optional<Budget> budget_within(std::int64_t room, std::span<const TableSize> tables,
                                    std::span<const std::size_t> on_disk) {
  const auto sum = [&](auto of) {
    std::int64_t total = 0;
    for (const std::size_t t : on_disk) total = std::min(total + of(tables[t]), past_any_memory);
    return total;
  };
  const std::int64_t all = sum([](const TableSize& table) { return table.bytes(); });
  if (all <= room) return Budget{.whole_bytes = all};
  if (room <= 0) return std::nullopt;
  Budget budget;
  while (budget.whole_bytes + tables[on_disk[0]].bytes() <= room / part_for_small_tables) {
    budget.whole_bytes += tables[on_disk[0]].bytes();
    on_disk = on_disk.subspan(1);
  }
  room -= budget.whole_bytes;
  if (room >= 2 * huge_page_bytes) room -= room % huge_page_bytes;

  const auto hash_bytes = [&](const TableSize& table) {
    return divide_up(4 * hashes_of(table, budget.pieces_joined), cache_line) * cache_line;
  };
  while (sum(hash_bytes) > room / part_for_hashes) {
    if (++budget.pieces_joined > most_pieces_joined) return std::nullopt;
  }
  std::vector<Claim> claims;
  std::map<std::int64_t, std::size_t> claim_of_size;
  for (const std::size_t t : on_disk) {
    std::size_t& latest =
        claim_of_size.try_emplace(tables[t].row_bytes, claims.size()).first->second;
    if (latest == claims.size() || claims[latest].rows + tables[t].rows > max_rows) {
      latest = claims.size();
      claims.push_back({{tables[t].row_bytes}});
    }
    Claim& claim = claims[latest];
    claim.cache.tables.push_back(t);
    claim.rows += tables[t].rows;
    claim.weight += std::sqrt(static_cast<double>(tables[t].bytes()));
  }
  budget.hash_bytes = sum(hash_bytes);
  const std::int64_t left = size_caches(claims, room - budget.hash_bytes);
  if (left < 0) return std::nullopt;
  budget.bytes = room - left;
  for (Claim& claim : claims) budget.caches.push_back(std::move(claim.cache));
  return budget;
}

}  // namespace

std::int64_t hashes_of(const TableSize& table, std::int64_t pieces_joined) {
  return divide_up(table.rows, rows_in_piece(table.row_bytes) * pieces_joined);
}

Budget share_out(std::int64_t limit, std::int64_t fixed, std::span<const TableSize> tables) {
  std::vector<std::size_t> by_size(tables.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, {}, [&](std::size_t t) { return tables[t].bytes(); });
  if (auto budget = budget_within(limit - fixed, tables, by_size)) return std::move(*budget);
  std::int64_t room = std::max<std::int64_t>(limit - fixed, 1024);
  while (!budget_within(room, tables, by_size)) room += room / 8;
  fail(ErrorCode::out_of_memory,
       "memory_limit = %ld: must be %ld or more for this model, whose id maps, row maps and "
       "attachments take %ld",
       limit, fixed + room, fixed);
}

}  // namespace bagjit
