// Tables keyed by raw 64-bit ids: a map that gives each id a row of its own, or plain hashing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bagjit/train.hpp"

namespace bagjit {

inline constexpr std::int64_t max_capacity = 2'147'483'647;

// Which id gives up its row when the map is full.
enum class Eviction : std::uint8_t {
  recency = 0,    // the one whose last step is oldest
  frequency = 1,  // the one with the lowest count of lookups, and among those the oldest
};

struct Admission {
  int after = 1;  // an id gets a row when it is seen for this time, up to 255
  // How many ids without a row are counted at once, at 8 bytes each. Default: the capacity, or half
  // of it in a map with a half-life.
  std::optional<std::int64_t> counters{};
  Eviction eviction = Eviction::recency;
  // With this the map counts each row's lookups, and halves the counts once in so many steps.
  // Default: 1,000 for eviction by frequency, and otherwise no counts.
  std::optional<std::int64_t> half_life{};
};

struct IdCounts {
  std::int64_t hits = 0;    // lookups of an id that had a row before the call
  std::int64_t misses = 0;  // all others, but padding
  std::int64_t admissions = 0;
  std::int64_t evictions = 0;  // ids that lost their row, in any way
};

struct IdOptions {
  std::optional<std::int64_t> padding_id{};  // becomes `padding_row`, and never gets a row
  // If false, `admit` gives out only rows that are still free, and counts as no use of any row.
  bool evicts = true;
};

// What a table must do to follow its map, as `move_rows` does. The rows in use are always the
// first, so when ids go, those of the last rows move into the gaps.
struct RowMoves {
  std::span<const std::int64_t> from{};  // ascending, as is `to`
  std::span<const std::int64_t> to{};
  std::int64_t used_before = 0;
  std::int64_t used_after = 0;
};

class IdTable;

// From any 64-bit id to a row in [0, capacity). Its results depend on its calls alone.
//
// `find`, `counts` and lookups through Table::ids may run on any threads at any time, and never
// wait, except beside `resize`. The other functions take one caller at a time. A list that one
// returns lasts until the next call that changes the map's ids.
class BAGJIT_API IdMap {
 public:
  explicit IdMap(std::int64_t capacity, const Admission& admission = {});
  IdMap(IdMap&& other) noexcept;
  IdMap& operator=(IdMap&& other) noexcept;
  ~IdMap();

  // Each id's row, or `no_row`. Look these up with Feature::translated.
  void find(const Indices& ids, std::span<std::int64_t> rows, const IdOptions& options = {},
            const Execution& execution = {}) const;

  // The same for training: it admits new ids in their order, and evicts others to make room.
  // Returns the rows that got a new id, for `start_rows`.
  std::span<const std::int64_t> admit(const Indices& ids, std::span<std::int64_t> rows,
                                      const IdOptions& options = {},
                                      const Execution& execution = {});
  // Throws as `admit` does if the step would have more distinct ids than the capacity.
  void require_room(const Indices& ids, const IdOptions& options = {}) const;
  // The rows that `admit` gave out stay with their ids until this is called.
  void end_step() noexcept;

  // Like `admit`, for ids whose values the caller has: each gets a row at once, and none joins the
  // step. They count as used in the step before.
  std::span<const std::int64_t> assign(const Indices& ids, std::span<std::int64_t> rows,
                                       const IdOptions& options = {},
                                       const Execution& execution = {});

  // These three may move ids, so rows that were found before them must be found again.
  // Forgets these ids, whether they have a row, wait for one or are unknown.
  [[nodiscard]] RowMoves remove(const Indices& ids);
  // Forgets the ids that were used neither in this step nor in so many before it.
  [[nodiscard]] RowMoves expire(std::int64_t steps);
  // Evicts the ids that no longer fit, and takes the new rules if there are any. An attached map
  // leaves its memory as it was, and goes on in memory of its own.
  [[nodiscard]] RowMoves resize(std::int64_t capacity,
                                const std::optional<Admission>& admission = {});

  // The ids that lost their row in the last `admit`, `assign`, `remove`, `expire` or `resize`.
  [[nodiscard]] std::span<const std::int64_t> evicted() const noexcept;
  // Writes the last step and the count of each of `ids()`. Either list may be empty, and `counts`
  // must be without a half-life. Returns the number of the step under way, from 1.
  std::int64_t usage(std::span<std::int64_t> last_steps, std::span<std::int64_t> counts = {}) const;

  [[nodiscard]] std::int64_t capacity() const noexcept;
  // The id of each row in use. Rows come into use in ascending order.
  [[nodiscard]] std::span<const std::int64_t> ids() const noexcept;
  [[nodiscard]] IdCounts counts() const noexcept;
  [[nodiscard]] std::size_t bytes() const noexcept;

  // All that it knows, as `state_size` integers. The first is their version, 1 or 2.
  [[nodiscard]] std::int64_t state_size() const noexcept;
  void save(std::span<std::int64_t> state) const;
  static IdMap load(std::span<const std::int64_t> state);
  // Like `load`, but the map goes on in this memory, which must outlive it and is always its state,
  // of version 2. Only the hits and misses of `find` wait for a `save` into it. After any other
  // write to the memory, attach a new map.
  static IdMap attach(std::span<std::int64_t> state);

 private:
  friend class IdTable;
  std::unique_ptr<IdTable> table_;
};

struct RowStart {
  std::uint64_t seed = 0;
  double deviation = 1;  // of the values, which are nearly normal around 0
};

// Gives each of these rows values that depend on the seed and its id alone, and zeros as its state.
// It takes any state that the table has, and does not read `steps`.
BAGJIT_API void start_rows(const TrainedTable& table, const IdMap& map,
                           std::span<const std::int64_t> rows, const RowStart& start = {},
                           const Execution& execution = {});

// Moves a table's rows and state as its map moved their ids, and zeroes the rows that became free.
// After `resize`, call it on the table in its old size.
BAGJIT_API void move_rows(const TrainedTable& table, const RowMoves& moves);

// Plain hashing, as Table::hashed does it: each id's row in a table of `table_rows`.
BAGJIT_API void hash_ids(const Indices& ids, std::int64_t table_rows, std::span<std::int64_t> rows,
                         const IdOptions& options = {}, const Execution& execution = {});

}  // namespace bagjit
