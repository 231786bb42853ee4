#include "plan/call.hpp"

#include <algorithm>
#include <bit>

namespace bagjit {
namespace {

// Whether some row lies across one more cache line than its size needs.
bool straddles(const Rows& table) {
  const std::int64_t step = 1 << std::countr_zero(static_cast<unsigned>(table.stride) | cache_line);
  const auto start = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(table.data));
  const std::int64_t latest = cache_line - step + (start & (step - 1));
  return divide_up(latest + table.row_bytes, cache_line) > divide_up(table.row_bytes, cache_line);
}

// Memory is kept busy by so many cache lines on their way, whatever the size of a row. Rows that
// are written back, and take long to finish, do best with fewer.
constexpr std::int64_t lines_ahead_of_reads = 256;
constexpr std::int64_t lines_ahead_of_updates = 96;
constexpr std::int64_t lines_ahead_near_l2 = 64;
constexpr std::int64_t lines_ahead_in_l2 = 48;
constexpr std::int64_t longest_distance = 192;

Prefetch lines_ahead(const Host& here, std::int64_t lines, std::int64_t row_bytes) {
  const std::int64_t per_row = std::clamp<std::int64_t>(divide_up(row_bytes, cache_line), 1, 32);
  return {static_cast<int>(std::clamp<std::int64_t>(lines / per_row, 4, longest_distance)),
          here.prefetch_level};
}

// Within L2, a prefetch pays only if converting a row takes longer than fetching it, and
// the row is one tile: AVX2 has too few registers for that.
Prefetch default_prefetch(const Host& here, Isa isa, const Rows& table, std::int64_t bytes) {
  if (bytes > here.l2_bytes * 4) return lines_ahead(here, lines_ahead_of_reads, table.row_bytes);
  // Narrow rows overlap their own misses, and a prefetch would double their instructions.
  const bool narrow = table.row_bytes <= std::int64_t{2} * cache_line;
  if (bytes > (narrow ? here.l2_bytes * 3 / 2 : here.l2_bytes / 2))
    return lines_ahead(here, lines_ahead_near_l2, table.row_bytes);
  if (bytes <= here.l1_bytes || table.format == Format::fp32 || table.width < 128 ||
      isa != Isa::avx512)
    return {};
  return {std::min(16, lines_ahead(here, lines_ahead_in_l2, table.row_bytes).distance),
          CacheLevel::l1};
}

PrefetchKey as_key(const Prefetch& chosen, bool straddles) {
  if (chosen.distance == 0) return {};
  return {static_cast<std::uint16_t>(chosen.distance), chosen.level, straddles};
}

}  // namespace

Call::Call(const Execution& execution)
    : team(execution),
      arena(execution.workspace),
      host_(host()),
      isa_(choose_isa(host_, execution)),
      prefetch_(execution.prefetch ? execution.prefetch : host_.prefetch) {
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

KernelRef Call::kernel(KernelKey& key) const {
  key.fp64 |= key.gather.format == Format::fp64 || key.gather.weight_format == Format::fp64;
  for (const StreamKey& stream : key.streams) key.fp64 |= stream.format == Format::fp64;
  key.isa = key.fp64 ? Isa::portable : isa_;
  if (key.isa == Isa::portable) key.gather.prefetch = key.stream_prefetch = {};
  return find_kernel(key);
}

PrefetchKey Call::prefetch(const Rows& table) const { return prefetch(table, table.bytes()); }

PrefetchKey Call::prefetch(const Rows& table, std::int64_t bytes) const {
  return as_key(prefetch_ ? *prefetch_ : default_prefetch(host_, isa_, table, bytes),
                straddles(table));
}

PrefetchKey Call::prefetch_for_update(std::span<const Rows> views) const {
  std::int64_t bytes = 0;
  std::int64_t row_bytes = 0;
  bool any_straddles = false;
  for (const Rows& view : views) {
    bytes += view.bytes();
    row_bytes += view.row_bytes;
    any_straddles |= straddles(view);
  }
  if (!prefetch_ && bytes <= host_.l2_bytes / 2) return {};
  return as_key(prefetch_.value_or(lines_ahead(host_, lines_ahead_of_updates, row_bytes)),
                any_straddles);
}

bool Call::streams(const Rows& view) const {
  const bool off = prefetch_ && prefetch_->distance == 0;
  return !off && view.stride == view.row_bytes && view.bytes() > host_.l2_bytes / 4;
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
