// Plans a kernel's registers by rehearsing it, and then encodes it.
#include "x86/generate.hpp"

#include <functional>

#include "kernel/layout.hpp"
#include "x86/kernels/composer.hpp"

namespace bagjit::codegen {
namespace {

// An even number of vectors, at most `most`, that cuts a row into tiles of about one size.
int balanced_tile(int row_vectors, int most) {
  const auto tiles = divide_up(row_vectors, std::max(2, most / 2 * 2));
  return static_cast<int>(divide_up(row_vectors, 2 * tiles) * 2);
}

// Pins as many constants as fit. Returns how many registers are missing for the busiest ones.
int rehearse(const KernelKey& key, const Formula& formula, const Tuning& tuning, Plan& plan) {
  plan.pinned.clear();
  Emitter rehearsal(key.isa, key.width, tuning, Assembly::Mode::rehearse);
  compose(rehearsal, key, formula, plan);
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
bool gains_from_twins(const GatherKey& gather, int row_vectors, const Tuning& tuning) {
  return gather.bags == BagShape::fixed && gather.reduce == Reduce::sum &&
         gather.every_lookup_adds() && !gather.by_position() && gather.prefetch.distance == 0 &&
         row_vectors <= (layout(gather.format).quantized() ? tuning.quantized_twin_vectors
                                                           : tuning.twin_vectors);
}

// Tries ever narrower tiles until the kernel fits, and then overlaps segments if it still does.
Plan make_plan(const KernelKey& key, const Formula& formula, const Tuning& tuning) {
  const int registers = Emitter::vector_registers(key.isa);
  const auto row_vectors = static_cast<int>(divide_up(key.width, Emitter::lanes(key.isa)));
  // Without a gather, or with a long formula, a wider tile only makes more code.
  const bool long_formula = formula.nodes().size() > 16;
  int most = key.gather.reduce == Reduce::nothing ? 4 : (long_formula ? 16 : 24);
  if (long_formula && row_vectors > most) most = std::min(most, 8);
  most = std::min(most, registers);

  Plan plan{balanced_tile(row_vectors, most)};
  for (int missing = rehearse(key, formula, tuning, plan); missing > 0 && plan.tile_vectors > 2;
       missing = rehearse(key, formula, tuning, plan)) {
    most = plan.tile_vectors - std::max(2, key.gather.records_winners() ? missing / 2 : missing);
    plan.tile_vectors = balanced_tile(row_vectors, most);
  }
  const bool gathers_again =
      key.gather.reduce != Reduce::nothing && row_vectors > plan.tile_vectors;
  if (!gathers_again && gains_from_twins(key.gather, row_vectors, tuning)) {
    Plan twins{.tile_vectors = plan.tile_vectors, .twins = true};
    if (rehearse(key, formula, tuning, twins) <= 0) return twins;
  }
  // Lone lookups take so few instructions that the core overlaps them by itself.
  if (key.gather.bags == BagShape::lone) return plan;
  if (formula.passes().size() == 1 || formula.passes().back().column_nodes.empty() || gathers_again)
    return plan;
  Plan lagging{plan.tile_vectors, true};
  return rehearse(key, formula, tuning, lagging) <= 0 ? lagging : plan;
}

}  // namespace

Code generate(const KernelKey& key, const Formula& formula, const Tuning& tuning,
              bool with_listing) {
  const Plan plan = make_plan(key, formula, tuning);
  Emitter e(key.isa, key.width, tuning,
            with_listing ? Assembly::Mode::encode_and_list : Assembly::Mode::encode);
  compose(e, key, formula, plan);
  return {e.finish(), e.listing(), plan.tile_vectors * e.lanes()};
}

Isa host_isa() {
  if (!compat::host_has_avx2()) return Isa::portable;
  return compat::host_has_avx512() ? Isa::avx512 : Isa::avx2;
}

}  // namespace bagjit::codegen
