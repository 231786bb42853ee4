// The id map's public functions, and plain hashing.
#include <tuple>

#include "ids/id_table.hpp"
#include "plan/call.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t bytes_per_id = 6 * cache_line;  // what a miss is worth, for the team

void check(const Indices& ids, std::span<std::int64_t> rows) {
  const Rows output = checked({"rows"}, rows);
  require_apart(output, checked({"ids"}, ids));
  require_size(output, ids.size, "one for each id");
}

// Calls translate(a block of ids, its rows).
template <class Translate>
void for_blocks(const Call& call, const Indices& ids, std::span<std::int64_t> rows,
                std::int64_t cost, Translate translate) {
  check(ids, rows);
  call.for_rows(ids.size, cost, [&](std::int64_t first, std::int64_t last) {
    for_id_blocks(ids, first, last, [&](std::span<const std::int64_t> block, std::int64_t at) {
      translate(block, rows.subspan(at, block.size()));
    });
  });
}

void find_uncounted(const Call& call, const IdTable& table, const Indices& ids,
                    std::span<std::int64_t> rows, const IdOptions& options) {
  for_blocks(call, ids, rows, bytes_per_id,
             [&](auto block, auto own) { table.find(block, options.padding_id, own.data()); });
}

// For a call that gives out rows, and so rewrites the list of evicted ids while it reads its own.
void find_to_admit(const Call& call, const IdTable& table, const Indices& ids,
                   std::span<std::int64_t> rows, const IdOptions& options) {
  Rows evicted = checked({"evicted()"}, table.evicted());
  evicted.written = true;
  require_apart(evicted, checked({"ids"}, ids));
  find_uncounted(call, table, ids, rows, options);
  if (options.evicts) table.require_room(ids, rows);
}

void require_positive(const char* name, std::int64_t value, std::int64_t limit) {
  if (value >= 1 && value <= limit) return;
  fail(value < 1 ? ErrorCode::invalid_argument : ErrorCode::too_large,
       "%s = %ld: must be in [1, %ld]", name, value, limit);
}

constexpr std::int64_t default_half_life = 1000;

// Half as many where rows have counts, so that no map takes over 40 bytes a row by default.
std::int64_t default_counters(const IdSettings& settings) {
  return divide_up(settings.capacity, settings.half_life != 0 ? 2 : 1);
}

IdSettings checked_settings(std::int64_t capacity, const Admission& admission) {
  require_positive("capacity", capacity, max_capacity);
  require_positive("admission.after", admission.after, 255);
  require_positive("admission.counters", admission.counters.value_or(1), max_capacity);
  require_positive("admission.half_life", admission.half_life.value_or(1), max_steps);
  if (admission.counters && admission.after == 1) {
    fail(ErrorCode::invalid_argument,
         "admission.counters: must not be given where ids are admitted at first sight");
  }
  if (admission.eviction > Eviction::frequency) {
    fail(ErrorCode::invalid_argument, "admission.eviction = %d: must be recency or frequency",
         static_cast<int>(admission.eviction));
  }
  IdSettings settings{.capacity = capacity, .after = admission.after};
  settings.by_frequency = admission.eviction == Eviction::frequency;
  settings.half_life = static_cast<std::uint32_t>(
      admission.half_life.value_or(settings.by_frequency ? default_half_life : 0));
  if (admission.after == 1) return settings;
  settings.counters = admission.counters.value_or(default_counters(settings));
  settings.counters_follow_capacity = !admission.counters;
  return settings;
}

IdSettings with_capacity(IdSettings settings, std::int64_t capacity) {
  require_positive("capacity", capacity, max_capacity);
  settings.capacity = capacity;
  settings.has_first_tags = false;
  if (settings.counters_follow_capacity) settings.counters = default_counters(settings);
  return settings;
}

}  // namespace

IdMap::IdMap(std::int64_t capacity, const Admission& admission) {
  const IdSettings settings = checked_settings(capacity, admission);
  table_ = guarded([&] { return std::make_unique<IdTable>(settings); });
}

IdMap::IdMap(IdMap&& other) noexcept = default;
IdMap& IdMap::operator=(IdMap&& other) noexcept = default;
IdMap::~IdMap() = default;

void IdMap::find(const Indices& ids, std::span<std::int64_t> rows, const IdOptions& options,
                 const Execution& execution) const {
  with_call<64>(execution, [&](const Call& call) {
    for_blocks(call, ids, rows, bytes_per_id, [&](auto block, auto own) {
      table_->find(block, options.padding_id, own.data());
      table_->count(own);
    });
  });
}

std::span<const std::int64_t> IdMap::admit(const Indices& ids, std::span<std::int64_t> rows,
                                           const IdOptions& options, const Execution& execution) {
  return with_call<64>(execution, [&](const Call& call) {
    find_to_admit(call, *table_, ids, rows, options);
    return table_->admit(ids, rows, options.evicts);
  });
}

void IdMap::require_room(const Indices& ids, const IdOptions& options) const {
  if (table_->surely_has_room(checked({"ids"}, ids).width) || !options.evicts) return;
  with_call({.threads = 1}, [&](Call& call) {
    const std::span rows(call.arena.array<std::int64_t>(ids.size), ids.size);
    find_uncounted(call, *table_, ids, rows, options);
    table_->require_room(ids, rows);
  });
}

std::span<const std::int64_t> IdMap::assign(const Indices& ids, std::span<std::int64_t> rows,
                                            const IdOptions& options, const Execution& execution) {
  if (!options.evicts)
    fail(ErrorCode::invalid_argument, "options.evicts: must be set, since every id gets a row");
  return with_call<64>(execution, [&](const Call& call) {
    find_to_admit(call, *table_, ids, rows, options);
    return table_->admit_all(ids, rows);
  });
}

RowMoves IdMap::remove(const Indices& ids) {
  checked({"ids"}, ids);
  return guarded([&] { return table_->remove(ids); });
}

RowMoves IdMap::expire(std::int64_t steps) {
  require_positive("steps", steps, max_steps);
  return guarded([&] { return table_->expire(steps); });
}

RowMoves IdMap::resize(std::int64_t capacity, const std::optional<Admission>& admission) {
  const IdSettings settings = admission ? checked_settings(capacity, *admission)
                                        : with_capacity(table_->settings(), capacity);
  RowMoves moves;
  std::tie(table_, moves) = guarded([&] { return table_->resized(settings); });
  return moves;
}

std::int64_t IdMap::usage(std::span<std::int64_t> last_steps,
                          std::span<std::int64_t> counts) const {
  const Uses& uses = table_->uses();
  const std::array lists{checked({"last_steps"}, last_steps), checked({"counts"}, counts)};
  require_apart(lists[0], lists[1]);
  for (const Rows& list : lists) {
    if (list.width != 0) require_size(list, std::ssize(ids()), "one for each id, or none");
  }
  if (!counts.empty() && !uses.has_counts())
    fail(ErrorCode::invalid_argument, "counts: only a map with admission.half_life keeps them");
  for (std::int64_t row = 0; std::int64_t & step : last_steps) step = uses.of(row++).step;
  for (std::int64_t row = 0; std::int64_t & count : counts) count = uses.of(row++).count;
  return uses.step();
}

std::span<const std::int64_t> IdMap::evicted() const noexcept { return table_->evicted(); }
void IdMap::end_step() noexcept { table_->end_step(); }
std::int64_t IdMap::capacity() const noexcept { return table_->capacity(); }
std::span<const std::int64_t> IdMap::ids() const noexcept { return table_->ids(); }
IdCounts IdMap::counts() const noexcept { return table_->counts(); }
std::size_t IdMap::bytes() const noexcept { return table_->bytes(); }
std::int64_t IdMap::state_size() const noexcept { return table_->state_size(); }

void IdMap::save(std::span<std::int64_t> state) const {
  require_size(checked({"state"}, state), state_size(), "as state_size says");
  table_->save(state);
}

IdMap IdMap::load(std::span<const std::int64_t> state) {
  checked({"state"}, state);
  IdMap map(1);
  map.table_ = guarded([&] { return IdTable::load(state); });
  return map;
}

IdMap IdMap::attach(std::span<std::int64_t> state) {
  checked({"state"}, state);
  IdMap map(1);
  map.table_ = guarded([&] { return IdTable::attach(state); });
  return map;
}

void hash_ids(const Indices& ids, std::int64_t table_rows, std::span<std::int64_t> rows,
              const IdOptions& options, const Execution& execution) {
  require_positive("table_rows", table_rows, max_rows);
  with_call<64>(execution, [&](const Call& call) {
    for_blocks(call, ids, rows, 0, [&](auto block, auto own) {
      hash_block(block, table_rows, own.data());
      mark_padding(block, options.padding_id, own.data());
    });
  });
}

}  // namespace bagjit
