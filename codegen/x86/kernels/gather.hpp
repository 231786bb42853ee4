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
  Gather(Emitter& e, const KernelKey& key, const Cursor& cursor, bool wants_count);

  // Sets the distance, and prefetches the call's first rows, which no earlier lookup does.
  void start_prefetching(int tiles);
  // Sets the cursor's `end` for its segment, and stops the kernel past the last lookup.
  void find_lookups();
  Gathered reduce(const Tile& tile);
  // This segment and the next at once, so that each one's additions fill the other's waits. They
  // have a fixed length and one tile, and every lookup adds a row.
  std::array<Gathered, 2> reduce_two();

 private:
  // Where a lookup goes that adds no row.
  struct Exits {
    Label next{};
    Label bad{};
    Label pruned{};
  };

  Operand keep_close(const Mem& field);
  [[nodiscard]] std::optional<Gp> source_origin(const Tile& tile, HeldGp& scaled);
  [[nodiscard]] bool tiled() const { return cursor_.tiled; }
  [[nodiscard]] bool single() const { return key_.bags == BagShape::single; }
  void find_end();
  void choose_distance(int tiles);
  [[nodiscard]] Mem later_lookup(int distances) const;
  void prefetch_later_row(const Tile& tile, const std::optional<Gp>& origin);
  void prefetch(const Gp& row, const Gp& position, int ahead, const Tile& tile,
                const std::optional<Gp>& origin);
  void prefetch_map_entry();
  void take_lookup(Totals& totals, const Gp& position, const std::optional<Gp>& origin,
                   const Gp& count, const Exits& exits);
  void check_index(const Gp& row, Totals& totals, const Exits& exits);
  void to_address(const Gp& row);
  HeldVec count_as_float(const Gp& count);

  Emitter& e_;
  const KernelKey& kernel_;
  const GatherKey& key_;
  const Cursor& cursor_;
  bool wants_count_;
  HeldGp prefetch_limit_;  // with one tile: lookups from here on have no later one to prefetch
  HeldGp distance_;        // with more: how many lookups ahead to prefetch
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
