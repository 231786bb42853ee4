// A segment of Reduce::dot: each lookup's row times the segment's query.
#pragma once

#include "x86/kernels/gather.hpp"
#include "x86/kernels/streams.hpp"

namespace bagjit::codegen {

// The general registers that `emit_scores` must find free.
int gps_for_scores(bool one_tile);

void emit_scores(Emitter& e, const KernelKey& key, const Cursor& cursor, Gather& gather,
                 Streams& streams, int tile_columns);

}  // namespace bagjit::codegen
