// The one argument of every kernel. A kernel never writes to it.
#pragma once

#include <array>
#include <cstdint>

#include "kernel/key.hpp"

namespace bagjit {

inline constexpr int max_scalars = 28;
// Column c of a row goes to lane c % 16 of a reduction; then lane l takes in lane l + 8, + 4, + 2
// and + 1.
inline constexpr int reduction_lanes = 16;

struct StreamArgs {
  const void* data = nullptr;  // written only where the formula stores to this stream
  std::int64_t stride = 0;
  // The row of each segment, already checked. After a gather, all streams have the same.
  const void* rows = nullptr;
};

// What is fixed for a table.
struct TableArgs {
  const void* source = nullptr;
  std::int64_t stride = 0;
  std::int64_t rows = 0;  // indices must be below this
  std::int64_t padding = 0;
  const void* row_map = nullptr;
  std::int64_t stored_rows = 0;   // entries of the row map must be below this
  std::int64_t column_bytes = 0;  // in forward: where its feature starts in a row of the output
  float scale = 1;                // multiplies what is gathered from FP8 rows
};

// What changes with the batch.
struct BatchArgs {
  // The segments [first, last) own the lookups [position, limit).
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::int64_t position = 0;
  std::int64_t limit = 0;
  // Segment s ends at offsets[s + 1], which the kernel checks; the last one ends at `limit`.
  // For BagShape::lengths this holds each segment's length instead.
  const void* offsets = nullptr;
  std::int64_t length = 0;  // of each segment, without offsets
  const void* indices = nullptr;
  const void* weights = nullptr;  // one for each lookup

  // Forward pools a run of features in one call. Each in turn takes a segment for every output row
  // before `output_end`, which stands for stream 0, and then the next one's table follows.
  const TableArgs* tables = nullptr;
  std::int64_t tables_stride = 0;
  void* output = nullptr;
  const void* output_end = nullptr;
  std::int64_t output_stride = 0;
  void* winners = nullptr;  // of max pooling, for one feature: the row of segment 0
  std::int64_t winners_stride = 0;
  std::int64_t positions = 0;  // that have a weight, where weights go by position
};

// Kernels that take features read only the batch's part, and every other takes all of this.
struct KernelArgs : BatchArgs, TableArgs {
  std::int64_t count = 0;  // see KernelKey::count_given

  // For BagShape::dealt, whose offsets are checked and include the last one's end. A hand has a bit
  // for each of its bags. First come those of the lengths from 0 that are unrolled, and then any
  // others, up to one that is empty. `position` is then the first lookup to prefetch.
  const std::uint64_t* hands = nullptr;

  // One of each for every lookup.
  const void* divisors = nullptr;                    // in the arithmetic's format
  const std::int32_t* const* winner_rows = nullptr;  // a column counts where this row ...
  const std::int32_t* winner_keys = nullptr;         // ... holds this value

  std::array<float, 2> clip{};  // the lowest and the highest
  std::array<float, max_scalars> scalars{};
  std::array<StreamArgs, max_streams> streams{};
  std::array<std::uint32_t, reduction_lanes> lane_multipliers{};  // odd, for Op::random
};

// What a kernel returns.
inline constexpr std::int64_t kernel_done = 0;
inline constexpr std::int64_t kernel_skipped = 1;  // done, but it passed over a bad index
inline constexpr std::int64_t kernel_stopped = 2;  // at a bad index or offset

using KernelEntry = std::int64_t (*)(const BatchArgs* args);

}  // namespace bagjit
