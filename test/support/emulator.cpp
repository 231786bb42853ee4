#include "support/emulator.hpp"

#include <immintrin.h>

#include <cstdio>

namespace bagjit::test {
namespace {

[[gnu::target("f16c")]] bool rounds_a_tie_to_odd() {
  const volatile float tie = 1 + 0x1p-11F;  // volatile, so that the processor converts it
  const __m128i halves = _mm_cvtps_ph(_mm_set_ss(tie), _MM_FROUND_TO_NEAREST_INT);
  return _mm_cvtsi128_si32(halves) % 2 == 1;
}

}  // namespace

bool host_misrounds_fp16_ties() {
  static const bool misrounds = [] {
    if (!__builtin_cpu_supports("avx2") || !rounds_a_tie_to_odd()) return false;
    std::puts("This processor rounds fp16 ties away from zero, so such results are accepted.");
    return true;
  }();
  return misrounds;
}

}  // namespace bagjit::test
