#include "ids/id_table.hpp"

#include <sched.h>

#include <iterator>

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

IdTable::IdTable(const IdSettings& settings, const Attachment& attachment)
    : index_(settings.capacity),
      ids_(settings.capacity, attachment.ids),
      header_(attachment.header),
      settings_(settings),
      sightings_(settings.counters, settings.has_first_tags, attachment.counters),
      uses_(settings.capacity, settings.half_life, attachment.uses) {
  settings_.counters = Sightings::words_for(settings.counters);
  (settings.by_frequency ? by_count_ : by_age_).reserve(settings.capacity);
}

void IdTable::find(std::span<const std::int64_t> block, std::optional<std::int64_t> padding_id,
                   std::int64_t* rows) const {
  index_.find(block, rows);
  mark_padding(block, padding_id, rows);
}

std::int64_t IdTable::count(std::span<const std::int64_t> rows, std::int64_t times) const {
  Tally& tally = tallies_[static_cast<unsigned>(sched_getcpu()) % tallies_.size()];
  tally.hits.fetch_add(times * std::ranges::count_if(rows, [](auto row) { return row >= 0; }),
                       relaxed);
  const std::int64_t misses = times * std::ranges::count(rows, no_row);
  if (misses != 0) tally.misses.fetch_add(misses, relaxed);
  return misses;
}

void IdTable::require_room(const Indices& ids, std::span<const std::int64_t> rows) const {
  if (surely_has_room(std::ssize(rows))) return;
  const std::int64_t misses = std::ranges::count(rows, no_row);
  if (misses == 0 || used_ + misses <= capacity()) return;
  std::vector<std::int64_t> new_ids;
  std::vector<bool> is_joining(used_);
  std::int64_t distinct = uses_.in_step();
  for (std::int64_t i = 0; const std::int64_t row : rows) {
    if (row == no_row) new_ids.push_back(read(ids, i));
    if (row >= 0 && !is_joining[row] && !uses_.is_in_step(row)) {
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
       distinct, uses_.in_step(), capacity());
}

// One large call must not leave the map larger for ever.
void IdTable::empty_list(std::vector<std::int64_t>& list, std::int64_t room) const {
  const auto held = static_cast<std::int64_t>(list.capacity());
  if (held > std::max({4 * room, capacity() / 128, 1024L})) list = std::vector<std::int64_t>();
  list.clear();
  list.reserve(room);
}

// False if there are none.
bool IdTable::prepare_for_misses(std::span<const std::int64_t> rows) {
  const std::int64_t misses = std::ranges::count(rows, no_row);
  empty_list(fresh_, std::min(misses, capacity()));
  empty_list(moved_, 0);
  empty_list(evicted_, std::clamp(used_ + misses - capacity(), 0L, capacity()));
  return misses != 0;
}

std::span<const std::int64_t> IdTable::admit(const Indices& ids, std::span<std::int64_t> rows,
                                             bool evicts) {
  const bool has_misses = prepare_for_misses(rows);
  count(rows);
  if (evicts) uses_.use(rows);
  if (has_misses) admit_misses(ids, rows, evicts, settings_.after);
  update_header();
  return fresh_;
}

std::span<const std::int64_t> IdTable::admit_all(const Indices& ids, std::span<std::int64_t> rows) {
  std::vector<std::int64_t> guests;  // in the step only while this call evicts
  std::ranges::copy_if(rows, std::back_inserter(guests),
                       [&](std::int64_t row) { return row >= 0 && !uses_.is_in_step(row); });
  prepare_for_misses(rows);
  uses_.use(rows);
  admit_misses(ids, rows, true, 1);
  for (const auto* const list : {&guests, &fresh_}) {
    for (const std::int64_t row : *list) set_use(row, {uses_.step() - 1, uses_.of(row).count});
  }
  for (std::size_t i = 0; settings_.after > 1 && i < fresh_.size(); ++i)
    sightings_.forget(ids_[fresh_[i]]);
  update_header();
  return fresh_;
}

void IdTable::admit_misses(const Indices& ids, std::span<std::int64_t> rows, bool evicts,
                           int after) {
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (i + 16 < std::ssize(rows) && rows[i + 16] == no_row) index_.prefetch(read(ids, i + 16));
    if (rows[i] != no_row) continue;
    const std::int64_t id = read(ids, i);
    rows[i] = index_.find(id);
    if (rows[i] != no_row && evicts) uses_.use(rows[i]);
    // A step has no room only if another thread has changed the ids since they were counted.
    if (rows[i] != no_row || (evicts ? uses_.in_step() : used_) == capacity()) continue;
    if (after > 1 && !sightings_.reaches(id, after)) continue;
    assign(rows[i] = fresh_.emplace_back(make_room()), id);
    set_use(rows[i], evicts ? Use{uses_.step(), 1} : Use{});
  }
  // An id's lookups before the one that admitted it get its row too.
  for (std::int64_t i = 0; after > 1 && !fresh_.empty() && i < std::ssize(rows); ++i) {
    if (rows[i] != no_row) continue;
    rows[i] = index_.find(read(ids, i));
    if (rows[i] != no_row && evicts) uses_.use(rows[i]);
  }
  admissions_.fetch_add(std::ssize(fresh_), relaxed);
}

std::int64_t IdTable::make_room() {
  if (used_ < capacity()) return used_;
  const std::int64_t row = (settings_.by_frequency ? by_count_ : by_age_).take();
  require_intact(row);
  evicted_.push_back(ids_[row]);
  release(row);
  evictions_.store(evictions_.load(relaxed) + 1, relaxed);
  return row;
}

void IdTable::require_intact(std::int64_t row) const {
  if (header_ != nullptr && (row < 0 || index_.find(ids_[row]) != row))
    fail(ErrorCode::invalid_argument, "the id map's state was overwritten while in use: load one");
}

void IdTable::set_use(std::int64_t row, Use use) {
  uses_.set(row, use);
  by_age_.note(row);
  by_count_.note(row);
}

void IdTable::end_step() {
  if (uses_.end_step(used_)) {
    by_age_.clear();
    by_count_.clear();
  }
  update_header();
}

void IdTable::assign(std::int64_t row, std::int64_t id) {
  if (row < used_) checksum_ -= checksum_term(row, ids_[row]);
  checksum_ += checksum_term(row, id);
  ids_[row] = id;
  index_.insert(id, row);
  used_ = std::max(used_, row + 1);
}

void IdTable::keep_first(std::int64_t rows) {
  while (used_ > rows) {
    --used_;
    checksum_ -= checksum_term(used_, std::exchange(ids_[used_], 0));
    uses_.set(used_, {});
  }
}

void IdTable::set_counts(const IdCounts& counts) {
  tallies_[0].hits = counts.hits;
  tallies_[0].misses = counts.misses;
  admissions_ = counts.admissions;
  evictions_ = counts.evictions;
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
  return sizeof(IdTable) + index_.bytes() + ids_.bytes() + uses_.bytes() + by_age_.bytes() +
         by_count_.bytes() + sightings_.words().size_bytes() +
         (fresh_.capacity() + evicted_.capacity() + moved_.capacity()) * sizeof(std::int64_t);
}

}  // namespace bagjit
