#include "ids/id_table.hpp"

#include <sched.h>

#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr auto relaxed = std::memory_order_relaxed;

std::int64_t count_distinct(std::vector<std::int64_t>& values) {
  std::ranges::sort(values);
  return std::unique(values.begin(), values.end()) - values.begin();
}

std::uint32_t checksum_term(std::int64_t row, std::int64_t id) {
  return static_cast<std::uint32_t>(scramble(scramble(row) ^ id));
}

}  // namespace

void mark_padding(std::span<const std::int64_t> ids, std::optional<std::int64_t> padding_id,
                  std::int64_t* rows) {
  if (!padding_id) return;
  for (std::size_t i = 0; i < ids.size(); ++i)
    rows[i] = ids[i] == *padding_id ? padding_row : rows[i];
}

void hash_block(std::span<const std::int64_t> ids, std::int64_t table_rows, std::int64_t* rows) {
  for (const std::int64_t id : ids) *rows++ = place_of(scramble(id), table_rows);
}

IdTable::IdTable(std::int64_t capacity, int admit_after, std::int64_t counters,
                 const Attachment& attachment)
    : index_(capacity),
      ids_(capacity, attachment.ids),
      header_(attachment.header),
      admit_after_(admit_after),
      sightings_(counters, attachment.counters),
      recency_(capacity, attachment.steps) {}

void IdTable::find(std::span<const std::int64_t> block, std::optional<std::int64_t> padding_id,
                   std::int64_t* rows) const {
  index_.find(block, rows);
  mark_padding(block, padding_id, rows);
}

void IdTable::count(std::span<const std::int64_t> rows) const {
  Tally& tally = tallies_[static_cast<unsigned>(sched_getcpu()) % tallies_.size()];
  tally.hits.fetch_add(std::ranges::count_if(rows, [](auto row) { return row >= 0; }), relaxed);
  if (const auto misses = std::ranges::count(rows, no_row)) tally.misses.fetch_add(misses, relaxed);
}

void IdTable::require_room(const Indices& ids, std::span<const std::int64_t> rows) const {
  if (surely_has_room(std::ssize(rows))) return;
  const std::int64_t misses = std::ranges::count(rows, no_row);
  if (misses == 0 || used_ + misses <= capacity()) return;
  std::vector<std::int64_t> new_ids;
  std::vector<bool> is_joining(used_);
  std::int64_t distinct = recency_.used_in_step();
  for (std::int64_t i = 0; const std::int64_t row : rows) {
    if (row == no_row) new_ids.push_back(read(ids, i));
    if (row >= 0 && !is_joining[row] && !recency_.is_in_step(row)) {
      is_joining[row] = true;
      ++distinct;
    }
    ++i;
  }
  if (distinct + misses <= capacity()) return;
  distinct += count_distinct(new_ids);
  if (distinct <= capacity()) return;
  fail(ErrorCode::too_large,
       "the step has %ld distinct ids, %ld of them from its earlier calls: must have at most %ld, "
       "the capacity",
       distinct, recency_.used_in_step(), capacity());
}

std::span<const std::int64_t> IdTable::admit(const Indices& ids, std::span<std::int64_t> rows,
                                             bool evicts) {
  const std::int64_t misses = std::ranges::count(rows, no_row);
  fresh_.clear();
  fresh_.reserve(std::min(misses, capacity()));
  count(rows);
  if (evicts) recency_.use(rows);
  if (misses != 0) admit_misses(ids, rows, evicts);
  update_header();
  return fresh_;
}

void IdTable::admit_misses(const Indices& ids, std::span<std::int64_t> rows, bool evicts) {
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (i + 16 < std::ssize(rows) && rows[i + 16] == no_row) index_.prefetch(read(ids, i + 16));
    if (rows[i] != no_row) continue;
    const std::int64_t id = read(ids, i);
    rows[i] = index_.find(id);
    // A step has no room only if another thread has changed the ids since they were counted.
    if (rows[i] != no_row || (evicts ? recency_.used_in_step() : used_) == capacity()) continue;
    if (admit_after_ > 1 && !sightings_.reaches(id, admit_after_)) continue;
    assign(rows[i] = fresh_.emplace_back(make_room()), id);
    if (evicts) recency_.use(rows[i]);
  }
  // An id's lookups before the one that admitted it get its row too.
  for (std::int64_t i = 0; admit_after_ > 1 && !fresh_.empty() && i < std::ssize(rows); ++i) {
    if (rows[i] == no_row) rows[i] = index_.find(read(ids, i));
  }
  admissions_.fetch_add(std::ssize(fresh_), relaxed);
}

std::int64_t IdTable::make_room() {
  if (used_ < capacity()) return used_;
  const std::int64_t row = recency_.oldest();
  if (header_ != nullptr && (row < 0 || index_.find(ids_[row]) != row))
    fail(ErrorCode::invalid_argument, "the id map's state was overwritten while in use: load one");
  release(row);
  evictions_.store(evictions_.load(relaxed) + 1, relaxed);
  return row;
}

void IdTable::assign(std::int64_t row, std::int64_t id) {
  if (row < used_) checksum_ -= checksum_term(row, ids_[row]);
  checksum_ += checksum_term(row, id);
  ids_[row] = id;
  index_.insert(id, row);
  used_ = std::max(used_, row + 1);
}

void IdTable::keep_first(std::int64_t rows) {
  for (; used_ > rows; --used_) checksum_ -= checksum_term(used_ - 1, ids_[used_ - 1]);
}

IdCounts IdTable::counts() const {
  IdCounts counts{.admissions = admissions_.load(relaxed), .evictions = evictions_.load(relaxed)};
  for (const Tally& tally : tallies_) {
    counts.hits += tally.hits.load(relaxed);
    counts.misses += tally.misses.load(relaxed);
  }
  return counts;
}

std::size_t IdTable::bytes() const {
  return sizeof(IdTable) + index_.bytes() + ids_.bytes() + recency_.bytes() +
         sightings_.words().size_bytes() + fresh_.capacity() * sizeof(std::int64_t);
}

}  // namespace bagjit
