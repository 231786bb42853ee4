#include "plan/call.hpp"

namespace bagjit {

Call::Call(const Execution& execution, std::span<std::byte> memory)
    : host(bagjit::host()),
      team(execution, host.tuning),
      arena(execution.workspace, memory),
      isa(choose_isa(host, execution)),
      prefetch(host, isa, execution.prefetch) {}

KernelRef Call::kernel(KernelKey& key) const {
  key.fp64 |= key.gather.format == Format::fp64 || key.gather.weight_format == Format::fp64;
  for (const StreamKey& stream : key.streams) key.fp64 |= stream.format == Format::fp64;
  key.isa = key.fp64 ? Isa::portable : isa;
  if (key.isa == Isa::portable) key.gather.prefetch = key.stream_prefetch = {};
  return find_kernel(key);
}

void Call::run_rows(const Kernel& kernel, const KernelArgs& args, std::int64_t rows,
                    std::int64_t bytes_per_row) const {
  for_rows(rows, bytes_per_row, [&](std::int64_t first, std::int64_t last) {
    KernelArgs mine = args;
    mine.first = first;
    mine.last = last;
    kernel(mine);
  });
}

}  // namespace bagjit
