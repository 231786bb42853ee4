// Runs a request's features in order on one thread, with the prefetch running across them.
//
// A short feature cannot hide its own misses. So its rows are asked for when it is added, and it is
// pooled once enough later rows are on their way too. Neighbours that share a kernel are pooled by
// one call of it: a small request over like tables is one call in all.
#pragma once

#include <array>
#include <new>

#include "batch/input.hpp"
#include "plan/forward_plan.hpp"

namespace bagjit {

// Some bags of one feature, with their kernel.
struct Piece {
  const FeaturePlan* feature;
  const Kernel* kernel;
  bool up_front;        // its rows are fetched before its kernel starts
  bool continues;       // the piece before it, in the same arrays and with the same kernel
  std::int64_t sample;  // the output row of its first bag
  BagRange range;
  std::int64_t length;  // of each bag, if they have one
  const void* offsets;
  const void* indices;
  const void* weights;
};

// Calls visit(address) for each cache line of each row that a piece looks up. A bad index gives a
// bad address, unless `checks` leaves it out.
template <bool checks, class Visit>
[[gnu::always_inline]] inline void for_each_line(const Piece& piece, IndexType type, Visit visit) {
  const TableArgs& table = piece.feature->args;
  const void* const source = table.source;
  const std::uint64_t stride = table.stride;
  const std::int64_t bytes = piece.feature->row_bytes;
  const bool straddles = piece.feature->prefetch.ahead.straddles;
  with_index_type(
      type, [&]<class Index>(Index) __attribute__((always_inline)) {
        for (std::int64_t position = piece.range.position; position < piece.range.limit;
             ++position) {
          std::int64_t row = read<Index>(piece.indices, position);
          if (checks || table.row_map != nullptr) {
            if (row < 0 || row >= table.rows) continue;
            if (table.row_map != nullptr) row = read<std::int32_t>(table.row_map, row);
            if (row < 0 || row >= table.stored_rows) continue;
          }
          const void* const start = advance(source, static_cast<std::int64_t>(row * stride));
          std::int64_t offset = 0;
          do visit(advance(start, offset));
          while ((offset += cache_line) < bytes);
          if (straddles) visit(advance(start, bytes - 1));
        }
      });
}

// Kernel calls that wait for their rows.
class Launches {
 public:
  static constexpr int capacity = 32;

  Launches() {}  // NOLINT(*-member-init, *-use-equals-default): `add` makes each of them.

  [[nodiscard]] bool full() const { return size_ == capacity; }

  // The caller makes the arguments in the place that this returns.
  void* add(const Kernel* kernel) {
    kernels_[size_] = kernel;
    return &arguments_[size_++];
  }

  // Leaves it empty. Returns the kernels' statuses, or'ed together.
  std::int64_t run() {
    std::int64_t status = kernel_done;
    for (int i = 0; i < size_; ++i) status |= kernels_[i]->run(&arguments_[i]);
    size_ = 0;
    return status;
  }

 private:
  int size_ = 0;
  std::array<const Kernel*, capacity> kernels_;
  union {
    BatchArgs arguments_[capacity];  // NOLINT(*-avoid-c-arrays)
  };
};

// Its launches are the caller's, so that the rest can live in registers.
class Pipeline {
 public:
  using Room = std::array<Launches, 2>;

  // `winners` is null, or dense and of the output's shape.
  Pipeline(const ForwardPlan& plan, const Rows& output, void* winners, Room& room)
      : output_(output),
        winners_(winners),
        lead_(plan.call().prefetch.lead() * cache_line),
        index_type_(plan.signature().index_type),
        filling_(&room.front()),
        waiting_(&room.back()) {}

  [[gnu::always_inline]] void add(const Piece& piece) {
    if (piece.up_front) fetch(piece);
    if (piece.continues && open_ != nullptr) {
      open_->last = piece.range.last;
      open_->limit = piece.range.limit;
    } else {
      open(piece);
    }
    if (fetched_ >= lead_ || filling_->full()) {
      status_ |= waiting_->run();
      std::swap(waiting_, filling_);
      open_ = nullptr;
      fetched_ = 0;
    }
  }

  // Returns the kernels' statuses, or'ed together.
  [[gnu::always_inline]] std::int64_t finish() {
    status_ |= waiting_->run();
    return status_ | filling_->run();
  }

 private:
  [[gnu::always_inline]] void open(const Piece& piece) {
    const BagRange& range = piece.range;
    void* const output = advance(output_.data, piece.sample * output_.stride);
    open_ = new (filling_->add(piece.kernel))
        BatchArgs{.first = range.first,
                  .last = range.last,
                  .position = range.position,
                  .limit = range.limit,
                  .offsets = piece.offsets,
                  .length = piece.length,
                  .indices = piece.indices,
                  .weights = piece.weights,
                  .tables = &piece.feature->args,
                  .tables_stride = sizeof(FeaturePlan),
                  .output = output,
                  .output_end = advance(output, range.bags() * output_.stride),
                  .output_stride = output_.stride};
    if (winners_ == nullptr) return;
    const std::int64_t column = piece.feature->args.column_bytes / layout(output_.format).bytes(1);
    open_->winners_stride = output_.width * 4;
    open_->winners = advance(winners_, ((piece.sample - range.first) * output_.width + column) * 4);
  }

  [[gnu::always_inline]] void fetch(const Piece& piece) {
    // As assembly, since a compiler drops a loop that does nothing but __builtin_prefetch.
    if (piece.feature->prefetch.ahead.level == CacheLevel::l1) {
      for_each_line<false>(piece, index_type_,
                           [](const void* line) { asm volatile("prefetcht0 (%0)" ::"r"(line)); });
    } else {
      for_each_line<false>(piece, index_type_,
                           [](const void* line) { asm volatile("prefetcht1 (%0)" ::"r"(line)); });
    }
    fetched_ +=
        piece.range.lookups() * std::max<std::int64_t>(piece.feature->row_bytes, cache_line);
  }

  const Rows& output_;
  void* winners_;
  std::int64_t lead_;  // in bytes
  IndexType index_type_;
  Launches* filling_;
  Launches* waiting_;
  BatchArgs* open_ = nullptr;  // the last of `filling_`
  std::int64_t fetched_ = 0;   // for `filling_`
  std::int64_t status_ = kernel_done;
};

}  // namespace bagjit
