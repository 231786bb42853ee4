// An id map's saved state: a header, each row's id, each row's last step in 32 bits, and the
// counters of admission.
//
// `save` writes version 1. An attached state has version 2 and the same size, so that a loader can
// fill it from either. Its header fills three high halves that were zeros.
#include <cstring>
#include <limits>

#include "ids/id_table.hpp"
#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t saved_version = 1;
constexpr std::int64_t attached_version = 2;

struct Header {
  std::int64_t version;
  std::int64_t capacity;
  std::int64_t admit_after;
  std::uint32_t counters;
  std::uint32_t checksum;
  std::uint32_t used;
  std::uint32_t callers_first;  // the map keeps these two as it finds them
  std::uint32_t step;
  std::uint32_t callers_second;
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
  require_within("version", header.version, saved_version, attached_version);
  if (header.version == saved_version)
    require_within("a high half", header.checksum | header.callers_first | header.callers_second, 0,
                   0);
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

void IdTable::write_header(std::int64_t* state) const {
  const auto [hits, misses, admissions, evictions] = counts();
  const auto before = read<Header>(state, 0);
  const bool is_attached = state == header_;
  write(state, 0,
        Header{is_attached ? attached_version : saved_version, capacity(), admit_after_,
               static_cast<std::uint32_t>(sightings_.words().size()), is_attached ? checksum_ : 0,
               static_cast<std::uint32_t>(used_), before.callers_first, recency_.step(),
               before.callers_second, hits, misses, admissions, evictions});
}

void IdTable::save(std::span<std::int64_t> state) const {
  if (state.data() == header_) return update_header();
  const auto counters = sightings_.words();
  std::ranges::fill(state, 0);
  write_header(state.data());
  std::ranges::copy(ids(), state.begin() + header_size);
  std::int64_t* const steps = state.data() + header_size + capacity();
  for (std::int64_t row = 0; row < used_; ++row) write(steps, row, recency_.last_used(row));
  std::ranges::copy(counters, state.last(counters.size()).begin());
}

// Takes all but the counters of admission. It changes no value of an attached state.
void IdTable::restore(std::span<const std::int64_t> state) {
  const auto header = read<Header>(state.data(), 0);
  recency_.restore_step(header.step);
  const auto ids = state.subspan(header_size, std::min<std::int64_t>(header.used, capacity()));
  const std::int64_t* const steps = ids.data() + capacity();
  for (std::int64_t row = 0; row < std::ssize(ids); ++row) {
    if (row + 16 < std::ssize(ids)) index_.prefetch(ids[row + 16]);
    if (index_.find(ids[row]) >= 0)
      fail(ErrorCode::invalid_argument, "the id map's state has id %ld twice", ids[row]);
    const auto step = read<std::uint32_t>(steps, row);
    require_within("a row's last step", step, 0, header.step);
    assign(row, ids[row]);
    recency_.restore(row, step);
  }
  if (header.version == attached_version && header.checksum != checksum_)
    fail(ErrorCode::invalid_argument, "the id map's state has ids that do not match its checksum");
  tallies_[0].hits = header.hits;
  tallies_[0].misses = header.misses;
  admissions_ = header.admissions;
  evictions_ = header.evictions;
}

std::unique_ptr<IdTable> IdTable::load(std::span<const std::int64_t> state) {
  const Header header = checked_header(state);
  auto table = std::make_unique<IdTable>(header.capacity, header.admit_after, header.counters);
  table->restore(state);
  const auto counters = table->sightings_.words();
  std::ranges::copy(state.last(counters.size()), counters.begin());
  return table;
}

std::unique_ptr<IdTable> IdTable::attach(std::span<std::int64_t> state) {
  const Header header = checked_header(state);
  std::int64_t* const ids = state.data() + header_size;
  std::int64_t* const steps = ids + header.capacity;
  auto table = std::make_unique<IdTable>(
      header.capacity, header.admit_after, header.counters,
      Attachment{state.data(), ids, steps, steps + divide_up(header.capacity, 2)});
  table->restore(state);
  for (std::int64_t row = header.used; row < header.capacity; ++row)
    table->recency_.restore(row, 0);
  table->update_header();
  return table;
}

}  // namespace bagjit
