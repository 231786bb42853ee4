#include "support/mixed_work.hpp"

#include <unistd.h>

#include <fstream>

#include "support/check.hpp"
#include "support/families.hpp"
#include "support/norm_tester.hpp"
#include "support/training.hpp"

namespace bagjit::test {

BagTester small_call(std::int64_t width) {
  return BagTester(width)
      .table({.rows = 5, .width = width, .format = Format::bf16})
      .output(Format::bf16)
      .on({Execution{}});
}

BagTester large_call(std::int64_t width) {
  return small_call(width).table({300, width, Format::bf16}).bags(1000, 24).on({on_threads(3)});
}

void check_random_operation(std::uint64_t seed, const Execution& execution) {
  const Executions executions{execution, on_threads(1, Isa::portable)};
  Random random(~seed);
  const auto tester = [&](Variety variety) {
    variety.many_tables = random.chance(0.25);
    variety.large_share = 0.02;
    return BagTester::random(seed, variety).on(executions);
  };
  switch (random.between(0, 7)) {
    case 0:
      return tester({.pruned = true, .special_values = true}).check_forward();
    case 1:
      return tester({.quantized = true, .pruned = true}).check_forward();
    case 2:
      return tester({.several_batches = true}).check_backward({.accumulate = random.chance(0.5)});
    case 3:
      return tester({.several_batches = true}).check_sparse_backward();
    case 4:
      return tester({}).check_training(random_optimizer(seed, random.pick(rules)), 1);
    case 5:
      return check_norm(NormCase::random(seed), executions);
    case 6:
      return BagTester::random_request(seed).on(executions).check_forward();
    default:
      const Family& family = families()[random.next() % families().size()];
      return family.check({random.between(1, 70), random.pick(float_formats)}, executions);
  }
}

std::int64_t resident_bytes() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  require(resident_pages > 0, "cannot read /proc/self/statm");
  return resident_pages * sysconf(_SC_PAGESIZE);
}

}  // namespace bagjit::test
