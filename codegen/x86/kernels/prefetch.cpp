#include "x86/kernels/prefetch.hpp"

#include "kernel/layout.hpp"

namespace bagjit::codegen {

void prefetch_lines(Emitter& e, const PrefetchKey& key, const Mem& at, int bytes) {
  const Instruction fetch = key.level == CacheLevel::l1 ? kIdPrefetcht0 : kIdPrefetcht1;
  for (int offset = 0; offset < bytes; offset += cache_line) {
    e.op(fetch, compat::shifted(at, offset));
  }
  if (key.straddles) e.op(fetch, compat::shifted(at, bytes - 1));
}

void prefetch_tile(Emitter& e, PrefetchKey key, const RowAddress& row, const Tile& tile,
                   int width) {
  const Layout& parts = layout(row.format);
  const auto bytes = static_cast<int>(parts.bytes(tile.columns));
  // Unless it starts on a cache line, a tile may end in a line that steps of 64 bytes miss.
  key.straddles |= parts.row_bytes(width) % cache_line != 0 ||
                   (parts.values_offset() + parts.bytes(tile.first)) % cache_line != 0 ||
                   (tile.origin && bytes % cache_line != 0);
  prefetch_lines(e, key, row.at(tile.first), bytes);
}

void look_ahead(Emitter& e, const Gp& target, const Gp& position, const Mem& later,
                const Operand& limit) {
  e.op(kIdLea, target, later);
  e.op(kIdCmp, target, limit);
  e.op(kIdCmovge, target, position);
}

}  // namespace bagjit::codegen
