#include "batch/pipeline.hpp"

#include <emmintrin.h>

#include <utility>

#include "batch/dealing.hpp"

namespace bagjit {
namespace {

// Calls visit(address) for each cache line of each row that a piece looks up. A bad index gives a
// bad address, unless it `checks`, as it must to read a row map.
template <class Index, bool checks, class Visit>
[[gnu::always_inline]] inline void for_each_line(const Piece& piece, Visit visit) {
  const TableArgs& table = piece.feature->args;
  const void* const source = table.source;
  const void* const indices = piece.arrays->indices.data;
  const std::uint64_t stride = table.stride;
  const std::int64_t last_byte = piece.feature->row_bytes - 1;
  const std::int64_t last_line = (piece.feature->prefetch.lines - 1) * cache_line;
  const std::int64_t limit = piece.range.limit;
  for (std::int64_t position = piece.range.position; position < limit; ++position) {
    std::int64_t row = read<Index>(indices, position);
    if constexpr (checks) {
      if (row < 0 || row >= table.rows) continue;
      if (table.row_map != nullptr) row = read<std::int32_t>(table.row_map, row);
      if (row < 0 || row >= table.stored_rows) continue;
    }
    const void* const start = advance(source, static_cast<std::int64_t>(row * stride));
    for (std::int64_t offset = 0; offset < last_line; offset += cache_line)
      visit(advance(start, offset));
    visit(advance(start, last_byte));
  }
}

bool is_short(const Piece& piece) {
  return piece.range.lookups() <= piece.feature->prefetch.most_up_front;
}

// Whether its kernel prefetches.
bool is_long(const Piece& piece) {
  return piece.feature->prefetch.most_up_front >= 0 && !is_short(piece);
}

// As assembly, since a compiler drops a loop that does nothing but __builtin_prefetch.
template <class Index, CacheLevel level>
[[gnu::always_inline]] inline void fetch_rows(const Piece& piece) {
  const auto prefetch = [](const void* line) {
    const auto& byte = *static_cast<const char*>(line);
    if constexpr (level == CacheLevel::l1) asm volatile("prefetcht0 %0" ::"m"(byte));
    if constexpr (level == CacheLevel::l2) asm volatile("prefetcht1 %0" ::"m"(byte));
  };
  if (piece.feature->args.row_map != nullptr) [[unlikely]] {
    for_each_line<Index, true>(piece, prefetch);
  } else {
    for_each_line<Index, false>(piece, prefetch);
  }
}

// Asks for the rows of short pieces until `lines` are on their way. Returns where it stopped.
template <class Index, CacheLevel level, class Part>
[[gnu::noinline]] const Part* fetch(const Part* piece, const Part* end, std::int64_t lines) {
  for (; piece != end && lines > 0; ++piece) {
    if (!is_short(*piece)) continue;
    fetch_rows<Index, level>(*piece);
    lines -= piece->range.lookups() * piece->feature->prefetch.lines;
  }
  return piece;
}

// `length` is that of every bag, or -1.
BagShape in_order(const Bags& bags, std::int64_t length) {
  if (length >= 0) return length == 1 ? BagShape::single : BagShape::fixed;
  return bags.form == Bags::Form::lengths ? BagShape::lengths : BagShape::offsets;
}

// For a piece with a call of its own, which alone can be dealt.
BagShape shape_of(const ForwardPlan& plan, const Piece& piece, std::int64_t length) {
  const Bags& bags = piece.arrays->bags;
  const BagRange& range = piece.range;
  const bool dealt = length < 0 && range.bags() >= plan.call().host.tuning.least_dealt_bags &&
                     16 * range.lookups() < range.bags() * piece.feature->dealt_sixteenths &&
                     lengths_vary(bags, range);
  return dealt ? BagShape::dealt : in_order(bags, length);
}

class Pipeline {
 public:
  // Settled pieces need no `output`.
  Pipeline(const ForwardPlan& plan, const Rows& output) : plan_(plan), samples_(output.rows) {
    args_.tables_stride = sizeof(FeaturePlan);
    args_.output = output.data;
    args_.output_end = advance(output.data, output.rows * output.stride);
    args_.output_stride = output.stride;
  }

  template <class Part>
  [[gnu::always_inline]] std::int64_t run(std::span<const Part> pieces) {
    const auto [level, lead] = up_front();
    const auto fetch_from =
        with_index_type(plan_.index_type(), [level = level]<class Index>(Index) {
          return level == CacheLevel::l1 ? fetch<Index, CacheLevel::l1, Part>
                                         : fetch<Index, CacheLevel::l2, Part>;
        });
    const Part* next = pieces.data();
    const Part* const end = next + pieces.size();
    for (const Part* ready = fetch_from(next, end, lead); next != end;) {
      const Part* const fetched = ready == end ? end : fetch_from(ready, end, lead);
      while (next != ready) next = pool_some(next, ready);
      ready = fetched;
    }
    return status_;
  }

 private:
  // Where the rows of short features go, and how many lines ahead. One sample of many features has
  // little pooling to put between its misses, and L2 takes more of those at once than L1.
  [[nodiscard]] std::pair<CacheLevel, std::int64_t> up_front() const {
    const PrefetchPolicy& policy = plan_.call().prefetch;
    const bool only_misses = samples_ == 1 && args_.output_stride > policy.lead() * cache_line;
    if (only_misses && !policy.given_distance() && policy.level() < plan_.call().host.tuning.level)
      return {CacheLevel::l2, 2 * policy.lead()};
    return {policy.level(), policy.lead()};
  }

  // Pools `first` with the like features that follow it. Returns the next piece.
  [[gnu::always_inline]] const Piece* pool_some(const Piece* first, const Piece* end) {
    const Piece* after = first + 1;
    // A kernel's own prefetch would look for the next feature's rows in this one's table.
    const bool prefetches = is_long(*first);
    const auto continues = [&](const Piece& next) {
      return next.feature->kernels[0] == first->feature->kernels[0] &&
             next.arrays == first->arrays && next.feature == (&next - 1)->feature + 1 &&
             !is_long(next);
    };
    while (after != end && continues(*after) && !prefetches) ++after;

    const Bags& bags = first->arrays->bags;
    const void* const weights = first->arrays->sample_weights.data;
    const BagRange all{first->range.first, after[-1].range.last, first->range.position,
                       after[-1].range.limit};
    const std::int64_t length = common_length(bags, all);
    if (after == first + 1) {
      launch(*first, all, length,
             plan_.kernel(*first->feature, shape_of(plan_, *first, length), prefetches), weights);
      return after;
    }
    if (length >= 0 || samples_ <= plan_.call().host.tuning.shared_call_samples) {
      launch(*first, all, length, plan_.kernel(*first->feature, in_order(bags, length), false),
             weights);
      return after;
    }
    for (; first != after; ++first) {
      const std::int64_t own = common_length(bags, first->range);
      launch(*first, first->range, own,
             plan_.kernel(*first->feature, shape_of(plan_, *first, own), false), weights);
    }
    return after;
  }

  const SettledPiece* pool_some(const SettledPiece* piece, const SettledPiece* /*end*/) {
    const BagRange& range = piece->range;
    const Target& target = piece->target;
    args_.output = advance(target.rows, -piece->feature->args.column_bytes);
    args_.output_end = advance(target.rows, range.bags() * target.stride);
    args_.output_stride = target.stride;
    args_.winners = advance(target.winners, -range.first * target.winners_stride);
    args_.winners_stride = target.winners_stride;
    args_.positions = piece->weights.size;
    launch(*piece, range, piece->length, piece->kernel, piece->weights.data);
    return piece + 1;
  }

  [[gnu::always_inline]] void launch(const Piece& piece, const BagRange& range, std::int64_t length,
                                     const Kernel* kernel, const void* weights) {
    args_.first = range.first;
    args_.last = range.last;
    args_.position = range.position;
    args_.limit = range.limit;
    args_.offsets = piece.arrays->bags.values.data;
    args_.length = length;
    args_.indices = piece.arrays->indices.data;
    args_.weights = weights;
    args_.tables = &piece.feature->args;
    const bool dealt = kernel->key().gather.bags == BagShape::dealt;
    status_ |= dealt ? run_dealt(piece, *kernel) : kernel->run(&args_);
  }

  // A kernel that prefetches asks for one later row at each lookup, in the order of the lookups.
  // It is kept the caller's distance ahead, or else one deal, by asking for the difference here.
  [[gnu::noinline]] std::int64_t run_dealt(const Piece& piece, const Kernel& kernel) const {
    DealtBags dealt;
    KernelArgs args{args_, piece.feature->args};
    args.first = 0;
    args.offsets = dealt.offsets.data();
    args.hands = dealt.hands.data();
    const std::int64_t longest =
        plan_.call().host.tuning.hands_for_mean * piece.range.lookups() / piece.range.bags();
    const int unrolled = kernel.key().unrolled_hands();
    const std::optional<int> distance = plan_.call().prefetch.given_distance();
    std::int64_t status = kernel_done;
    for (BagRange rest = piece.range; rest.bags() > 0; rest.first += args.last) {
      args.last = std::min(rest.bags(), most_dealt_bags);
      if (!deal(piece.arrays->bags, rest, args.last, longest, unrolled, dealt))
        return kernel_stopped;
      const std::int64_t start =
          args.column_bytes + (rest.first - piece.range.first) * args.output_stride;
      args.streams[0] = {advance(args.output, start), args.output_stride};
      args.winners = advance(args_.winners, rest.first * args.winners_stride);
      rest.position = dealt.offsets[args.last];
      const std::int64_t wanted =
          distance ? std::min(dealt.offsets[0] + std::int64_t{*distance}, rest.limit)
                   : rest.position;
      if (is_long(piece) && args.position < wanted) {
        fetch_now({piece.feature, piece.arrays, {.position = args.position, .limit = wanted}});
        args.position = wanted;
      }
      status |= kernel(args);
      args.position += rest.position - dealt.offsets[0];
    }
    return status;
  }

  void fetch_now(const Piece& piece) const {
    with_index_type(plan_.index_type(), [&]<class Index>(Index) {
      plan_.call().prefetch.level() == CacheLevel::l1 ? fetch_rows<Index, CacheLevel::l1>(piece)
                                                      : fetch_rows<Index, CacheLevel::l2>(piece);
    });
  }

  const ForwardPlan& plan_;
  std::int64_t samples_;
  BatchArgs args_;
  std::int64_t status_ = kernel_done;
};

}  // namespace

SettledPiece settle(const ForwardPlan& plan, const Piece& piece, const Target& target,
                    const Vector& weights) {
  const Bags& bags = piece.arrays->bags;
  const std::int64_t length = common_length(bags, piece.range);
  const Kernel* kernel = plan.kernel(*piece.feature, shape_of(plan, piece, length), is_long(piece));
  return {piece, kernel, length, target, weights};
}

std::int64_t pool(const ForwardPlan& plan, std::span<const Piece> pieces, const Rows& output) {
  return Pipeline(plan, output).run(pieces);
}

std::int64_t pool(const ForwardPlan& plan, std::span<const SettledPiece> pieces) {
  return Pipeline(plan, {}).run(pieces);
}

void evict_rows(const Piece& piece) {
  with_index_type(piece.arrays->indices.type, [&]<class Index>(Index) {
    for_each_line<Index, true>(piece, [](const void* line) { _mm_clflush(line); });
  });
  _mm_mfence();
}

}  // namespace bagjit
