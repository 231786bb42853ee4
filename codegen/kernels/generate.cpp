// Composes a kernel from a gather and a finish, and plans its registers.
#include "codegen/generate.hpp"

#include <functional>

#include "codegen/kernels/finish.hpp"

namespace bagjit::codegen {
namespace {

struct Plan {
  int tile_vectors;
  std::vector<ConstantUse> pinned;
};

class Composer {
 public:
  Composer(Emitter& e, const KernelKey& key, const Formula& formula, const Plan& plan)
      : e_(e), key_(key), formula_(formula), tile_columns_(plan.tile_vectors * e.lanes()) {
    e.enter(plan.pinned);
  }

  void emit() {
    start_cursor();
    const Label again = e_.label();
    const Label done = e_.label();
    const Label leave = e_.label();
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJge, done);
    e_.bind_loop(again);
    emit_segment();
    e_.op(kIdInc, cursor_.segment);
    e_.op(kIdCmp, cursor_.segment, BAGJIT_ARG(last));
    e_.op(kIdJl, again);

    e_.bind(done);
    e_.op(kIdMov, x86::rax, cursor_.status.owned() ? Operand(cursor_.status) : Imm(kernel_done));
    e_.bind(leave);
    e_.leave();
    e_.bind(cursor_.stop);
    e_.op(kIdMov, x86::rax, kernel_stopped);
    e_.op(kIdJmp, leave);
  }

 private:
  [[nodiscard]] bool one_tile() const { return key_.width <= tile_columns_; }

  void start_cursor() {
    cursor_.stop = e_.label();
    cursor_.segment = e_.gp(BAGJIT_ARG(first));
    if (key_.gather.reduce == Reduce::nothing) return;
    cursor_.position = e_.gp(BAGJIT_ARG(position));
    cursor_.end = e_.gp();
    if (!one_tile()) cursor_.begin = e_.gp();
    if (key_.gather.skips_bad) cursor_.status = e_.gp(Imm(kernel_done));
    gather_.emplace(e_, key_, cursor_, formula_.has(Op::count));
    gather_->warm_up({.columns = std::min(key_.width, tile_columns_)});
  }

  // A row that fits the registers is gathered once. A wider one is gathered again by each pass.
  void emit_segment() {
    Finish finish(e_, key_, formula_, cursor_);
    finish.prefetch_streams();
    std::optional<Gathered> whole;
    if (gather_) gather_->find_lookups();
    if (gather_ && one_tile()) whole.emplace(gather_->reduce({.columns = key_.width}));
    for (const Pass& pass : formula_.passes()) {
      finish.begin(pass);
      if (!pass.column_nodes.empty()) {
        for_each_tile([&](const Tile& tile) {
          if (whole || !pass.gathers) return finish.sweep(pass, tile, whole ? &*whole : nullptr);
          Gathered part = gather_->reduce(tile);
          finish.sweep(pass, tile, &part);
        });
      }
      finish.end(pass);
    }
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
  Cursor cursor_;
  std::optional<Gather> gather_;
};

// An even number of vectors, at most `most`, that cuts a row into tiles of about one size.
int balanced_tile(int row_vectors, int most) {
  const auto tiles = divide_up(row_vectors, std::max(2, most / 2 * 2));
  return static_cast<int>(divide_up(row_vectors, 2 * tiles) * 2);
}

// Rehearses the kernel with ever narrower tiles, until it fits beside its busiest constants.
Plan make_plan(const KernelKey& key, const Formula& formula) {
  const int registers = Emitter::vector_registers(key.isa);
  const auto row_vectors = static_cast<int>(divide_up(key.width, Emitter::lanes(key.isa)));
  // Without a gather, or with a long formula, a wider tile only makes more code.
  const bool long_formula = formula.nodes().size() > 16;
  int most = key.gather.reduce == Reduce::nothing ? 4 : (long_formula ? 16 : 24);
  if (long_formula && row_vectors > most) most = std::min(most, 8);
  most = std::min(most, registers - 2);

  for (;;) {
    Plan plan{balanced_tile(row_vectors, most), {}};
    Emitter rehearsal(key.isa, key.width, Assembly::Mode::rehearse);
    Composer(rehearsal, key, formula, plan).emit();
    plan.pinned = rehearsal.constants();

    const int spare = registers - rehearsal.peak_vectors();
    const auto all = static_cast<int>(plan.pinned.size());
    const auto hot = static_cast<int>(
        std::count_if(plan.pinned.begin(), plan.pinned.end(), std::mem_fn(&ConstantUse::hot)));
    const int missing = std::min(all, hot + (rehearsal.avx512() ? 6 : 1)) - spare;
    if (missing <= 0 || plan.tile_vectors == 2) {
      plan.pinned.resize(std::clamp(spare, 0, all));
      return plan;
    }
    most = plan.tile_vectors - std::max(2, key.gather.winners ? missing / 2 : missing);
  }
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
