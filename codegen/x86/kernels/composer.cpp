#include "x86/kernels/composer.hpp"

#include "x86/emit/vector_ops.hpp"
#include "x86/kernels/finish.hpp"
#include "x86/kernels/prefetch.hpp"
#include "x86/kernels/scores.hpp"

namespace bagjit::codegen {
namespace {

static_assert(offsetof(KernelArgs, source) == sizeof(BatchArgs));

class Composer {
 public:
  Composer(Emitter& e, const KernelKey& key, const Formula& formula, const Plan& plan)
      : e_(e),
        key_(key),
        formula_(formula),
        tile_columns_(plan.tile_vectors * e.lanes()),
        lags_(plan.lags),
        twins_(plan.twins) {
    e.enter(plan.pinned);
  }

  void emit() {
    cursor_.stop = e_.label();
    if (key_.gather.skips_bad) cursor_.status = e_.gp(Imm(kernel_done));
    start_cursor();
    if (key_.takes_features()) {
      emit_features();
    } else {
      key_.gather.bags == BagShape::dealt ? emit_hands() : emit_segments();
    }

    const Label leave = e_.label();
    e_.op(kIdMov, x86::rax, cursor_.status.owned() ? Operand(cursor_.status) : Imm(kernel_done));
    e_.bind(leave);
    e_.leave();
    if (!gather_) return;
    e_.bind(cursor_.stop);
    e_.op(kIdMov, x86::rax, kernel_stopped);
    e_.op(kIdJmp, leave);
  }

 private:
  [[nodiscard]] bool one_tile() const { return key_.width <= tile_columns_; }

  [[nodiscard]] bool scores() const { return key_.gather.reduce == Reduce::dot; }
  [[nodiscard]] bool lone() const { return key_.gather.bags == BagShape::lone; }

  // The lookups of one bag share whatever depends on its gradient alone.
  [[nodiscard]] int shared_passes() const {
    const bool alike = lone() && !key_.gather.weighted() && !key_.gather.masked();
    return alike ? formula_.passes_on_gathered_alone() : 0;
  }

  void start_cursor() {
    cursor_.segment = e_.gp(BAGJIT_ARG(first));
    if (key_.gather.reduce == Reduce::nothing) return;
    const Gp& segment = cursor_.segment;
    cursor_.position = lone() ? HeldGp(segment) : e_.gp(BAGJIT_ARG(position));
    if (!key_.gather.one_lookup_each()) cursor_.end = e_.gp();
    if (scores()) {
      cursor_.working_gps = gps_for_scores(one_tile());
      return;
    }
    cursor_.tiled = !one_tile();
    if ((cursor_.tiled && !lone()) || key_.gather.by_position()) cursor_.begin = e_.gp();

    // A gather needs a count, a row and two temporaries, and a sweep a row of each stream and one.
    // A loop over tiles adds its origin, which a gather may need in bytes too.
    int swept = 1;
    for (int stream = 0; stream < max_streams; ++stream)
      swept += formula_.use(stream) == StreamUse::columns ? 1 : 0;
    cursor_.working_gps = cursor_.tiled ? std::max(6, swept + 1) : std::max(4, swept);
  }

  void start_gather_and_streams() {
    if (key_.gather.reduce == Reduce::nothing) {
      streams_.emplace(e_, key_, formula_, cursor_);
      return;
    }
    // The streams choose their registers first, and leave those that a gather cannot do without.
    const int essential =
        (key_.gather.prefetch.distance != 0 ? 1 : 0) + (shared_passes() > 0 ? 1 : 0);
    cursor_.working_gps += essential;
    streams_.emplace(e_, key_, formula_, cursor_);
    cursor_.working_gps -= essential;
    gather_.emplace(e_, key_, cursor_, formula_.has(Op::count), shared_passes() > 0);
    if (!key_.takes_features()) start_table();
  }

  void start_table() {
    gather_->start_table();
    gather_->start_prefetching(static_cast<int>(divide_up(key_.width, tile_columns_)));
  }

  // The loop has two entries: one that prefetches, and one for the segments that have no later one.
  void emit_segments() {
    const bool prefetches = key_.stream_prefetch.distance != 0;
    const HeldGp prefetch_limit = prefetches ? e_.gp(BAGJIT_ARG(last)) : HeldGp();
    const Label prefetching = e_.label();
    const Label again = e_.label();
    const Label test = e_.label();
    const Label done = e_.label();
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJge, done);
    start_gather_and_streams();
    if (prefetches) {
      e_.op(kIdSub, prefetch_limit, streams_->reach());
      prefetch_first_segments(streams_->reach());
      e_.op(kIdJmp, test);
      e_.bind_loop(prefetching);
      streams_->prefetch_later_rows();
    }
    prefetches ? e_.bind(again) : e_.bind_loop(again);
    emit_segment();
    e_.op(kIdInc, cursor_.segment);
    e_.bind(test);
    if (prefetches) {
      e_.op(kIdCmp, cursor_.segment, prefetch_limit);
      e_.op(kIdJl, prefetching);
    }
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(lags_ ? kIdJle : kIdJl, again);
    e_.bind(done);
  }

  void prefetch_first_segments(int count) {
    const Label again = e_.label();
    const HeldGp end = e_.gp();
    e_.op(kIdLea, end, x86::ptr(cursor_.segment, count));
    e_.op(kIdCmp, end, BAGJIT_ARG(last));
    e_.op(kIdCmovg, end, BAGJIT_ARG(last));
    e_.bind(again);
    streams_->prefetch_own_row();
    e_.op(kIdInc, cursor_.segment);
    e_.op(kIdCmp, cursor_.segment, end);
    e_.op(kIdJl, again);
    e_.op(kIdMov, cursor_.segment, BAGJIT_ARG(first));
  }

  // Forward: at least one feature, each with at least one bag.
  void emit_features() {
    const Label next_feature = e_.label();
    const Label again = e_.label();
    const Label done = e_.label();
    cursor_.table = e_.gp(BAGJIT_ARG(tables));
    e_.op(kIdSub, cursor_.table, sizeof(BatchArgs));
    cursor_.output = e_.gp();
    start_gather_and_streams();
    e_.bind(next_feature);
    e_.op(kIdMov, cursor_.output, BAGJIT_ARG(output));
    e_.op(kIdAdd, cursor_.output, BAGJIT_TABLE(cursor_, column_bytes));
    start_table();
    if (twins_) emit_twin_bags(done);
    e_.bind(again);
    prefetch_output();
    emit_segment();
    next_bag();
    e_.op(kIdCmp, cursor_.output, BAGJIT_ARG(output_end));
    e_.op(kIdJb, again);
    e_.bind(done);
    e_.op(kIdAdd, cursor_.table, BAGJIT_ARG(tables_stride));
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJl, next_feature);
  }

  // Forward on dealt bags.
  void emit_hands() {
    const HeldGp hand = e_.gp();
    const HeldGp hands = e_.gp(BAGJIT_ARG(hands));
    start_gather_and_streams();
    const auto emit_hand = [&](std::optional<int> length, const Label& empty) {
      const Label again = e_.label();
      e_.op(kIdMov, hand, x86::qword_ptr(hands, 8 * length.value_or(key_.unrolled_hands())));
      e_.op(kIdTest, hand, hand);
      e_.op(kIdJz, empty);
      e_.bind_loop(again);
      e_.op(kIdTzcnt, cursor_.segment, hand);
      if (output_bytes() > e_.tuning().narrow_row_lines * cache_line) prefetch_output();
      length == 0 && !key_.gather.records_winners() ? store_zeros() : emit_segment(length);
      e_.op(kIdLea, cursor_.segment, x86::ptr(hand, -1));
      e_.op(kIdAnd, hand, cursor_.segment);
      e_.op(kIdJnz, again);
    };
    Label next_hand = e_.label();
    for (int length = 0; length < key_.unrolled_hands(); ++length) {
      next_hand = e_.label();
      emit_hand(length, next_hand);
      e_.bind(next_hand);
    }
    const Label done = e_.label();
    emit_hand({}, done);
    e_.op(kIdAdd, hands, 8);
    e_.op(kIdJmp, next_hand);
    e_.bind(done);
  }

  void store_zeros() {
    const int bits = layout(key_.streams[0].format).bits;
    const HeldVec zeros = e_.splat(0);
    const HeldGp row = streams_->row_start(0);
    for (int column = 0; column < key_.width; column += e_.lanes()) {
      store_part(e_, x86::ptr(row, column * bits / 8), zeros,
                 std::min(e_.lanes(), key_.width - column), bits);
    }
  }

  [[nodiscard]] int output_bytes() const {
    return static_cast<int>(layout(key_.streams[0].format).bytes(key_.width));
  }

  // Stores leave the core in order, so their misses would wait for each other. The processor does
  // not foresee rows that are dealt, or that lie between other features' columns.
  void prefetch_output() {
    const HeldGp row = streams_->row_start(0);
    prefetch_lines(e_, {}, x86::ptr(row), std::min(output_bytes(), e_.tuning().scattered_bytes));
  }

  void next_bag() {
    e_.op(kIdAdd, cursor_.output, BAGJIT_ARG(output_stride));
    e_.op(kIdInc, cursor_.segment);
  }

  // Leaves an odd bag, or empty ones, to the loop that follows.
  void emit_twin_bags(const Label& all_done) {
    const Label again = e_.label();
    const Label done = e_.label();
    const auto compare_second_row_with_end = [&] {
      e_.op(kIdMov, cursor_.end, cursor_.output);
      e_.op(kIdAdd, cursor_.end, BAGJIT_ARG(output_stride));
      e_.op(kIdCmp, cursor_.end, BAGJIT_ARG(output_end));
    };
    compare_second_row_with_end();
    e_.op(kIdJae, done);
    e_.op(kIdCmp, BAGJIT_ARG(length), 0);
    e_.op(kIdJe, done);
    e_.bind_loop(again);
    gather_->find_lookups({});
    for (Gathered& each : gather_->reduce_two()) {
      whole_.emplace(std::move(each));
      prefetch_output();
      Finish finish(e_, key_, formula_, *streams_, one_tile());
      const Pass& pass = formula_.passes().front();
      finish.compute_row_values(pass);
      sweep(finish, pass);
      finish.end(pass);
      whole_.reset();
      next_bag();
    }
    compare_second_row_with_end();
    e_.op(kIdJb, again);
    e_.op(kIdCmp, cursor_.output, BAGJIT_ARG(output_end));
    e_.op(kIdJae, all_done);
    e_.bind(done);
  }

  // A row that fits the registers is gathered once. A wider one is gathered again by each pass.
  void emit_segment(std::optional<int> length = {}) {
    if (scores()) return emit_scores(e_, key_, cursor_, *gather_, *streams_, tile_columns_);
    Finish finish(e_, key_, formula_, *streams_, one_tile());
    const Pass& last = formula_.passes().back();
    const Label catch_up = e_.label();
    std::vector<HeldVec> carried;
    if (lags_) {
      carried.resize(finish.row_values(last).size() + gathered_registers());
      for (HeldVec& each : carried) each = e_.vec();
      e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
      e_.op(kIdJe, catch_up);
    }
    if (gather_) gather_->find_lookups(key_.gather.one_lookup_each() ? 1 : length);
    const std::span<const Pass> passes = formula_.passes();
    const int shared = shared_passes();
    const Label known = e_.label();
    if (shared > 0) gather_->skip_if_repeated(known);
    if (gather_ && one_tile()) whole_.emplace(gather_->reduce({.columns = key_.width}));
    for (const Pass& pass : passes.first(shared)) {
      finish.compute_row_values(pass);
      sweep(finish, pass);
      finish.end(pass);
    }
    if (shared > 0) finish.compute_shared_values(passes[shared]);
    e_.bind(known);
    streams_->find_row();
    for (const Pass& pass : passes.subspan(shared)) {
      finish.compute_row_values(pass);
      if (lags_ && &pass == &last) {
        sweep_previous_segment(finish, carried, catch_up);
      } else {
        sweep(finish, pass);
      }
      finish.end(pass);
    }
    whole_.reset();
  }

  void sweep(Finish& finish, const Pass& pass) {
    finish.begin(pass);
    if (pass.column_nodes.empty()) return;
    for_each_tile(e_, key_.width, tile_columns_, [&](const Tile& tile) {
      if (whole_ || !pass.gathers) return finish.sweep(pass, tile, whole_ ? &*whole_ : nullptr);
      Gathered part = gather_->reduce(tile);
      finish.sweep(pass, tile, &part);
    });
  }

  [[nodiscard]] std::int64_t gathered_registers() const {
    return gather_ ? divide_up(key_.width, e_.lanes()) + (formula_.has(Op::count) ? 1 : 0) : 0;
  }

  // A row's statistics end in a long chain of folds, roots and divisions. While that runs, the
  // last pass of the row before keeps the core busy, from registers carried over.
  void sweep_previous_segment(Finish& finish, std::vector<HeldVec>& carried, const Label& start) {
    const Pass& last = formula_.passes().back();
    std::vector<HeldVec*> live = finish.row_values(last);
    if (whole_) {
      whole_->totals.put_in_order();
      for (HeldVec& total : whole_->totals.handles()) live.push_back(&total);
      if (whole_->count.owned()) live.push_back(&whole_->count);
    }
    const auto trade = [&] {
      for (std::size_t i = 0; i < live.size(); ++i) std::swap(*live[i], carried[i]);
    };
    const Label swept = e_.label();
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(first));
    e_.op(kIdJe, swept);
    e_.bind(start);
    e_.op(kIdDec, cursor_.segment);
    streams_->find_row();
    trade();
    sweep(finish, last);
    trade();
    e_.op(kIdInc, cursor_.segment);
    e_.bind(swept);
    for (std::size_t i = 0; i < live.size(); ++i) copy(e_, carried[i], *live[i]);
  }

  Emitter& e_;
  const KernelKey& key_;
  const Formula& formula_;
  int tile_columns_;
  bool lags_;
  bool twins_;
  Cursor cursor_;
  std::optional<Streams> streams_;
  std::optional<Gather> gather_;
  std::optional<Gathered> whole_;
};

}  // namespace

void compose(Emitter& e, const KernelKey& key, const Formula& formula, const Plan& plan) {
  Composer(e, key, formula, plan).emit();
}

}  // namespace bagjit::codegen
