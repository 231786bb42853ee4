#include "x86/kernels/totals.hpp"

#include "x86/emit/vector_ops.hpp"

namespace bagjit::codegen {

Totals::Totals(Emitter& e, const KernelKey& key, const Tile& tile, bool starts_with_a_row)
    : e_(e),
      key_(key.gather),
      layout_(layout(key_.format)),
      width_(key.width),
      tile_(tile),
      // Adding to a zero takes a register, which a tile of sixteen would not leave.
      unset_(starts_with_a_row && key_.reduce != Reduce::max &&
             (e.avx512() || tile.vectors(e) < 16)) {
  if (codec(key_.format).load_pair != nullptr && !key_.masked()) {
    paired_ = tile.columns / (2 * e.lanes()) * 2;
  }
  for (int vector = 0; vector < tile.vectors(e); ++vector) {
    totals_.push_back(e.vec());
    if (key_.reduce == Reduce::max) {
      copy(e, totals_.back(), e.splat(0xff800000));  // minus infinity
    } else if (!unset_) {
      zero(e, totals_.back());
    }
    if (!key_.records_winners()) continue;
    winners_.push_back(e.vec());
    copy(e, winners_.back(), e.splat(~0U));
  }
  if (key_.records_winners()) index_ = e.vec();
  if (layout_.has_header() && key_.reduce == Reduce::sum) {
    biases_ = e.vec();
    zero(e, biases_);
  }
}

void Totals::note_index(const Gp& index) {
  if (key_.records_winners()) e_.broadcast(index_, index);
}

void Totals::take_row(const RowAddress& row, const Operand& weights, HeldGp position,
                      const Gp& count) {
  start_winners(count);
  const Lookup lookup = describe(row, weights, position);
  position.release();
  const Codec& rows = codec(key_.format);
  const bool plain_fp32 = key_.format == Format::fp32 && key_.reduce == Reduce::sum &&
                          !key_.clipped && !key_.divided && !key_.masked();
  for (int vector = 0; vector < tile_.vectors(e_); ++vector) {
    const Mem at = row.at(tile_.column(e_, vector));
    const Vec& total = totals_[vector];
    if (plain_fp32 && tile_.count(e_, vector) == e_.lanes()) {
      if (key_.weighted() && unset_) zero(e_, total);
      key_.weighted() ? e_.op(kIdVfmadd231ps, total, lookup.factor, at)
                      : e_.op(kIdVaddps, total, sum_so_far(vector), at);
      continue;
    }
    const HeldVec x = target_for(vector);
    if (vector < paired_) {
      const HeldVec odd = target_for(vector + 1);
      rows.load_pair(e_, x, odd, at);
      take_vector(vector, x, lookup);
      take_vector(++vector, odd, lookup);
    } else {
      rows.load(e_, x, at, tile_.count(e_, vector));
      take_vector(vector, x, lookup);
    }
  }
  unset_ = false;
}

HeldVec Totals::target_for(int vector) { return unset_ ? HeldVec((*this)[vector]) : e_.vec(); }

// A sum starts from +0 even so, which makes a -0 positive.
HeldVec Totals::sum_so_far(int vector) { return unset_ ? e_.splat(0) : HeldVec((*this)[vector]); }

void Totals::take_zeros(const Gp& count) {
  if (key_.reduce != Reduce::max) return;
  start_winners(count);
  const HeldVec zeros = e_.vec();
  zero(e_, zeros);
  for (int vector = 0; vector < tile_.vectors(e_); ++vector) keep_larger(vector, zeros);
}

Totals::Lookup Totals::describe(const RowAddress& row, const Operand& weights, const Gp& position) {
  Lookup lookup;
  const auto per_lookup = [&](const Operand& array, Format format) {
    const HeldGp base = e_.in_gp(array);
    HeldVec value = e_.vec();
    load_broadcast(e_, format, value, x86::ptr(base, position, layout(format).bits / 16));
    return value;
  };
  if (key_.weighted()) lookup.factor = per_lookup(weights, key_.weight_format);
  if (key_.divided) lookup.divisor = per_lookup(BAGJIT_ARG(divisors), Format::fp32);
  if (key_.masked()) {
    lookup.winner_key = per_lookup(BAGJIT_ARG(winner_keys), Format::fp32);
    lookup.winner_row = e_.gp(BAGJIT_ARG(winner_rows));
    e_.op(kIdMov, lookup.winner_row, x86::ptr(lookup.winner_row, position, 3));
  }
  if (layout_.has_header()) read_header(lookup, row);
  return lookup;
}

// A sum adds the biases once a row, apart from the columns.
void Totals::read_header(Lookup& lookup, const RowAddress& row) {
  const Mem at = x86::ptr(row.row, static_cast<std::int32_t>(layout_.header_offset(width_)));
  const bool halves = layout_.header_format() == Format::fp16;
  HeldVec header = e_.vec();
  const Vec both = xmm(header);
  load_part(e_, header, at, 2, layout_.header_bytes * 4);
  if (halves) e_.op(kIdVcvtph2ps, both, both);
  if (key_.reduce == Reduce::sum_of_values) lookup.weight = std::move(lookup.factor);
  const bool weighted = key_.weighted() && key_.reduce == Reduce::sum;
  if (weighted) e_.op(kIdVmulps, both, both, xmm(lookup.factor));
  if (key_.reduce == Reduce::sum) {
    e_.op(kIdVaddps, xmm(biases_), xmm(biases_), both);
  } else {
    lookup.bias = e_.vec();
    e_.op(kIdVmovshdup, xmm(lookup.bias), both);
    e_.op(kIdVbroadcastss, lookup.bias, xmm(lookup.bias));
  }
  if (halves || weighted) {
    e_.op(kIdVbroadcastss, header, both);
  } else {
    load_broadcast(e_, Format::fp32, header, at);
  }
  lookup.factor = std::move(header);
}

void Totals::take_vector(int vector, const Vec& x, const Lookup& lookup) {
  const Vec& total = totals_[vector];
  if (key_.reduce == Reduce::sum) {
    prepare_gradient(vector, x, lookup);
    const HeldVec before = sum_so_far(vector);
    if (lookup.factor.owned()) return multiply_add(e_, total, x, lookup.factor, before);
    // The same bits as an add, from the units that converting fp16 leaves idle. It takes enough
    // totals to hide the longer latency, and a register to spare.
    if (key_.format == Format::fp16 && totals_.size() >= 8 && (e_.avx512() || totals_.size() <= 12))
      return multiply_add(e_, total, x, e_.splat(0x3f800000), before);
    return e_.op(kIdVaddps, total, before, x);
  }
  if (layout_.has_header()) multiply_add(e_, x, x, lookup.factor, lookup.bias);
  if (key_.reduce == Reduce::max) return keep_larger(vector, x);
  if (key_.reduce == Reduce::copy) return copy(e_, total, x);
  if (lookup.weight.owned()) return multiply_add(e_, total, x, lookup.weight, sum_so_far(vector));
  e_.op(kIdVaddps, total, sum_so_far(vector), x);
}

void Totals::prepare_gradient(int vector, const Vec& x, const Lookup& lookup) {
  if (key_.clipped) {  // x comes second, so that a NaN stays one
    e_.op(kIdVmaxps, x, e_.float_argument(offsetof(KernelArgs, clip)), x);
    e_.op(kIdVminps, x, e_.float_argument(offsetof(KernelArgs, clip) + sizeof(float)), x);
  }
  if (key_.divided) e_.op(kIdVdivps, x, x, lookup.divisor);
  if (key_.masked()) {
    const HeldVec winners = e_.vec();
    const RowAddress row{Format::fp32, lookup.winner_row, tile_.origin};
    load_part(e_, winners, row.at(tile_.column(e_, vector)), tile_.count(e_, vector), 32);
    Condition(e_, Condition::same_bits, winners, lookup.winner_key).keep_or_zero(x, x);
  }
}

// The first lookup wins even where its value is minus infinity.
void Totals::start_winners(const Gp& count) {
  if (!key_.records_winners()) return;
  const Label started = e_.label();
  e_.op(kIdTest, count, count);
  e_.op(kIdJnz, started);
  for (const HeldVec& winner : winners_) copy(e_, winner, index_);
  e_.bind(started);
}

void Totals::keep_larger(int vector, const Vec& x) {
  const Vec& total = totals_[vector];
  Condition wins(e_, Condition::ordered, total, total);
  wins.also(Condition::not_less_equal, x, total);
  wins.select(total, x, total);
  if (key_.records_winners()) wins.select(winners_[vector], index_, winners_[vector]);
}

void Totals::finish(const Cursor& cursor, const Gp& count) {
  if (biases_.owned()) {
    e_.op(kIdVmovshdup, xmm(biases_), xmm(biases_));
    e_.op(kIdVbroadcastss, biases_, xmm(biases_));
    for (const HeldVec& total : totals_) e_.op(kIdVaddps, total, total, biases_);
    biases_.release();
  }
  if (key_.reduce == Reduce::max) {
    const Label filled = e_.label();
    e_.op(kIdTest, count, count);
    e_.op(kIdJnz, filled);
    for (const HeldVec& total : totals_) zero(e_, total);
    e_.bind(filled);
  }
  if (key_.records_winners()) store_winners(cursor.segment);
  if (layout_.is_fp8()) {
    const HeldVec scale = e_.vec();
    load_broadcast(e_, Format::fp32, scale, BAGJIT_TABLE(cursor, scale));
    for (const HeldVec& total : totals_) e_.op(kIdVmulps, total, total, scale);
  }
}

void Totals::store_winners(const Gp& segment) {
  index_.release();
  const HeldGp start = e_.gp(segment);
  e_.op(kIdImul, start, BAGJIT_ARG(winners_stride));
  e_.op(kIdAdd, start, BAGJIT_ARG(winners));
  const RowAddress row{Format::fp32, start, tile_.origin};
  for (int vector = 0; vector < tile_.vectors(e_); ++vector) {
    if (vector < paired_ && vector % 2 == 0) interleave(e_, winners_[vector], winners_[vector + 1]);
    store_part(e_, row.at(tile_.column(e_, vector)), winners_[vector], tile_.count(e_, vector), 32);
  }
  winners_.clear();
}

void Totals::put_in_order() {
  for (int vector = 0; vector < paired_; vector += 2) {
    interleave(e_, totals_[vector], totals_[vector + 1]);
  }
  paired_ = 0;
}

}  // namespace bagjit::codegen
