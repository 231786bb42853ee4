// Fetching rows ahead of their use. A prefetch cannot fault, so its index needs no check.
#pragma once

#include "x86/emit/codecs.hpp"
#include "x86/kernels/cursor.hpp"

namespace bagjit::codegen {

// Prefetches each cache line of `bytes` bytes.
void prefetch_lines(Emitter& e, const PrefetchKey& key, const Mem& at, int bytes);

// The same for one tile of a row that has `width` columns.
void prefetch_tile(Emitter& e, PrefetchKey key, const RowAddress& row, const Tile& tile, int width);

// target = the address `later`, or just position where that would reach `limit`.
void look_ahead(Emitter& e, const Gp& target, const Gp& position, const Mem& later,
                const Operand& limit);

}  // namespace bagjit::codegen
