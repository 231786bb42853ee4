// What the operating system does to a process: fork, refusing code memory, and the environment.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "refused_calls.hpp"
#include "support/examples.hpp"
#include "support/families.hpp"
#include "support/fresh_process.hpp"
#include "support/mixed_work.hpp"

namespace bagjit::test {
namespace {

// From here on, this process gets `error` when it maps or protects with all of `protection`.
void refuse_mappings(std::uint32_t protection, std::uint32_t error) {
  for (const auto call : {SYS_mmap, SYS_mprotect}) refuse_call(call, error, protection);
}

class CodeMemory : public testing::Test {
 protected:
  void SetUp() override {
    if (default_isa() == Isa::portable) GTEST_SKIP() << "no kernel is generated here";
  }
};

TEST_F(CodeMemory, RefusedFromTheStartFallsBackAndSaysWhy) {
  in_fresh_process(
      [] {
        refuse_mappings(PROT_EXEC, EACCES);
        for (const Family& family : families()) family.check({}, every_isa());
        require(cache_stats().fallbacks > 0, "no fallback was counted");
      },
      {{"BAGJIT_VERBOSE", "1"}}, "executable memory");
}

TEST_F(CodeMemory, RefusedLaterGivesTheSameBits) {
  in_fresh_process([] {
    const Workload work(large_call(37).weights(Format::fp32).output(Format::fp32).spec());
    const auto pooled = [&] {
      const Array output(Format::fp32, work.spec.bags, 37);
      forward(work.tables, work.batches[0].lookups, output.matrix(), {}, on_threads(3));
      return output;
    };
    const Array generated = pooled();
    refuse_mappings(PROT_EXEC, EPERM);
    pooled().check_same_bits(generated);
    require(cache_stats().fallbacks == 0, "an existing kernel was dropped");
    small_call(38).check_forward(Routes::one_call);
    require(cache_stats().fallbacks == 1, "a new kernel did not fall back");
    pooled().check_same_bits(generated);
    set_cache_limit(0);
    pooled().check_same_bits(generated);
  });
}

TEST_F(CodeMemory, IsNeverWritableAndExecutableAtOnce) {
  in_fresh_process([] {
    refuse_mappings(PROT_WRITE | PROT_EXEC, EACCES);
    for (int width = 1; width <= 20; ++width) small_call(width).check_forward();
    require(cache_stats().fallbacks == 0, "writable and executable memory was asked for");
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      require(line.find("xs ") == std::string::npos, "code is in a shared mapping: ", line);
    }
  });
}

TEST(Fork, AfterAParallelCallBothSidesUseNewWidths) {
  if (thread_sanitized) GTEST_SKIP() << "ThreadSanitizer allows no threads after such a fork";
  large_call(32).check_forward();
  const auto use_widths = [](int first) {
    for (int width = first; width < first + 20; ++width) small_call(width).check_forward();
    large_call(first).check_forward();
    large_call(first).check_backward();
    large_call(32).check_forward();
  };
  check_forked([&] { check_forked([&] { use_widths(33); }, [&] { use_widths(53); }); },
               [&] { use_widths(73); });
  use_widths(73);
}

TEST(Fork, WhileOtherThreadsGenerate) {
  if (sanitized) GTEST_SKIP() << "a sanitizer's allocator may be locked at the fork";
  const std::int64_t limit = cache_stats().limit;
  set_cache_limit(16 << 10);
  const auto generate = [](const std::stop_token& stop) {
    const Array table = uniform_rows(Format::bf16, {1}, 200);
    std::vector<float> output(200);
    const Ints indices{0};
    for (int i = 0; !stop.stop_requested(); ++i) {
      const int width = 1 + i % 200;
      forward(Matrix(table.matrix().data, Format::bf16, 1, width), {indices, Bags::fixed(1, 1)},
              {output.data(), 1, width});
      EXPECT_EQ(output[width - 1], 1);
    }
  };
  {
    const std::array threads{std::jthread(generate), std::jthread(generate)};
    for (int round = 0; round < 60; ++round) {
      check_forked([&] { small_call(300 + round).check_forward(); },
                   [&] { small_call(400 + round).check_forward(); });
    }
  }
  set_cache_limit(limit);
}

TEST(Environment, CapsTheInstructionSet) {
  in_fresh_process(
      [] {
        require(default_isa() == Isa::portable && !supports(Isa::avx2), "the cap is ignored");
        small_call(5).check_forward();
        const std::vector<float> input(4);
        std::vector<bf16> output(4);
        check_refused(ErrorCode::unsupported, {"avx512"},
                      [&] { convert(input, output, {.isa = Isa::avx512}); });
      },
      {{"BAGJIT_ISA", "portable"}, {"BAGJIT_VERBOSE", "1"}}, "portable.*BAGJIT_ISA");
}

TEST(Environment, ABadValueIsAnErrorEveryTime) {
  for (const char* variable : {"BAGJIT_ISA", "BAGJIT_PREFETCH"}) {
    in_fresh_process(
        [&] {
          const std::vector<float> input(4);
          std::vector<bf16> output(4);
          for (int attempt = 0; attempt < 2; ++attempt) {
            check_refused(ErrorCode::invalid_argument, {variable, "fastest"},
                          [&] { convert(input, output); });
          }
        },
        {{variable, "fastest"}});
  }
}

TEST(Environment, NamesKernelsForPerf) {
  if (default_isa() == Isa::portable) GTEST_SKIP() << "no kernel is generated here";
  in_fresh_process(
      [] {
        small_call(5).check_forward();
        const std::string path = text("/tmp/perf-", getpid(), ".map");
        std::uint64_t address = 0;
        std::uint64_t size = 0;
        std::string symbol;
        std::ifstream(path) >> std::hex >> address >> size >> symbol;
        std::remove(path.c_str());
        require(address > 0 && size > 0 && symbol.find(name(default_isa())) != std::string::npos,
                "the map has no line for the kernel");
      },
      {{"BAGJIT_PERF_MAP", "1"}});
}

TEST(TableMemory, IsZeroedAlignedAndMovable) {
  constexpr std::size_t bytes = (5 << 20) + 3;
  TableMemory first(bytes);
  const TableMemory memory = std::move(first);
  ASSERT_EQ(memory.bytes(), bytes);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(memory.data()) % (2 << 20), 0);
  auto* data = static_cast<char*>(memory.data());
  EXPECT_EQ(std::count(data, data + bytes, 0), bytes);
  data[bytes - 1] = 1;
  EXPECT_THROW(TableMemory{SIZE_MAX}, Error);
  check_refused(ErrorCode::out_of_memory, {text(1LL << 60, " bytes")},
                [] { TableMemory{std::size_t{1} << 60}; });
}

}  // namespace
}  // namespace bagjit::test
