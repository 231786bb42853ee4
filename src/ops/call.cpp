#include "ops/call.hpp"

#include <algorithm>
#include <bit>

#include "runtime/host.hpp"

namespace bagjit {
namespace {

// Whether some row lies across one more cache line than its size needs.
bool straddles(const Rows& table) {
  const std::int64_t step = 1 << std::countr_zero(static_cast<unsigned>(table.stride) | cache_line);
  const auto start = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(table.data));
  const std::int64_t latest = cache_line - step + (start & (step - 1));
  return divide_up(latest + table.row_bytes, cache_line) > divide_up(table.row_bytes, cache_line);
}

Prefetch default_prefetch(std::int64_t bytes, std::int64_t row_bytes) {
  const Host& here = host();
  if (bytes <= here.l2_bytes) return {};
  const auto lines = static_cast<int>(std::clamp<std::int64_t>(row_bytes / cache_line, 1, 16));
  if (bytes <= here.l3_bytes / 2) return {std::clamp(64 / lines, 8, 32), CacheLevel::l1};
  return {std::clamp(256 / lines, 16, 64), CacheLevel::l2};
}

}  // namespace

Call::Call(const Execution& execution)
    : team(execution),
      arena(execution.workspace),
      isa_(choose_isa(execution)),
      prefetch_(execution.prefetch ? execution.prefetch : host().prefetch) {
  if (!prefetch_) return;
  if (prefetch_->distance < 0 || prefetch_->distance > max_prefetch_distance) {
    fail(ErrorCode::invalid_argument, "prefetch.distance = %d: must be in [0, %d]",
         prefetch_->distance, max_prefetch_distance);
  }
  if (prefetch_->level != CacheLevel::l1 && prefetch_->level != CacheLevel::l2) {
    fail(ErrorCode::invalid_argument, "prefetch.level = %d: must be a CacheLevel",
         static_cast<int>(prefetch_->level));
  }
}

KernelRef Call::kernel(KernelKey key) const {
  key.fp64 |= key.gather.format == Format::fp64 || key.gather.weight_format == Format::fp64;
  for (const StreamKey& stream : key.streams) key.fp64 |= stream.format == Format::fp64;
  key.isa = key.fp64 ? Isa::portable : isa_;
  if (key.isa == Isa::portable) key.gather.prefetch = key.stream_prefetch = {};
  return find_kernel(key);
}

PrefetchKey Call::prefetch(const Rows& table) const { return prefetch(table, table.bytes()); }

PrefetchKey Call::prefetch(const Rows& table, std::int64_t bytes) const {
  const Prefetch chosen = prefetch_ ? *prefetch_ : default_prefetch(bytes, table.row_bytes);
  if (chosen.distance == 0) return {};
  return {static_cast<std::uint16_t>(chosen.distance), chosen.level, straddles(table)};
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
