// An id map's saved state: a header, each row's id, each row's last step in 32 bits, and the
// counters of admission.
#include <cstring>
#include <limits>

#include "ids/id_table.hpp"
#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t id_state_version = 1;

struct Header {
  std::int64_t version;
  std::int64_t capacity;
  std::int64_t admit_after;
  std::int64_t counters;
  std::int64_t used;
  std::int64_t step;
  std::int64_t hits;
  std::int64_t misses;
  std::int64_t admissions;
  std::int64_t evictions;
};
constexpr std::int64_t header_size = sizeof(Header) / sizeof(std::int64_t);

std::int64_t size_of_state(std::int64_t capacity, std::int64_t counters) {
  return header_size + capacity + divide_up(capacity, 2) + counters;
}

void require_within(const char* field, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  fail(ErrorCode::invalid_argument, "the id map's state has %s = %ld: must be in [%ld, %ld]", field,
       value, least, most);
}

Header checked_header(std::span<const std::int64_t> state) {
  require_within("a size", std::ssize(state), header_size, max_capacity * 4);
  const auto header = read<Header>(state.data(), 0);
  require_within("version", header.version, 1, id_state_version);
  require_within("capacity", header.capacity, 1, max_capacity);
  require_within("admit_after", header.admit_after, 1, 255);
  require_within("counters", header.counters, header.admit_after > 1 ? 1 : 0, max_capacity + 1);
  const std::int64_t size = size_of_state(header.capacity, Sightings::words_for(header.counters));
  require_within("a size", std::ssize(state), size, size);
  require_within("used", header.used, 0, header.capacity);
  require_within("step", header.step, 1, std::numeric_limits<std::uint32_t>::max());
  for (const auto count : {header.hits, header.misses, header.admissions, header.evictions})
    require_within("a count", count, 0, std::int64_t{1} << 62);
  return header;
}

}  // namespace

std::int64_t IdTable::state_size() const {
  return size_of_state(capacity(), std::ssize(sightings_.words()));
}

void IdTable::save(std::span<std::int64_t> state) const {
  const auto [hits, misses, admissions, evictions] = counts();
  const auto counters = sightings_.words();
  std::ranges::fill(state, 0);
  write(state.data(), 0,
        Header{id_state_version, capacity(), admit_after_, std::ssize(counters), used_,
               recency_.step(), hits, misses, admissions, evictions});
  std::ranges::copy(ids(), state.begin() + header_size);
  std::int64_t* const steps = state.data() + header_size + capacity();
  for (std::int64_t row = 0; row < used_; ++row) write(steps, row, recency_.last_used(row));
  std::ranges::copy(counters, state.last(counters.size()).begin());
}

std::unique_ptr<IdTable> IdTable::load(std::span<const std::int64_t> state) {
  const Header header = checked_header(state);
  auto table = std::make_unique<IdTable>(header.capacity, header.admit_after, header.counters);
  table->recency_.restore_step(header.step);
  const auto ids = state.subspan(header_size, header.used);
  const std::int64_t* const steps = ids.data() + header.capacity;
  for (std::int64_t row = 0; row < header.used; ++row) {
    if (row + 16 < header.used) table->index_.prefetch(ids[row + 16]);
    if (table->index_.find(ids[row]) >= 0)
      fail(ErrorCode::invalid_argument, "the id map's state has id %ld twice", ids[row]);
    const auto step = read<std::uint32_t>(steps, row);
    require_within("a row's last step", step, 0, header.step);
    table->assign(row, ids[row]);
    table->recency_.restore(row, step);
  }
  const auto counters = table->sightings_.words();
  std::ranges::copy(state.last(counters.size()), counters.begin());
  table->tallies_[0].hits = header.hits;
  table->tallies_[0].misses = header.misses;
  table->admissions_ = header.admissions;
  table->evictions_ = header.evictions;
  return table;
}

}  // namespace bagjit
