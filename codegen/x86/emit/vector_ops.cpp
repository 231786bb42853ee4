#include "x86/emit/vector_ops.hpp"

#include <bit>

namespace bagjit::codegen {
namespace {

using compat::shifted;
using compat::sized;

KReg condition_mask() { return x86::k2; }

bool same(const Vec& a, const Vec& b) { return a.id() == b.id(); }

bool masks(const Emitter& e, int count, int bits) {
  return e.avx512() && bits >= 8 && count == e.tail() &&
         !std::has_single_bit(static_cast<unsigned>(count));
}

Instruction masked_move(int bits) {
  if (bits == 32) return kIdVmovups;
  return bits == 16 ? kIdVmovdqu16 : kIdVmovdqu8;
}

// Splits up to 15 bytes into pieces of 8, 4, 2 and 1, so that each is aligned within the register.
template <class Visit>
void for_pieces(int bytes, Visit visit) {
  int done = 0;
  for (int piece = 8; piece > 0; piece /= 2) {
    if ((bytes & piece) == 0) continue;
    visit(done, piece);
    done += piece;
  }
}

void load_bytes(Emitter& e, const Vec& target, const Mem& at, int bytes) {
  const Vec low = xmm(target);
  if (bytes % 16 == 0) return e.op(kIdVmovups, narrowed(target, bytes), sized(at, bytes));
  if (bytes > 16) {
    const HeldVec high = e.vec();
    load_bytes(e, low, at, 16);
    load_bytes(e, high, shifted(at, 16), bytes - 16);
    return e.op(kIdVinsertf128, target, target, xmm(high), 1);
  }
  // Bochs, which tests AVX-512 on other hosts, doubles the displacement of an EVEX vpinsrb.
  const bool last_byte_first = e.avx512() && bytes % 2 == 1;
  if (last_byte_first) {
    e.op(kIdVpbroadcastb, low, sized(shifted(at, bytes - 1), 1));
    e.op(kIdVpsrldq, low, low, 16 - bytes);
  } else if (bytes < 4) {
    zero(e, target);
  }
  for_pieces(last_byte_first ? bytes - 1 : bytes, [&](int done, int piece) {
    const Mem from = sized(shifted(at, done), piece);
    if (done == 0 && piece >= 4 && !last_byte_first) {
      return e.op(piece == 8 ? kIdVmovq : kIdVmovd, low, from);
    }
    constexpr std::array<Instruction, 4> insert{kIdVpinsrb, kIdVpinsrw, kIdVpinsrd, kIdVpinsrq};
    e.op(insert[std::countr_zero(static_cast<unsigned>(piece))], low, low, from, done / piece);
  });
}

void store_bytes(Emitter& e, const Mem& at, const Vec& source, int bytes) {
  const Vec low = xmm(source);
  if (bytes % 16 == 0) return e.op(kIdVmovups, sized(at, bytes), narrowed(source, bytes));
  if (bytes > 16) {
    const HeldVec high = e.vec();
    store_bytes(e, at, low, 16);
    e.op(kIdVextractf128, xmm(high), source, 1);
    return store_bytes(e, shifted(at, 16), high, bytes - 16);
  }
  for_pieces(bytes, [&](int done, int piece) {
    const Mem to = sized(shifted(at, done), piece);
    if (done == 0 && piece >= 4) return e.op(piece == 8 ? kIdVmovq : kIdVmovd, to, low);
    constexpr std::array<Instruction, 3> extract{kIdVpextrb, kIdVpextrw, kIdVpextrd};
    e.op(extract[piece / 2], to, low, done / piece);
  });
}

}  // namespace

void copy(Emitter& e, const Vec& target, const Vec& source) {
  if (!same(target, source)) e.op(kIdVmovaps, target, source);
}

void zero(Emitter& e, const Vec& target) { e.op(kIdVxorps, xmm(target), xmm(target), xmm(target)); }

void multiply_add(Emitter& e, const Vec& target, const Vec& a, const Vec& b, const Vec& c,
                  bool one_lane) {
  const Instruction into_factor = one_lane ? kIdVfmadd213ss : kIdVfmadd213ps;
  if (same(target, a)) return e.op(into_factor, target, b, c);
  if (same(target, b)) return e.op(into_factor, target, a, c);
  copy(e, target, c);
  e.op(one_lane ? kIdVfmadd231ss : kIdVfmadd231ps, target, a, b);
}

Condition::Condition(Emitter& e, Test test, const Vec& a, const Vec& b) : e_(e) {
  if (!e.avx512()) lanes_ = e.vec();
  const Operand result = e.avx512() ? Operand(condition_mask()) : Operand(lanes_);
  if (test == same_bits) {
    e.op(kIdVpcmpeqd, result, a, b);
  } else {
    e.op(kIdVcmpps, result, a, b, test);
  }
}

void Condition::also(Test test, const Vec& a, const Vec& b) {
  if (e_.avx512()) return e_.where(condition_mask()).op(kIdVcmpps, condition_mask(), a, b, test);
  const Condition other(e_, test, a, b);
  e_.op(kIdVandps, lanes_, lanes_, other.lanes_);
}

void Condition::select(const Vec& target, const Vec& then, const Vec& otherwise) {
  if (e_.avx512()) return e_.where(condition_mask()).op(kIdVblendmps, target, otherwise, then);
  e_.op(kIdVblendvps, target, otherwise, then, lanes_);
}

void Condition::keep_or_zero(const Vec& target, const Vec& value) {
  if (e_.avx512()) return e_.where(condition_mask()).zeroing().op(kIdVmovaps, target, value);
  e_.op(kIdVandps, target, value, lanes_);
}

void keep_nan(Emitter& e, const Vec& target, const Vec& probe, const Vec& value) {
  if (e.avx512() && !same(target, probe)) {
    copy(e, target, value);
    return e.op(kIdVfixupimmps, target, probe, e.splat(0x33), 0);  // either kind of NaN gives one
  }
  const HeldVec spare = e.vec();
  if (e.avx512()) {
    keep_nan(e, spare, probe, value);
    return copy(e, target, spare);
  }
  e.op(kIdVcmpps, spare, probe, probe, 0x03);  // unordered: all bits set, which is a NaN
  e.op(kIdVorps, target, value, spare);
}

void load_part(Emitter& e, const Vec& target, const Mem& at, int count, int bits) {
  const int bytes = count * bits / 8;
  if (!masks(e, count, bits)) return load_bytes(e, target, at, bytes);
  e.where(Emitter::tail_mask()).zeroing().op(masked_move(bits), narrowed(target, bytes), at);
}

void store_part(Emitter& e, const Mem& at, const Vec& source, int count, int bits) {
  const int bytes = count * bits / 8;
  if (!masks(e, count, bits)) return store_bytes(e, at, source, bytes);
  e.where(Emitter::tail_mask()).op(masked_move(bits), at, narrowed(source, bytes));
}

void accumulate(Emitter& e, Instruction instruction, const Vec& total, const Vec& a, const Vec& b,
                int count) {
  if (count == e.lanes()) return e.op(instruction, total, a, b);
  if (e.avx512()) return e.where(Emitter::tail_mask()).op(instruction, total, a, b);
  const HeldVec whole = e.vec();
  copy(e, whole, total);
  e.op(instruction, whole, a, b);
  e.op(kIdVblendps, total, total, whole, (1 << count) - 1);
}

void fold(Emitter& e, Instruction instruction, const Vec& total) {
  const HeldVec upper = e.vec();
  for (int half = e.lanes() * 2; half >= 4; half /= 2) {  // in bytes
    const Vec from = narrowed(total, 2 * half);
    const Vec to = narrowed(upper, half);
    if (half == 32) {
      e.op(kIdVextractf32x8, to, from, 1);
    } else if (half == 16) {
      e.op(e.avx512() ? kIdVextractf32x4 : kIdVextractf128, to, from, 1);
    } else {
      e.op(kIdVpsrldq, to, from, half);
    }
    e.op(instruction, narrowed(total, half), narrowed(total, half), to);
  }
}

void sum_four(Emitter& e, const Vec& a, const Vec& b, const Vec& c, const Vec& d,
              const LaneBytes* places) {
  const HeldVec spare = e.vec();
  // Halves what each sum has left, and puts the sums of both vectors into the first.
  const auto merge = [&](Instruction shuffle, const Vec& x, const Vec& y, int low, int high) {
    e.op(shuffle, spare, x, y, high);
    e.op(shuffle, x, x, y, low);
    e.op(kIdVaddps, x, x, spare);
  };
  if (!e.avx512()) {
    merge(kIdVperm2f128, a, c, 0x20, 0x31);
    merge(kIdVperm2f128, b, d, 0x20, 0x31);
    merge(kIdVshufps, a, b, 0x44, 0xee);
    e.op(kIdVextractf128, xmm(b), a, 1);
    return e.op(kIdVhaddps, xmm(a), xmm(a), xmm(b));
  }
  const auto merge_moved = [&](const Vec& x, const Vec& y) {
    const auto picks = [&](int first) {
      LaneBytes bytes{};
      for (int lane = 0; lane < 16; ++lane)
        bytes[lane] = (*places)[first + lane % 8] + lane / 8 * 16;
      return e.lane_bytes(bytes);
    };
    copy(e, spare, x);
    e.op(kIdVpermt2ps, spare, picks(8), y);
    e.op(kIdVpermt2ps, x, picks(0), y);
    e.op(kIdVaddps, x, x, spare);
  };
  places != nullptr ? merge_moved(a, b) : merge(kIdVshuff32x4, a, b, 0x44, 0xee);
  places != nullptr ? merge_moved(c, d) : merge(kIdVshuff32x4, c, d, 0x44, 0xee);
  merge(kIdVshuff32x4, a, c, 0x88, 0xdd);
  for (const int swap : {0x4e, 0xb1}) {
    e.op(kIdVpermilps, spare, a, swap);
    e.op(kIdVaddps, a, a, spare);
  }
  e.op(kIdVpermps, a, e.ramp(4), a);
}

void interleave(Emitter& e, const Vec& even, const Vec& odd) {
  const HeldVec spare = e.vec();
  if (!e.avx512()) {
    e.op(kIdVunpcklps, spare, even, odd);
    e.op(kIdVunpckhps, odd, even, odd);
    e.op(kIdVperm2f128, even, spare, odd, 0x20);
    e.op(kIdVperm2f128, odd, spare, odd, 0x31);
    return;
  }
  // Picks 0 to 15 name lanes of the target, and 16 to 31 those of the other operand.
  const auto picks = [&](int first, int second) {
    LaneBytes bytes{};
    for (int lane = 0; lane < 16; ++lane) bytes[lane] = lane / 2 + (lane % 2 == 0 ? first : second);
    return e.lane_bytes(bytes);
  };
  copy(e, spare, even);
  e.op(kIdVpermt2ps, even, picks(0, 16), odd);
  e.op(kIdVpermt2ps, odd, picks(24, 8), spare);
}

void pack_lanes(Emitter& e, const Vec& lanes, int bits) {
  if (e.avx512()) {
    return e.op(bits == 16 ? kIdVpmovdw : kIdVpmovdb, narrowed(lanes, 2 * bits), lanes);
  }
  const HeldVec high = e.vec();
  e.op(kIdVextracti128, xmm(high), lanes, 1);
  e.op(kIdVpackusdw, xmm(lanes), xmm(lanes), xmm(high));
  if (bits == 8) e.op(kIdVpackuswb, xmm(lanes), xmm(lanes), xmm(lanes));
}

}  // namespace bagjit::codegen
