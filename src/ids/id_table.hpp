// The layer that turns raw ids into rows. It knows nothing of tables or kernels, checks no
// argument, and uses only the runtime's memory. IdTable is what an IdMap holds.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "bagjit/ids.hpp"
#include "ids/id_index.hpp"
#include "ids/ranking.hpp"
#include "ids/sightings.hpp"

namespace bagjit {

// Calls body(ids, the position of the first) on each block of [first, last), copied as int64.
template <class Body>
void for_id_blocks(const Indices& ids, std::int64_t first, std::int64_t last, Body body) {
  std::array<std::int64_t, IdIndex::block> copy;  // NOLINT(*-member-init): written first
  for (; first < last; first += IdIndex::block) {
    const std::int64_t count = std::min(last - first, IdIndex::block);
    with_index_type(ids.type, [&]<class Id>(Id) {
      for (std::int64_t i = 0; i < count; ++i) copy[i] = read<Id>(ids.data, first + i);
    });
    body(std::span<const std::int64_t>(copy.data(), count), first);
  }
}

// Each of these takes a block.
void mark_padding(std::span<const std::int64_t> ids, std::optional<std::int64_t> padding_id,
                  std::int64_t* rows);
void hash_block(std::span<const std::int64_t> ids, std::int64_t table_rows, std::int64_t* rows);

inline constexpr std::int64_t max_steps = 2'147'483'647;  // in a setting

struct IdSettings {
  std::int64_t capacity = 1;
  int after = 1;
  std::int64_t counters = 0;
  std::uint32_t half_life = 0;  // or 0, for no counts
  bool by_frequency = false;
  bool counters_follow_capacity = false;
  bool has_first_tags = false;  // see Sightings
};

class IdTable {
 public:
  // The parts of a saved state that it works in, or nulls for memory of its own.
  struct Attachment {
    std::int64_t* header;
    std::int64_t* ids;
    std::int64_t* uses;
    std::int64_t* counters;
  };

  explicit IdTable(const IdSettings& settings, const Attachment& attachment = {});
  static IdTable& of(const IdMap& map) { return *map.table_; }

  [[nodiscard]] const IdSettings& settings() const { return settings_; }
  [[nodiscard]] const Uses& uses() const { return uses_; }
  [[nodiscard]] const IdIndex& index() const { return index_; }
  [[nodiscard]] std::int64_t capacity() const { return ids_.size(); }
  [[nodiscard]] std::span<const std::int64_t> ids() const {
    return {ids_.data(), static_cast<std::size_t>(used_)};
  }

  void find(std::span<const std::int64_t> block, std::optional<std::int64_t> padding_id,
            std::int64_t* rows) const;
  // Counts the hits and the misses among rows that `find` gave.
  // Each counts so many `times`. Returns the misses.
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  std::int64_t count(std::span<const std::int64_t> rows, std::int64_t times = 1) const;

  // Both take what `find` gave for these ids. Only the first can fail.
  [[nodiscard]] bool surely_has_room(std::int64_t lookups) const {
    return uses_.in_step() + lookups <= capacity();
  }
  void require_room(const Indices& ids, std::span<const std::int64_t> rows) const;
  std::span<const std::int64_t> admit(const Indices& ids, std::span<std::int64_t> rows,
                                      bool evicts);
  // Gives every id a row at once. Its rows count as used in the step before, unless in this one.
  std::span<const std::int64_t> admit_all(const Indices& ids, std::span<std::int64_t> rows);
  void end_step();

  RowMoves remove(const Indices& ids);
  RowMoves expire(std::int64_t steps);
  // The other table keeps the lists.
  [[nodiscard]] std::pair<std::unique_ptr<IdTable>, RowMoves> resized(IdSettings settings) const;
  [[nodiscard]] std::span<const std::int64_t> evicted() const { return evicted_; }

  // For a map that follows a file. A row must be released before it gets another id.
  void release(std::int64_t row) { index_.erase(ids_[row]); }
  void assign(std::int64_t row, std::int64_t id);
  // The other rows must have been released.
  void keep_first(std::int64_t rows);

  [[nodiscard]] IdCounts counts() const;
  [[nodiscard]] std::size_t bytes() const;

  [[nodiscard]] std::int64_t state_size() const;
  void save(std::span<std::int64_t> state) const;
  static std::unique_ptr<IdTable> load(std::span<const std::int64_t> state);
  static std::unique_ptr<IdTable> attach(std::span<std::int64_t> state);

 private:
  // One for each group of cores, so that their counting does not slow each other.
  struct alignas(cache_line) Tally {
    std::atomic<std::int64_t> hits = 0;
    std::atomic<std::int64_t> misses = 0;
  };

  void empty_list(std::vector<std::int64_t>& list, std::int64_t room) const;
  bool prepare_for_misses(std::span<const std::int64_t> rows);
  void admit_misses(const Indices& ids, std::span<std::int64_t> rows, bool evicts, int after);
  std::int64_t make_room();
  void require_intact(std::int64_t row) const;
  void set_use(std::int64_t row, Use use);
  void set_counts(const IdCounts& counts);

  // `rows` ascend, and `keeper` gets the lists.
  RowMoves plan_to_free(std::span<const std::int64_t> rows, IdTable& keeper) const;
  RowMoves free_rows(std::vector<std::int64_t>& rows);
  [[nodiscard]] std::vector<std::int64_t> lowest_rows(std::int64_t count, bool by_frequency) const;

  void restore(std::span<const std::int64_t> state);
  void write_header(std::int64_t* state) const;
  void update_header() const {
    if (header_ != nullptr) write_header(header_);
  }

  IdIndex index_;
  Zeroed<std::int64_t> ids_;
  mutable std::array<Tally, 32> tallies_;
  std::int64_t used_ = 0;
  std::uint32_t checksum_ = 0;  // of the rows in use with their ids
  std::int64_t* header_;        // of the state that it is attached to
  IdSettings settings_;
  Sightings sightings_;
  Uses uses_;
  Ranking by_age_{uses_, used_, false};
  Ranking by_count_{uses_, used_, true};
  std::vector<std::int64_t> fresh_;
  std::vector<std::int64_t> evicted_;
  std::vector<std::int64_t> moved_;  // the rows that ids came from, and then those they went to
  std::atomic<std::int64_t> admissions_ = 0;
  std::atomic<std::int64_t> evictions_ = 0;
};

}  // namespace bagjit
