// Where a kernel stands: its segment, its lookups and its tile of columns.
#pragma once

#include <cstddef>
#include <optional>

#include "x86/emit/emitter.hpp"

// A 64-bit field of the kernel's argument.
#define BAGJIT_ARG(field) ::bagjit::codegen::argument(offsetof(::bagjit::KernelArgs, field))
// The same for a field of TableArgs.
#define BAGJIT_TABLE(cursor, field) (cursor).table_field(offsetof(::bagjit::KernelArgs, field))

namespace bagjit::codegen {

struct Cursor {
  HeldGp segment;
  HeldGp position;  // the next lookup
  HeldGp end;       // of the segment's lookups
  HeldGp begin;     // held only where a segment is gathered more than once, or weighted by position
  HeldGp status;    // held only where bad indices are skipped
  HeldGp output;    // held only in forward: the segment's row of stream 0
  HeldGp table;     // held only in forward: where a KernelArgs with this feature's table would lie
  bool tiled = false;
  int working_gps = 0;  // that must stay free for the work on one tile
  Label stop;           // returns kernel_stopped

  [[nodiscard]] Mem table_field(std::size_t offset) const {
    return table.owned() ? x86::qword_ptr(table, static_cast<std::int32_t>(offset))
                         : argument(offset);
  }
};

// The columns [first, first + columns), counted from `origin` in a loop over tiles.
struct Tile {
  int first = 0;
  int columns = 0;
  std::optional<Gp> origin{};

  [[nodiscard]] int vectors(const Emitter& e) const {
    return (columns + e.lanes() - 1) / e.lanes();
  }
  [[nodiscard]] int column(const Emitter& e, int vector) const {
    return first + vector * e.lanes();
  }
  [[nodiscard]] int count(const Emitter& e, int vector) const {
    return std::min(e.lanes(), columns - vector * e.lanes());
  }
};

// Calls body(tile) for the code of each kind of tile in a row: the whole ones share a loop.
template <class Body>
void for_each_tile(Emitter& e, int width, int tile_columns, Body body) {
  const int covered = width / tile_columns * tile_columns;
  if (covered == tile_columns) {
    body(Tile{.columns = tile_columns});
  } else if (covered > 0) {
    const HeldGp origin = e.gp(Imm(0));
    const Label again = e.label();
    e.bind_loop(again);
    body(Tile{.columns = tile_columns, .origin = origin});
    e.op(kIdAdd, origin, tile_columns);
    e.op(kIdCmp, origin, covered);
    e.op(kIdJb, again);
  }
  if (covered < width) body(Tile{.first = covered, .columns = width - covered});
}

}  // namespace bagjit::codegen
