// Removing, expiring and resizing. The last rows in use fill the gaps, so those stay the first
// rows.
#include <algorithm>

#include "ids/id_table.hpp"

namespace bagjit {

RowMoves IdTable::plan_to_free(std::span<const std::int64_t> rows, IdTable& keeper) const {
  const std::int64_t left = used_ - std::ssize(rows);
  const auto last_ones = std::ranges::lower_bound(rows, left);
  keeper.empty_list(keeper.evicted_, std::ssize(rows));
  keeper.empty_list(keeper.moved_, 2 * (last_ones - rows.begin()));
  for (const std::int64_t row : rows) keeper.evicted_.push_back(ids_[row]);
  auto freed = last_ones;
  for (std::int64_t row = left; row < used_; ++row)
    freed != rows.end() && *freed == row ? static_cast<void>(++freed)
                                         : keeper.moved_.push_back(row);
  keeper.moved_.insert(keeper.moved_.end(), rows.begin(), last_ones);
  const std::span<const std::int64_t> both = keeper.moved_;
  return {both.first(both.size() / 2), both.last(both.size() / 2), used_, left};
}

RowMoves IdTable::free_rows(std::vector<std::int64_t>& rows) {
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  for (const std::int64_t row : rows) require_intact(row);
  const RowMoves moves = plan_to_free(rows, *this);
  for (const std::int64_t row : moves.from) require_intact(row);
  for (const std::int64_t row : rows) release(row);
  for (std::size_t i = 0; i < moves.from.size(); ++i) {
    release(moves.from[i]);
    assign(moves.to[i], ids_[moves.from[i]]);
    set_use(moves.to[i], uses_.of(moves.from[i]));
  }
  keep_first(moves.used_after);
  evictions_ += std::ssize(rows);
  update_header();
  return moves;
}

RowMoves IdTable::remove(const Indices& ids) {
  std::vector<std::int64_t> rows(ids.size);
  std::vector<std::int64_t> waiting;  // a copy, since `ids` may be one of this table's lists
  for_id_blocks(ids, 0, ids.size, [&](auto block, std::int64_t first) {
    index_.find(block, &rows[first]);
    if (settings_.after > 1) waiting.insert(waiting.end(), block.begin(), block.end());
  });
  std::erase_if(rows, [](std::int64_t row) { return row < 0; });
  const RowMoves moves = free_rows(rows);
  for (const std::int64_t id : waiting) sightings_.forget(id);
  return moves;
}

RowMoves IdTable::expire(std::int64_t steps) {
  by_age_.reserve(capacity());
  const Rank limit{.step = static_cast<std::uint32_t>(std::max(uses_.step() - steps, 0L))};
  try {
    std::vector<std::int64_t> rows;
    for (std::int64_t row = 0; (row = by_age_.take_listed(limit)) >= 0;) rows.push_back(row);
    if (!by_age_.lists_all_below(limit)) {
      rows.clear();
      for (std::int64_t row = 0; row < used_; ++row) {
        if (by_age_.rank_of(row) < limit) rows.push_back(row);
      }
      const RowMoves moves = free_rows(rows);
      by_age_.refill();
      return moves;
    }
    return free_rows(rows);
  } catch (...) {
    by_age_.clear();
    throw;
  }
}

// In ascending order. Rows of the step are the last to be chosen.
std::vector<std::int64_t> IdTable::lowest_rows(std::int64_t count, bool by_frequency) const {
  if (count <= 0) return {};
  const Ranking& ranking = by_frequency ? by_count_ : by_age_;
  const auto key_of = [&](std::int64_t row) {
    return std::pair(uses_.is_in_step(row), ranking.rank_of(row));
  };
  std::vector<std::pair<bool, Rank>> keys(used_);
  for (std::int64_t row = 0; row < used_; ++row) keys[row] = key_of(row);
  std::ranges::nth_element(keys, keys.begin() + count);
  std::vector<std::int64_t> rows;
  rows.reserve(count);
  for (std::int64_t row = 0; row < used_; ++row) {
    if (key_of(row) < keys[count]) rows.push_back(row);
  }
  return rows;
}

std::pair<std::unique_ptr<IdTable>, RowMoves> IdTable::resized(IdSettings settings) const {
  const bool keeps_counters = Sightings::words_for(settings.counters) == settings_.counters;
  if (keeps_counters) settings.has_first_tags = settings_.has_first_tags;
  auto other = std::make_unique<IdTable>(settings);
  const RowMoves moves =
      plan_to_free(lowest_rows(used_ - settings.capacity, settings.by_frequency), *other);
  other->uses_.resume(uses_.step(), 0);
  for (std::int64_t row = 0, moved = 0; row < moves.used_after; ++row) {
    if (row + 16 < moves.used_after) other->index_.prefetch(ids_[row + 16]);
    const bool is_gap = moved < std::ssize(moves.to) && moves.to[moved] == row;
    const std::int64_t source = is_gap ? moves.from[moved++] : row;
    const Use use = uses_.of(source);
    other->assign(row, ids_[source]);
    other->uses_.set(row, {use.step, uses_.has_counts() ? use.count : 1});
  }
  other->sightings_.take_over(sightings_);
  IdCounts so_far = counts();
  so_far.evictions += moves.used_before - moves.used_after;
  other->set_counts(so_far);
  return {std::move(other), moves};
}

}  // namespace bagjit
