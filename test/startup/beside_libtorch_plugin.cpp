// The library inside a shared object, as a server would load it.
#include "bagjit/runtime.hpp"
#include "support/mixed_work.hpp"

extern "C" const char* checked_isa() {
  bagjit::test::small_call(37).check_forward();
  return bagjit::name(bagjit::default_isa());
}

extern "C" const char* cpu_name() { return bagjit::cpu_name(); }
