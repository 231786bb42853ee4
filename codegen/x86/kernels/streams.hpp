// Where a segment's row lies in each stream of a formula, and fetching later rows ahead of their
// use.
#pragma once

#include "kernel/formula.hpp"
#include "x86/kernels/cursor.hpp"

namespace bagjit::codegen {

class Streams {
 public:
  // An address, with the registers that it names.
  struct Place {
    HeldGp base;
    HeldGp index;
    Mem at;
  };

  // Emits the set-up that a whole call shares.
  Streams(Emitter& e, const KernelKey& key, const Formula& formula, const Cursor& cursor);

  // Must come before the next three, whenever the cursor's segment has changed.
  void find_row();
  HeldGp row_number(int stream);
  HeldGp row_start(int stream);
  // Of a stream that has one value for a row.
  Place value(int stream);

  // These fetch the rows of scattered streams. The second reads up to `reach()` segments ahead. Of
  // a wide row it asks only for the first line, since a long burst would stall the core, and the
  // third then asks for the rest as the last sweep goes along.
  void prefetch_own_row();
  void prefetch_later_rows();
  void prefetch_later_tile(const Tile& tile);
  [[nodiscard]] int reach() const { return key_.stream_prefetch.distance + group() - 1; }

 private:
  // How many rows' first lines are asked for at once.
  [[nodiscard]] int group() const;
  [[nodiscard]] bool is_fetched(int stream) const;
  void prefetch(int ahead, bool whole);
  [[nodiscard]] bool shares_rows() const { return row_.owned(); }
  [[nodiscard]] Operand data(int stream) const;
  HeldGp load_row_number(int stream, const Gp& segment, int ahead = 0);
  HeldGp row_offset(int stream, HeldGp row);
  HeldGp start_of(int stream, HeldGp row);
  Place place(int stream, HeldGp row);

  Emitter& e_;
  const KernelKey& key_;
  const Formula& formula_;
  const Cursor& cursor_;
  // Held only after a gather, where the scattered streams all take the table's row.
  HeldGp row_;
  HeldGp rows_;
  std::array<HeldGp, max_streams> data_;  // while there are registers to spare
};

}  // namespace bagjit::codegen
