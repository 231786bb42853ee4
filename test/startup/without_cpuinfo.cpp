// Stands in for a cpuinfo whose initializer fails.
#include <cstdlib>
#include <string_view>

#include "support/check.hpp"
#include "support/families.hpp"
#include "support/mixed_work.hpp"

namespace {
bool asked = false;
}

extern "C" bool cpuinfo_initialize() {
  asked = true;
  return false;
}

// The real ones abort too, unless the initializer has succeeded.
extern "C" void cpuinfo_get_l1d_cache() { std::abort(); }
extern "C" void cpuinfo_get_l2_cache() { std::abort(); }
extern "C" void cpuinfo_get_l3_cache() { std::abort(); }
extern "C" void cpuinfo_get_package() { std::abort(); }

int main() {
  using namespace bagjit::test;
  for (const Family& family : families()) family.check({}, every_isa());
  large_call(64).check_forward();
  require(asked, "the library did not call this program's cpuinfo_initialize");
  require(bagjit::cpu_name() == std::string_view("unknown"), "the CPU has a name");
  require(!__builtin_cpu_supports("avx2") || bagjit::test::supported_isas().size() > 1 ||
              std::getenv("BAGJIT_ISA") != nullptr,
          "the library gave up on generated code");
}
