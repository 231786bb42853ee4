// Composes a kernel from a gather and a finish, and plans its registers.
#include "x86/generate.hpp"

#include <functional>

#include "x86/emit/vector_ops.hpp"
#include "x86/kernels/finish.hpp"

namespace bagjit::codegen {
namespace {

static_assert(offsetof(KernelArgs, source) == sizeof(BatchArgs));

struct Plan {
  int tile_vectors;
  bool lags = false;   // the last pass runs one segment late
  bool twins = false;  // two segments are gathered at once
  std::vector<ConstantUse> pinned{};
};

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
      start_gather();
      emit_segments();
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

  void start_cursor() {
    cursor_.segment = e_.gp(BAGJIT_ARG(first));
    if (key_.gather.reduce == Reduce::nothing) return;
    cursor_.position = e_.gp(BAGJIT_ARG(position));
    if (key_.gather.bags != BagShape::single) cursor_.end = e_.gp();
    cursor_.tiled = !one_tile();
    if (cursor_.tiled || key_.gather.by_position()) cursor_.begin = e_.gp();
  }

  void start_gather() {
    if (key_.gather.reduce == Reduce::nothing) return;
    gather_.emplace(e_, key_, cursor_, formula_.has(Op::count));
    gather_->start_prefetching(static_cast<int>(divide_up(key_.width, tile_columns_)));
  }

  void emit_segments() {
    const Label again = e_.label();
    const Label done = e_.label();
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJge, done);
    e_.bind_loop(again);
    emit_segment();
    e_.op(kIdInc, cursor_.segment);
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(lags_ ? kIdJle : kIdJl, again);
    e_.bind(done);
  }

  // Forward: at least one feature, each with at least one bag.
  void emit_features() {
    const Label next_feature = e_.label();
    const Label again = e_.label();
    const Label done = e_.label();
    cursor_.table = e_.gp(BAGJIT_ARG(tables));
    e_.op(kIdSub, cursor_.table, sizeof(BatchArgs));
    e_.bind(next_feature);
    cursor_.output = e_.gp(BAGJIT_ARG(output));
    e_.op(kIdAdd, cursor_.output, BAGJIT_TABLE(cursor_, column_bytes));
    start_gather();
    if (twins_) emit_twin_bags(done);
    e_.bind(again);
    emit_segment();
    next_bag();
    e_.op(kIdCmp, cursor_.output, BAGJIT_ARG(output_end));
    e_.op(kIdJb, again);
    e_.bind(done);
    e_.op(kIdAdd, cursor_.table, BAGJIT_ARG(tables_stride));
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJl, next_feature);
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
    gather_->find_lookups();
    for (Gathered& each : gather_->reduce_two()) {
      whole_.emplace(std::move(each));
      Finish finish(e_, key_, formula_, cursor_);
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
  void emit_segment() {
    Finish finish(e_, key_, formula_, cursor_);
    const Pass& last = formula_.passes().back();
    const Label catch_up = e_.label();
    std::vector<HeldVec> carried;
    if (lags_) {
      carried.resize(finish.row_values(last).size() + gathered_registers());
      for (HeldVec& each : carried) each = e_.vec();
      e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
      e_.op(kIdJe, catch_up);
    }
    finish.prefetch_streams();
    if (gather_) gather_->find_lookups();
    if (gather_ && one_tile()) whole_.emplace(gather_->reduce({.columns = key_.width}));
    for (const Pass& pass : formula_.passes()) {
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
    for_each_tile([&](const Tile& tile) {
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
    trade();
    sweep(finish, last);
    trade();
    e_.op(kIdInc, cursor_.segment);
    e_.bind(swept);
    for (std::size_t i = 0; i < live.size(); ++i) copy(e_, carried[i], *live[i]);
  }

  template <class Body>
  void for_each_tile(Body body) {
    const int covered = key_.width / tile_columns_ * tile_columns_;
    if (covered == tile_columns_) {
      body(Tile{.columns = tile_columns_});
    } else if (covered > 0) {
      const HeldGp origin = e_.gp(Imm(0));
      const Label again = e_.label();
      e_.bind_loop(again);
      body(Tile{.columns = tile_columns_, .origin = origin});
      e_.op(kIdAdd, origin, tile_columns_);
      e_.op(kIdCmp, origin, covered);
      e_.op(kIdJb, again);
    }
    if (covered < key_.width) body(Tile{.first = covered, .columns = key_.width - covered});
  }

  Emitter& e_;
  const KernelKey& key_;
  const Formula& formula_;
  int tile_columns_;
  bool lags_;
  bool twins_;
  Cursor cursor_;
  std::optional<Gather> gather_;
  std::optional<Gathered> whole_;
};

// An even number of vectors, at most `most`, that cuts a row into tiles of about one size.
int balanced_tile(int row_vectors, int most) {
  const auto tiles = divide_up(row_vectors, std::max(2, most / 2 * 2));
  return static_cast<int>(divide_up(row_vectors, 2 * tiles) * 2);
}

// Pins as many constants as fit. Returns how many registers are missing for the busiest ones.
int rehearse(const KernelKey& key, const Formula& formula, Plan& plan) {
  plan.pinned.clear();
  Emitter rehearsal(key.isa, key.width, Assembly::Mode::rehearse);
  Composer(rehearsal, key, formula, plan).emit();
  plan.pinned = rehearsal.constants();

  const int spare = Emitter::vector_registers(key.isa) - rehearsal.peak_vectors();
  const auto all = static_cast<int>(plan.pinned.size());
  const auto hot = static_cast<int>(
      std::count_if(plan.pinned.begin(), plan.pinned.end(), std::mem_fn(&ConstantUse::hot)));
  plan.pinned.resize(std::clamp(spare, 0, all));
  return std::min(all, hot + (rehearsal.avx512() ? 6 : 1)) - spare;
}

// A narrow row's sum is a chain of additions that leaves the core idle, unless converting its codes
// or waiting for memory takes longer.
bool gains_from_twins(const GatherKey& gather, int row_vectors) {
  const bool every_lookup_adds =
      !gather.padded && gather.zeros == Zeros::never && !gather.skips_bad;
  return gather.bags == BagShape::fixed && gather.reduce == Reduce::sum && every_lookup_adds &&
         !gather.by_position() && gather.prefetch.distance == 0 &&
         row_vectors <= (layout(gather.format).quantized() ? 2 : 4);
}

// Tries ever narrower tiles until the kernel fits, and then overlaps segments if it still does.
Plan make_plan(const KernelKey& key, const Formula& formula) {
  const int registers = Emitter::vector_registers(key.isa);
  const auto row_vectors = static_cast<int>(divide_up(key.width, Emitter::lanes(key.isa)));
  // Without a gather, or with a long formula, a wider tile only makes more code.
  const bool long_formula = formula.nodes().size() > 16;
  int most = key.gather.reduce == Reduce::nothing ? 4 : (long_formula ? 16 : 24);
  if (long_formula && row_vectors > most) most = std::min(most, 8);
  most = std::min(most, registers - 2);

  Plan plan{balanced_tile(row_vectors, most)};
  for (int missing = rehearse(key, formula, plan); missing > 0 && plan.tile_vectors > 2;
       missing = rehearse(key, formula, plan)) {
    most = plan.tile_vectors - std::max(2, key.gather.winners ? missing / 2 : missing);
    plan.tile_vectors = balanced_tile(row_vectors, most);
  }
  const bool gathers_again =
      key.gather.reduce != Reduce::nothing && row_vectors > plan.tile_vectors;
  if (!gathers_again && gains_from_twins(key.gather, row_vectors)) {
    Plan twins{.tile_vectors = plan.tile_vectors, .twins = true};
    if (rehearse(key, formula, twins) <= 0) return twins;
  }
  if (formula.passes().size() == 1 || formula.passes().back().column_nodes.empty() || gathers_again)
    return plan;
  Plan lagging{plan.tile_vectors, true};
  return rehearse(key, formula, lagging) <= 0 ? lagging : plan;
}

}  // namespace

Code generate(const KernelKey& key, const Formula& formula, bool with_listing) {
  const Plan plan = make_plan(key, formula);
  Emitter e(key.isa, key.width,
            with_listing ? Assembly::Mode::encode_and_list : Assembly::Mode::encode);
  Composer(e, key, formula, plan).emit();
  return {e.finish(), e.listing(), plan.tile_vectors * e.lanes()};
}

Isa host_isa() {
  if (!compat::host_has_avx2()) return Isa::portable;
  return compat::host_has_avx512() ? Isa::avx512 : Isa::avx2;
}

}  // namespace bagjit::codegen
