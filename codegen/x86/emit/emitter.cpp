#include "x86/emit/emitter.hpp"

#include <bit>

namespace bagjit::codegen {
namespace {

bool is_zero(const Constant& constant) {
  return constant.kind == Constant::Kind::splat && constant.words[0] == 0;
}

constexpr std::array<std::uint32_t, 6> callee_saved{3, 5, 12, 13, 14, 15};
constexpr std::uint64_t usable_gps = 0xffff & ~(1U << 4 | 1U << 7);  // not rsp, nor rdi

}  // namespace

Mem argument(std::size_t offset, int bytes) {
  return x86::ptr(x86::rdi, static_cast<std::int32_t>(offset), bytes);
}

Emitter::Emitter(Isa isa, int width, const Tuning& tuning, Mode mode)
    : Assembly(mode),
      isa_(isa),
      tail_(width % lanes(isa)),
      tuning_(tuning),
      general_(usable_gps),
      vectors_(mode == Mode::rehearse ? ~std::uint64_t{0}
                                      : (std::uint64_t{1} << vector_registers(isa)) - 1) {}

HeldGp Emitter::gp(const Operand& value) {
  HeldGp held = gp();
  op(kIdMov, held, value);
  return held;
}

void Emitter::enter(std::span<const ConstantUse> pinned) {
  op(kIdEndbr64);  // for processes that enforce indirect branch tracking
  for (const std::uint32_t id : callee_saved) op(kIdPush, x86::gpq(id));
  if (avx512() && tail_ != 0) {
    const HeldGp bits = gp(Imm((1 << tail_) - 1));
    op(kIdKmovw, tail_mask(), low32(bits));
  }
  for (const ConstantUse& use : pinned) pinned_.emplace_back(use.constant, build(use.constant));
}

void Emitter::leave() {
  op(kIdVzeroupper);
  for (auto id = callee_saved.rbegin(); id != callee_saved.rend(); ++id) op(kIdPop, x86::gpq(*id));
  op(kIdRet);
}

HeldVec Emitter::float_argument(std::size_t offset) {
  return constant({Constant::Kind::argument, {static_cast<std::uint32_t>(offset)}});
}

HeldVec Emitter::ramp(int step) {
  LaneBytes bytes{};
  for (int lane = 0; lane < lanes(); ++lane) bytes[lane] = lane * step;
  return lane_bytes(bytes);
}

HeldVec Emitter::float_ramp(int period) {
  LaneBytes bytes{};
  for (int lane = 0; lane < lanes(); ++lane) bytes[lane] = lane % period;
  return constant({Constant::Kind::float_lanes, std::bit_cast<decltype(Constant::words)>(bytes)});
}

HeldVec Emitter::lane_bytes(const LaneBytes& bytes) {
  return constant({Constant::Kind::lanes, std::bit_cast<decltype(Constant::words)>(bytes)});
}

HeldVec Emitter::half_lane_bytes(const LaneBytes& bytes) {
  return constant({Constant::Kind::half_lanes, std::bit_cast<decltype(Constant::words)>(bytes)});
}

HeldVec Emitter::half_picks(const LaneBytes& bytes) {
  return constant({Constant::Kind::half_picks, std::bit_cast<decltype(Constant::words)>(bytes)});
}

void Emitter::broadcast(const Vec& target, const Gp& value) {
  if (avx512()) return op(kIdVpbroadcastd, target, low32(value));
  op(kIdVmovd, xmm(target), low32(value));
  op(kIdVpbroadcastd, target, xmm(target));
}

HeldVec Emitter::constant(const Constant& wanted) {
  auto use = std::find_if(used_.begin(), used_.end(),
                          [&](const ConstantUse& each) { return each.constant == wanted; });
  if (use == used_.end()) use = used_.insert(use, {wanted});
  ++use->uses;
  use->hot |= hot_;
  for (const auto& [pinned, vec] : pinned_) {
    if (pinned == wanted) return HeldVec(static_cast<const Vec&>(vec));
  }
  return build(wanted);
}

HeldVec Emitter::build(const Constant& wanted) {
  HeldVec result = vec();
  if (wanted.kind == Constant::Kind::argument) {
    op(kIdVbroadcastss, result, argument(wanted.words[0], 4));
    return result;
  }
  if (is_zero(wanted)) {
    op(kIdVxorps, xmm(result), xmm(result), xmm(result));
    return result;
  }
  const auto insert = [&](const Vec& target, int first, int count) {
    const Vec low = xmm(target);
    op(kIdVxorps, low, low, low);  // or vpinsrd would wait for the register's last value
    const HeldGp word = gp();
    for (int n = 0; n < count; ++n) {
      op(kIdMov, low32(word), wanted.words[first + n]);
      op(kIdVpinsrd, low, low, low32(word), n);
    }
  };
  if (wanted.kind == Constant::Kind::splat) {
    insert(result, 0, 1);
    op(kIdVpbroadcastd, result, xmm(result));
  } else if (wanted.kind == Constant::Kind::half_lanes) {
    const HeldVec high = vec();
    insert(result, 0, 4);
    insert(high, 4, 4);
    op(kIdVinserti32x4, narrowed(result, 32), narrowed(result, 32), xmm(high), 1);
    op(kIdVpmovzxbw, result, narrowed(result, 32));
  } else {
    insert(result, 0, lanes() / 4);
    op(kIdVpmovzxbd, result, xmm(result));
    if (wanted.kind == Constant::Kind::float_lanes) op(kIdVcvtdq2ps, result, result);
    if (wanted.kind == Constant::Kind::half_picks) {  // the bytes 0x80, 0x80, 2 n and 2 n + 1
      op(kIdVpmulld, result, result, build({Constant::Kind::splat, {0x02020000}}));
      op(kIdVpaddd, result, result, build({Constant::Kind::splat, {0x01008080}}));
    }
  }
  return result;
}

std::vector<ConstantUse> Emitter::constants() const {
  // A zero or an argument costs one instruction to make again; the others cost four or more.
  const auto merit = [](const ConstantUse& use) {
    const bool cheap = is_zero(use.constant) || use.constant.kind == Constant::Kind::argument;
    return std::pair(use.hot, use.uses * (cheap ? 1 : 4));
  };
  std::vector<ConstantUse> ranked = used_;
  std::sort(ranked.begin(), ranked.end(),
            [&](const ConstantUse& a, const ConstantUse& b) { return merit(a) > merit(b); });
  return ranked;
}

void Emitter::load_integer(const Gp& target, Integer type, const Gp& array, const Gp& position,
                           int ahead) {
  const int shift = size_shift(type);
  const Mem element = x86::ptr(array, position, shift, ahead << shift, 1 << shift);
  switch (type) {
    case Integer::int16:
      return op(kIdMovsx, target, element);
    case Integer::int32:
      return op(kIdMovsxd, target, element);
    case Integer::uint32:
      return op(kIdMov, low32(target), element);
    case Integer::int64:
    case Integer::address:
      return op(kIdMov, target, element);
    case Integer::absent:
      return op(kIdLea, target, x86::ptr(position, ahead));
  }
}

}  // namespace bagjit::codegen
