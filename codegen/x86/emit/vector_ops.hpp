// The vector operations that take more than one instruction, or differ between instruction sets.
// A target may be one of its operands.
#pragma once

#include <cstdint>

#include "x86/emit/emitter.hpp"

namespace bagjit::codegen {

void copy(Emitter& e, const Vec& target, const Vec& source);
void zero(Emitter& e, const Vec& target);
// target = a * b + c, rounded once.
void multiply_add(Emitter& e, const Vec& target, const Vec& a, const Vec& b, const Vec& c,
                  bool one_lane = false);

// The lanes where a comparison holds. AVX-512 keeps them in a mask register, so only one
// Condition may be alive at a time.
class Condition {
 public:
  enum Test { less = 0x11, ordered = 0x07, not_less_equal = 0x16, same_bits };

  Condition(Emitter& e, Test test, const Vec& a, const Vec& b);
  void also(Test test, const Vec& a, const Vec& b);

  void select(const Vec& target, const Vec& then, const Vec& otherwise);
  void keep_or_zero(const Vec& target, const Vec& value);

 private:
  Emitter& e_;
  HeldVec lanes_;
};

// target = value, but a quiet NaN wherever `probe` is any NaN.
void keep_nan(Emitter& e, const Vec& target, const Vec& probe, const Vec& value);

// `count` elements of `bits` each, in the low bytes of a register; nothing past them is touched.
// A load zeroes the rest. A store may overwrite nothing but memory.
void load_part(Emitter& e, const Vec& target, const Mem& at, int count, int bits);
void store_part(Emitter& e, const Mem& at, const Vec& source, int count, int bits);

// total = instruction(total, b), or total += a * b for a multiply-add, in the first `count` lanes.
void accumulate(Emitter& e, Instruction instruction, const Vec& total, const Vec& a, const Vec& b,
                int count);
// Folds a vector's halves together until one value is left, in the low lane.
void fold(Emitter& e, Instruction instruction, const Vec& total);
// The sums that `fold` gives for each of four vectors, in the first lanes of `a`. It overwrites
// all. On AVX-512, `places` may tell where each lane of theirs has been moved to.
void sum_four(Emitter& e, const Vec& a, const Vec& b, const Vec& c, const Vec& d,
              const LaneBytes* places);

// From the even and the odd columns of two vectors' worth of a row, to its first and second half.
void interleave(Emitter& e, const Vec& even, const Vec& odd);
// Packs the low 16 or 8 bits of each lane, which must be all that is set, into the low bytes.
void pack_lanes(Emitter& e, const Vec& lanes, int bits);

}  // namespace bagjit::codegen
