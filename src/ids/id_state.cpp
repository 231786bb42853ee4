// An id map's saved state: a header, each row's id, each row's last step and perhaps its count in
// 32 bits each, and the counters of admission.
//
// Version 2 fills five high halves of the header that were zeros. Without counts it has the size of
// version 1, so that a loader can fill an attached state from either.
#include <cstring>
#include <limits>

#include "ids/id_table.hpp"
#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t newest_version = 2;

constexpr std::uint32_t by_frequency_flag = 1;
constexpr std::uint32_t movable_tags_flag = 2;
constexpr std::uint32_t following_counters_flag = 4;

struct Header {
  std::int64_t version;
  std::uint32_t capacity;
  std::uint32_t half_life;
  std::uint32_t admit_after;
  std::uint32_t flags;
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

std::int64_t size_of_state(const IdSettings& settings) {
  return header_size + settings.capacity + Uses::words_for(settings.capacity, settings.half_life) +
         Sightings::words_for(settings.counters);
}

IdSettings settings_in(const Header& header) {
  const bool has_first_tags = header.counters != 0 && (header.flags & movable_tags_flag) == 0;
  // Version 1 does not tell whether the number of counters was the default.
  const bool follow = has_first_tags ? header.counters == Sightings::words_for(header.capacity)
                                     : (header.flags & following_counters_flag) != 0;
  return {header.capacity,  static_cast<int>(header.admit_after),    header.counters,
          header.half_life, (header.flags & by_frequency_flag) != 0, follow,
          has_first_tags};
}

std::uint32_t flags_of(const IdSettings& settings) {
  const std::uint32_t flags = settings.by_frequency ? by_frequency_flag : 0;
  if (settings.counters == 0 || settings.has_first_tags) return flags;
  return flags | movable_tags_flag |
         (settings.counters_follow_capacity ? following_counters_flag : 0);
}

void require_within(const char* field, std::int64_t value, std::int64_t least, std::int64_t most) {
  if (value >= least && value <= most) return;
  fail(ErrorCode::invalid_argument, "the id map's state has %s = %ld: must be in [%ld, %ld]", field,
       value, least, most);
}

Header checked_header(std::span<const std::int64_t> state) {
  require_within("a size", std::ssize(state), header_size, max_capacity * 4);
  const auto header = read<Header>(state.data(), 0);
  require_within("version", header.version, 1, newest_version);
  const std::uint32_t high_halves = header.half_life | header.flags | header.checksum |
                                    header.callers_first | header.callers_second;
  if (header.version == 1) require_within("a high half", high_halves, 0, 0);
  require_within("flags", header.flags, 0, 2 * following_counters_flag - 1);
  require_within("half_life", header.half_life, header.flags & by_frequency_flag, max_steps);
  require_within("capacity", header.capacity, 1, max_capacity);
  require_within("admit_after", header.admit_after, 1, 255);
  require_within("counters", header.counters, header.admit_after > 1 ? 1 : 0, max_capacity + 1);
  const std::int64_t size = size_of_state(settings_in(header));
  require_within("a size", std::ssize(state), size, size);
  require_within("used", header.used, 0, header.capacity);
  require_within("step", header.step, 1, std::numeric_limits<std::uint32_t>::max());
  for (const auto count : {header.hits, header.misses, header.admissions, header.evictions})
    require_within("a count", count, 0, std::int64_t{1} << 62);
  return header;
}

}  // namespace

std::int64_t IdTable::state_size() const { return size_of_state(settings_); }

void IdTable::write_header(std::int64_t* state) const {
  const auto [hits, misses, admissions, evictions] = counts();
  const auto before = read<Header>(state, 0);
  const std::uint32_t flags = flags_of(settings_);
  const bool fits_version_1 = state != header_ && flags == 0 && !uses_.has_counts();
  const auto half = [](std::int64_t value) { return static_cast<std::uint32_t>(value); };
  write(state, 0,
        Header{fits_version_1 ? 1 : newest_version, half(capacity()), settings_.half_life,
               half(settings_.after), flags, half(settings_.counters),
               fits_version_1 ? 0 : checksum_, half(used_), before.callers_first, uses_.step(),
               before.callers_second, hits, misses, admissions, evictions});
}

void IdTable::save(std::span<std::int64_t> state) const {
  if (state.data() == header_) return update_header();
  const auto counters = sightings_.words();
  const auto uses = uses_.values(used_);
  std::ranges::fill(state, 0);
  write_header(state.data());
  std::ranges::copy(ids(), state.begin() + header_size);
  std::memcpy(state.data() + header_size + capacity(), uses.data(), uses.size_bytes());
  std::ranges::copy(counters, state.last(counters.size()).begin());
}

// The uses and the counters must be in place. It changes no value of a sound state.
void IdTable::restore(std::span<const std::int64_t> state) {
  const auto header = read<Header>(state.data(), 0);
  const auto ids = state.subspan(header_size, std::min<std::int64_t>(header.used, capacity()));
  for (std::int64_t row = 0; row < std::ssize(ids); ++row) {
    if (row + 16 < std::ssize(ids)) index_.prefetch(ids[row + 16]);
    if (index_.find(ids[row]) >= 0)
      fail(ErrorCode::invalid_argument, "the id map's state has id %ld twice", ids[row]);
    require_within("a row's last step", uses_.of(row).step, 0, header.step);
    assign(row, ids[row]);
  }
  if (header.version != 1 && header.checksum != checksum_)
    fail(ErrorCode::invalid_argument, "the id map's state has ids that do not match its checksum");
  uses_.resume(header.step, used_);
  set_counts({header.hits, header.misses, header.admissions, header.evictions});
}

std::unique_ptr<IdTable> IdTable::load(std::span<const std::int64_t> state) {
  const Header header = checked_header(state);
  auto table = std::make_unique<IdTable>(settings_in(header));
  const auto uses = table->uses_.values(header.used);
  std::memcpy(uses.data(), state.data() + header_size + header.capacity, uses.size_bytes());
  const auto counters = table->sightings_.words();
  std::ranges::copy(state.last(counters.size()), counters.begin());
  table->restore(state);
  return table;
}

std::unique_ptr<IdTable> IdTable::attach(std::span<std::int64_t> state) {
  const IdSettings settings = settings_in(checked_header(state));
  std::int64_t* const ids = state.data() + header_size;
  std::int64_t* const uses = ids + settings.capacity;
  std::int64_t* const counters = uses + Uses::words_for(settings.capacity, settings.half_life);
  auto table = std::make_unique<IdTable>(settings, Attachment{state.data(), ids, uses, counters});
  table->restore(state);
  table->update_header();
  return table;
}

}  // namespace bagjit
