// The thread's floating-point mode: rounding, flushing and traps.
#pragma once

#include <xmmintrin.h>

namespace bagjit {

inline unsigned float_mode() { return _mm_getcsr(); }
inline void set_float_mode(unsigned mode) { _mm_setcsr(mode); }

// Kernels compute on unused lanes and on both sides of a choice, so they raise exceptions that no
// result shows. This turns the caller's traps off while it lives.
class NoFloatTraps {
 public:
  NoFloatTraps() {
    if (traps()) [[unlikely]]
      set_float_mode(saved_ | _MM_MASK_MASK);
  }
  NoFloatTraps(const NoFloatTraps&) = delete;
  ~NoFloatTraps() {
    if (traps()) [[unlikely]]
      set_float_mode(saved_);
  }

 private:
  [[nodiscard]] bool traps() const { return (saved_ & _MM_MASK_MASK) != _MM_MASK_MASK; }

  unsigned saved_ = float_mode();
};

}  // namespace bagjit
