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

void look_ahead(Emitter& e, const Gp& target, const Gp& position, const Mem& later,
                const Operand& limit) {
  e.op(kIdLea, target, later);
  e.op(kIdCmp, target, limit);
  e.op(kIdCmovge, target, position);
}

}  // namespace bagjit::codegen
