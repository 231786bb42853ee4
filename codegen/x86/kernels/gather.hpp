// The one loop over a segment's lookups. Forward runs it on table rows, backward on gradient rows.
#pragma once

#include "x86/kernels/totals.hpp"

namespace bagjit::codegen {

struct Gathered {
  Totals totals;
  HeldVec count;  // as a float of at least 1, if it was asked for
};

class Gather {
 public:
  // Emits the set-up that a whole call shares.
  Gather(Emitter& e, const KernelKey& key, const Cursor& cursor, bool wants_count,
         bool skips_repeats);

  // Loads the cursor's table, before its first segment.
  void start_table();
  // Sets the distance, and prefetches the call's first rows, which no earlier lookup does.
  void start_prefetching(int tiles);
  // Sets the cursor's `end` for its segment, and stops the kernel past the last lookup. For a dealt
  // bag it also sets `position`. With a `length`, the code that follows serves only that one.
  void find_lookups(std::optional<int> length);
  // For lone lookups: jumps if this one gathers just what the one before it did.
  void skip_if_repeated(const Label& skipped);
  Gathered reduce(const Tile& tile);
  // This segment and the next at once, so that each one's additions fill the other's waits. They
  // have a fixed length and one tile, and every lookup adds a row.
  std::array<Gathered, 2> reduce_two();

  // Where a lookup goes that adds no row.
  struct Exits {
    Label next{};
    Label bad{};
    Label pruned{};
    Label taken{};
  };

  // The parts of a gather, for a loop that takes several whole rows at once.
  // The address of the row that is looked up so far past the cursor.
  HeldGp find_row(int ahead, const Exits& exits);
  // What so many lookups from the cursor on would prefetch.
  void prefetch_later_rows(int count);
  [[nodiscard]] std::optional<Gp> source_origin(const Tile& tile, HeldGp& scaled);

 private:
  Operand keep_close(const Mem& field);
  Operand keep_for_table(const Mem& field);
  [[nodiscard]] bool tiled() const { return cursor_.tiled; }
  [[nodiscard]] bool lone() const { return key_.bags == BagShape::lone; }
  [[nodiscard]] bool dealt() const { return key_.bags == BagShape::dealt; }
  [[nodiscard]] bool checks_offsets() const { return key_.offsets != Integer::absent && !dealt(); }
  [[nodiscard]] bool prefetches_by_tile() const { return tiled() && !lone(); }
  void find_end();
  void read_end(const Gp& target, int ahead);
  void find_dealt_bag();
  Exits emit_lookup(Totals& totals, const Tile& tile, const std::optional<Gp>& origin,
                    const Gp& count, bool counts);
  void emit_detours(Totals& totals, const Gp& count, const Exits& exits);
  void choose_distance(int tiles);
  [[nodiscard]] Mem later_lookup(int distances) const;
  void prefetch_later_row(const Tile& tile, const std::optional<Gp>& origin);
  void prefetch(const Gp& row, const Gp& position, int ahead, const Tile& tile,
                const std::optional<Gp>& origin);
  void prefetch_map_entry(int ahead = 0);
  void take_lookup(Totals& totals, const Gp& position, const std::optional<Gp>& origin,
                   const Gp& count, const Exits& exits);
  void check_index(const Gp& row, const Exits& exits);
  void to_offset(const Gp& row);
  void to_address(const Gp& row);
  HeldVec count_as_float(const Gp& count);

  Emitter& e_;
  const KernelKey& kernel_;
  const GatherKey& key_;
  const Cursor& cursor_;
  bool wants_count_;
  std::optional<int> length_;  // of the segment, if the code knows it
  HeldGp prefetch_limit_;      // with one tile: lookups from here on have no later one to prefetch
  HeldGp distance_;            // with more: how many lookups ahead to prefetch
  HeldGp later_;               // of dealt bags: the next lookup to prefetch
  // A wrongly guessed end of a bag costs least if the next one's end is already at hand.
  HeldGp next_end_;
  HeldGp previous_;  // the address that the last lone lookup gathered
  std::vector<std::pair<Gp, Mem>> table_fields_;
  std::vector<HeldGp> kept_;
  // In a register while there are some to spare, and otherwise in the kernel's argument.
  Operand indices_;
  Operand stride_;
  Operand source_;
  Operand rows_;
  Operand limit_;
  Operand weights_;
  Operand offsets_;
};

}  // namespace bagjit::codegen
