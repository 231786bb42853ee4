#include "x86/emit/codecs.hpp"

#include <bit>

#include "x86/emit/vector_ops.hpp"

namespace bagjit::codegen {
namespace {

using compat::sized;

// Applies an instruction that widens `bits` to 32 for each lane, straight from memory if it can.
void widen(Emitter& e, Instruction instruction, const Vec& target, const Mem& at, int count,
           int bits) {
  const int whole = e.lanes() * bits / 8;
  if (count == e.lanes()) return e.op(instruction, target, sized(at, whole));
  if (count * 2 == e.lanes() || count == 4) {
    return e.op(instruction, narrowed(target, count * 4), sized(at, count * bits / 8));
  }
  load_part(e, target, at, count, bits);
  e.op(instruction, target, narrowed(target, whole));
}

namespace fp32_rows {

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  load_part(e, target, at, count, 32);
}
void store(Emitter& e, const Mem& at, const Vec& value, int count, Narrowing /*narrowing*/) {
  store_part(e, at, value, count, 32);
}
void load_broadcast(Emitter& e, const Vec& target, const Mem& at) {
  e.op(kIdVbroadcastss, target, sized(at, 4));
}

}  // namespace fp32_rows

namespace fp16_rows {

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  widen(e, kIdVcvtph2ps, target, at, count, 16);
}
void store(Emitter& e, const Mem& at, const Vec& value, int count, Narrowing /*narrowing*/) {
  constexpr int to_nearest = 0;  // whatever the floating-point mode
  // Through a register: converting straight into memory is slower.
  const HeldVec halves = e.vec();
  e.op(kIdVcvtps2ph, narrowed(halves, e.lanes() * 2), value, to_nearest);
  store_part(e, at, halves, count, 16);
}
void load_broadcast(Emitter& e, const Vec& target, const Mem& at) {
  e.op(kIdVpbroadcastw, target, sized(at, 2));
  e.op(kIdVcvtph2ps, target, narrowed(target, e.lanes() * 2));
}

}  // namespace fp16_rows

namespace bf16_rows {

// The result is in the high half of each lane. vcvtneps2bf16 would flush subnormals.
HeldVec rounded(Emitter& e, const Vec& value, Narrowing narrowing) {
  if (narrowing == Narrowing::high_half) return HeldVec(value);
  HeldVec result = e.vec();
  if (e.avx512()) {
    const HeldVec last_kept = e.splat(0x10000);
    e.op(kIdVptestmd, x86::k3, value, last_kept);
    e.op(kIdVpaddd, result, value, e.splat(0x7fff));
    e.where(x86::k3).op(kIdVpaddd, result, value, e.splat(0x8000));
  } else {
    e.op(kIdVpslld, result, value, 15);
    e.op(kIdVpsrld, result, result, 31);
    e.op(kIdVpaddd, result, result, value);
    e.op(kIdVpaddd, result, result, e.splat(0x7fff));
  }
  if (narrowing == Narrowing::nearest) keep_nan(e, result, value, result);
  return result;
}

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  if (!e.avx512()) {
    widen(e, kIdVpmovzxwd, target, at, count, 16);
    return e.op(kIdVpslld, target, target, 16);
  }
  LaneBytes picks{};  // half lanes from 16 on are zero after the load
  for (int half = 0; half < 32; ++half) picks[half] = half % 2 == 0 ? 16 : half / 2;
  load_part(e, target, at, count, 16);
  e.op(kIdVpermw, target, e.half_lane_bytes(picks), target);
}

void store(Emitter& e, const Mem& at, const Vec& value, int count, Narrowing narrowing) {
  HeldVec halves = rounded(e, value, narrowing);
  const Vec result = halves;
  if (!halves.owned()) halves = e.vec();
  if (e.avx512()) {
    LaneBytes picks{};
    for (int half = 0; half < 16; ++half) picks[half] = 2 * half + 1;
    e.op(kIdVpermw, halves, e.half_lane_bytes(picks), result);
  } else {
    e.op(kIdVpsrld, halves, result, 16);
    pack_lanes(e, halves, 16);
  }
  store_part(e, at, halves, count, 16);
}

void load_pair(Emitter& e, const Vec& even, const Vec& odd, const Mem& at) {
  e.op(kIdVmovups, odd, at);
  e.op(kIdVpslld, even, odd, 16);
  e.op(kIdVandps, odd, odd, e.splat(0xffff0000));
}

void store_pair(Emitter& e, const Mem& at, const Vec& even, const Vec& odd, Narrowing narrowing) {
  const HeldVec low = e.vec();
  e.op(kIdVpsrld, low, rounded(e, even, narrowing), 16);
  const HeldVec high = rounded(e, odd, narrowing);
  if (e.avx512()) {
    e.op(kIdVpternlogd, low, high, e.splat(0xffff0000), 0xf8);  // low | (high & mask)
  } else {
    e.op(kIdVpblendw, low, low, high, 0xaa);
  }
  e.op(kIdVmovups, at, low);
}

void load_broadcast(Emitter& e, const Vec& target, const Mem& at) {
  e.op(kIdVpbroadcastw, target, sized(at, 2));
  e.op(kIdVpslld, target, target, 16);
}

int mixed_column(int lane) { return lane / 4 % 2 * 8 + lane / 8 * 4 + lane % 4; }

void load_mixed(Emitter& e, const Vec& target, const Mem& at) {
  LaneBytes picks{};
  for (int lane = 0; lane < e.lanes(); ++lane)
    picks[lane] = e.avx512() ? mixed_column(lane) % 8 : lane;
  e.op(e.avx512() ? kIdVbroadcasti64x4 : kIdVbroadcasti128, target, sized(at, e.lanes() * 2));
  e.op(kIdVpshufb, target, target, e.half_picks(picks));
}

}  // namespace bf16_rows

// Rounds to whole codes and packs them: first one to a byte, then neighbours into each other.
template <int bits>
void store_codes(Emitter& e, const Mem& at, const Vec& value, int count, Narrowing /*narrowing*/) {
  const HeldVec codes = e.vec();
  e.op(kIdVcvtps2dq, codes, value);
  pack_lanes(e, codes, 8);
  for (int filled = bits; filled < 8; filled *= 2) {
    const std::uint32_t factors = 1 | 1 << (8 + filled);
    e.op(kIdVpmaddubsw, xmm(codes), xmm(codes), xmm(e.splat(factors | factors << 16)));
    e.op(kIdVpackuswb, xmm(codes), xmm(codes), xmm(codes));
  }
  store_part(e, at, codes, count, bits);
}

// Turns the low `bits` of each lane into a float. A permutation ignores the other bits for free.
void low_bits_to_float(Emitter& e, const Vec& target, const Vec& source, int bits) {
  if (bits == 2) return e.op(kIdVpermilps, target, e.float_ramp(4), source);
  if (e.avx512()) return e.op(kIdVpermps, target, source, e.float_ramp(16));
  e.op(kIdVandps, target, source, e.splat(0xf));
  e.op(kIdVcvtdq2ps, target, target);
}

// Up to 32 bits of codes: every lane gets them all, and shifts its own to the bottom.
void load_word_of_codes(Emitter& e, const Vec& target, const Mem& at, int count, int bits) {
  const int bytes = count * bits / 8;
  if (bytes == 3) {
    load_part(e, target, at, count, bits);
    e.op(kIdVpbroadcastd, target, xmm(target));
  } else {
    constexpr std::array<Instruction, 3> spread{kIdVpbroadcastb, kIdVpbroadcastw, kIdVpbroadcastd};
    e.op(spread[bytes / 2], target, sized(at, bytes));
  }
  e.op(kIdVpsrlvd, target, target, e.ramp(bits));
  low_bits_to_float(e, target, target, bits);
}

namespace int8_rows {

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  widen(e, kIdVpmovzxbd, target, at, count, 8);
  e.op(kIdVcvtdq2ps, target, target);
}

}  // namespace int8_rows

namespace int4_rows {

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  if (count <= 8) return load_word_of_codes(e, target, at, count, 4);
  // Each byte gets two lanes, and its high code is copied to the bottom of the second.
  const HeldVec high = e.vec();
  load_part(e, target, at, count, 4);
  e.op(kIdVpmovzxbq, target, xmm(target));
  e.op(kIdVpsllq, high, target, 28);
  e.op(kIdVorps, target, target, high);
  low_bits_to_float(e, target, target, 4);
}

void load_pair(Emitter& e, const Vec& even, const Vec& odd, const Mem& at) {
  e.op(kIdVpmovzxbd, odd, sized(at, e.lanes()));
  low_bits_to_float(e, even, odd, 4);
  e.op(kIdVpsrld, odd, odd, 4);
  e.op(kIdVcvtdq2ps, odd, odd);
}

int mixed_column(int lane) { return lane % 2 * 8 + lane / 2; }

void load_mixed(Emitter& e, const Vec& target, const Mem& at) {
  if (!e.avx512()) return load(e, target, at, e.lanes());
  LaneBytes shifts{};
  for (int lane = 0; lane < e.lanes(); ++lane) shifts[lane] = mixed_column(lane) % 8 * 4;
  e.op(kIdVpbroadcastq, target, sized(at, 8));
  e.op(kIdVpsrlvd, target, target, e.lane_bytes(shifts));
  low_bits_to_float(e, target, target, 4);
}

}  // namespace int4_rows

namespace int2_rows {

void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  load_word_of_codes(e, target, at, count, 2);
}

}  // namespace int2_rows

// Each byte becomes an fp16, in a register half as wide as the result.
namespace fp8_rows {

Vec halves_of(const Emitter& e, const Vec& vec) { return narrowed(vec, e.lanes() * 2); }
HeldVec splat_halves(Emitter& e, std::uint32_t bits) { return e.splat(bits << 16 | bits); }

// Takes 4 bits of exponent as the signed byte times 128, so bit 14 repeats the sign. That bit must
// be clear, except in a NaN: adding 128 carries into it from the last code alone.
template <Format format>
void halves_to_floats(Emitter& e, const Vec& target) {
  const Vec halves = halves_of(e, target);
  if constexpr (layout(format).fp8.last_code_is_nan) {
    const HeldVec held = e.vec();
    const Vec carried = halves_of(e, held);
    e.op(kIdVpaddw, carried, halves, halves_of(e, splat_halves(e, 0x0080)));
    const HeldVec bit = splat_halves(e, 0x4000);
    if (e.avx512()) {
      e.op(kIdVpternlogd, halves, carried, halves_of(e, bit), 0x78);  // halves ^ (carried & bit)
    } else {
      e.op(kIdVandps, carried, carried, halves_of(e, bit));
      e.op(kIdVxorps, halves, halves, carried);
    }
  } else if constexpr (layout(format).fp8.fraction_bits == 3) {
    e.op(kIdVandps, halves, halves, halves_of(e, splat_halves(e, 0xbfff)));
  }
  e.op(kIdVcvtph2ps, target, halves);
}

template <Format format>
void load(Emitter& e, const Vec& target, const Mem& at, int count) {
  const Vec halves = halves_of(e, target);
  if (count == e.lanes()) {
    e.op(kIdVpmovsxbw, halves, sized(at, count));
  } else {
    load_part(e, target, at, count, 8);
    e.op(kIdVpmovsxbw, halves, xmm(target));
  }
  e.op(kIdVpsllw, halves, halves, 10 - layout(format).fp8.fraction_bits);
  halves_to_floats<format>(e, target);
}

template <Format format>
void load_pair(Emitter& e, const Vec& even, const Vec& odd, const Mem& at) {
  const Vec low = halves_of(e, even);
  const Vec high = halves_of(e, odd);
  e.op(kIdVmovups, high, sized(at, e.lanes() * 2));
  if constexpr (layout(format).fp8.fraction_bits == 2) {
    e.op(kIdVpsllw, low, high, 8);
    e.op(kIdVandps, high, high, halves_of(e, splat_halves(e, 0xff00)));
  } else {
    e.op(kIdVpmaddubsw, low, halves_of(e, splat_halves(e, 0x0080)), high);
    e.op(kIdVpmaddubsw, high, halves_of(e, splat_halves(e, 0x8000)), high);
  }
  halves_to_floats<format>(e, even);
  halves_to_floats<format>(e, odd);
}

template <Format format>
constexpr Codec codec{load<format>, store_codes<8>, load_pair<format>};

}  // namespace fp8_rows

}  // namespace

const Codec& codec(Format format) {
  static constexpr Codec fp32{.load = fp32_rows::load,
                              .store = fp32_rows::store,
                              .load_broadcast = fp32_rows::load_broadcast};
  static constexpr Codec fp16{.load = fp16_rows::load,
                              .store = fp16_rows::store,
                              .load_broadcast = fp16_rows::load_broadcast};
  static constexpr Codec bf16{bf16_rows::load,           bf16_rows::store,
                              bf16_rows::load_pair,      bf16_rows::store_pair,
                              bf16_rows::load_broadcast, bf16_rows::load_mixed,
                              bf16_rows::mixed_column};
  static constexpr Codec int8{int8_rows::load, store_codes<8>};
  static constexpr Codec int4{.load = int4_rows::load,
                              .store = store_codes<4>,
                              .load_pair = int4_rows::load_pair,
                              .load_mixed = int4_rows::load_mixed,
                              .mixed_column = int4_rows::mixed_column};
  static constexpr Codec int2{int2_rows::load, store_codes<2>};
  // clang-format off
  switch (format) {
    case Format::fp32: return fp32;
    case Format::bf16: return bf16;
    case Format::fp16: return fp16;
    case Format::int8: case Format::int8_tbe: return int8;
    case Format::int4: case Format::int4_tbe: return int4;
    case Format::int2: case Format::int2_tbe: return int2;
    case Format::fp8_e4m3: return fp8_rows::codec<Format::fp8_e4m3>;
    case Format::fp8_e5m2: return fp8_rows::codec<Format::fp8_e5m2>;
    case Format::fp8_tbe: return fp8_rows::codec<Format::fp8_tbe>;
    case Format::fp64: break;  // it runs on the portable kernels alone
  }
  // clang-format on
  fail(ErrorCode::internal, "%s has no codec", name(format));
}

Mem RowAddress::at(int column) const {
  const Layout& parts = layout(format);
  const auto offset = static_cast<std::int32_t>(parts.values_offset() + parts.bytes(column));
  if (!tile) return x86::ptr(row, offset);
  return x86::ptr(row, *tile, std::countr_zero(std::max(1U, parts.bits / 8U)), offset);
}

void load_broadcast(Emitter& e, Format format, const Vec& target, const Mem& at) {
  const auto broadcast = codec(format).load_broadcast;
  if (broadcast == nullptr) fail(ErrorCode::internal, "%s has no single numbers", name(format));
  broadcast(e, target, at);
}

}  // namespace bagjit::codegen
