// The id map's public functions, and plain hashing.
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

void require_positive(const char* name, std::int64_t value, std::int64_t limit) {
  if (value >= 1 && value <= limit) return;
  fail(value < 1 ? ErrorCode::invalid_argument : ErrorCode::too_large,
       "%s = %ld: must be in [1, %ld]", name, value, limit);
}

}  // namespace

IdMap::IdMap(std::int64_t capacity, const Admission& admission) {
  require_positive("capacity", capacity, max_capacity);
  require_positive("admission.after", admission.after, 255);
  const std::int64_t counters = admission.counters.value_or(capacity);
  require_positive("admission.counters", counters, max_capacity);
  if (admission.counters && admission.after == 1) {
    fail(ErrorCode::invalid_argument,
         "admission.counters: must not be given where ids are admitted at first sight");
  }
  table_ = guarded([&] {
    return std::make_unique<IdTable>(capacity, admission.after, admission.after > 1 ? counters : 0);
  });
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
    find_uncounted(call, *table_, ids, rows, options);
    if (options.evicts) table_->require_room(ids, rows);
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
