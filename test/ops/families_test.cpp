// A subset that meets every kind of kernel, and is quick enough for an emulated CPU.
#include "support/families.hpp"

#include <gtest/gtest.h>

#include "bagjit/runtime.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

class EveryFamily : public testing::TestWithParam<Isa> {};

TEST_P(EveryFamily, MatchesTheModelAndThePortableKernels) {
  if (!supports(GetParam())) GTEST_SKIP() << name(GetParam()) << " is not supported here";
  const Executions executions{on_threads(1, Isa::portable), on_threads(1, GetParam())};
  for (const Family& family : families()) {
    for (const Variant& variant : usual_variants) {
      EXPECT_NO_THROW(family.check(variant, executions)) << family.name;
    }
  }
  EXPECT_EQ(cache_stats().fallbacks, 0);
}

INSTANTIATE_TEST_SUITE_P(Generated, EveryFamily, testing::Values(Isa::avx2, Isa::avx512),
                         [](const auto& info) { return name(info.param); });

}  // namespace
}  // namespace bagjit::test
