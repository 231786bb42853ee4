// The generated code itself: its instructions, and its calling convention.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "formulas/formulas.hpp"
#include "kernels/audit.hpp"
#include "kernels/checking_caller.hpp"
#include "support/examples.hpp"
#include "support/families.hpp"
#include "support/fresh_process.hpp"
#include "support/mixed_work.hpp"
#include "x86/generate.hpp"

namespace bagjit::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

// The streams that each kind of kernel may write, by the start of its name. Longer names come
// first.
const std::vector<std::pair<std::string, std::vector<int>>> declared_outputs{
    {"pool_dot", {scores_stream}},
    {"pool", {pool_formula::output}},
    {"convert", {convert_formula::output}},
    {"quantize", {quantize_formula::codes, quantize_formula::scale, quantize_formula::bias}},
    {"train",
     {train_formula::weight, train_formula::first_moment, train_formula::second_moment,
      train_formula::low_halves}},
    {"norm_backward", {norm_formula::output, norm_formula::grad_weight, norm_formula::grad_bias}},
    {"norm", {norm_formula::output}}};

// Returns the kind of the kernel.
std::string check_dumped(const std::filesystem::path& path, Isa isa) {
  const std::string kernel = path.stem();
  const auto declared = std::ranges::find_if(declared_outputs, [&](const auto& kind) {
    return kernel.starts_with(text(name(isa), "_", kind.first, "_"));
  });
  require(declared != declared_outputs.end(), kernel, " has no declared outputs");
  std::vector<std::size_t> outputs;
  for (const int stream : declared->second) outputs.push_back(stream_pointer(stream));
  if (declared->first == "pool") outputs.push_back(offsetof(KernelArgs, output));
  if (kernel.find("_max_") != std::string::npos) outputs.push_back(offsetof(KernelArgs, winners));

  Bytes code(std::filesystem::file_size(path));
  std::ifstream(path, std::ios::binary)
      .read(reinterpret_cast<char*>(code.data()), std::ssize(code));
  require(std::ranges::equal(std::span(code).first(4), Bytes{0xf3, 0x0f, 0x1e, 0xfa}), kernel,
          " does not begin with endbr64");
  const Audit result = audit(code, isa, outputs);
  if (!result.faults.empty()) throw Mismatch(text(kernel, ": ", result.faults[0]));
  require(result.stores > 0, kernel, " stores nothing");
  require(std::filesystem::file_size(path.parent_path() / (kernel + ".txt")) > 0, "no listing");
  return declared->first;
}

void run_every_family(Isa isa) {
  for (const int distance : {0, 8}) {
    const Execution execution{.threads = 1, .isa = isa, .prefetch = Prefetch{distance}};
    for (const Family& family : families()) {
      for (const Variant& variant : usual_variants) family.check(variant, {execution});
    }
  }
  for (int seed = 0; seed < case_count(100); ++seed)
    check_random_operation(seed, on_threads(1, isa));
}

class Kernels : public testing::TestWithParam<Isa> {
 protected:
  void SetUp() override {
    // Not supports(): the audit must set BAGJIT_DUMP before the library reads its environment.
    const bool host_has_it = GetParam() == Isa::avx2 ? __builtin_cpu_supports("avx2")
                                                     : __builtin_cpu_supports("avx512bw");
    if (!host_has_it) GTEST_SKIP() << "the host lacks " << name(GetParam());
  }
};

TEST_P(Kernels, OfEveryFamilyStoreOnlyToTheirOutputs) {
  const Isa isa = GetParam();
  in_fresh_process(
      [isa] {
        std::string directory = testing::TempDir() + "bagjit-dump-XXXXXX";
        require(mkdtemp(directory.data()) != nullptr, "cannot make ", directory);
        setenv("BAGJIT_DUMP", directory.c_str(), 1);
        run_every_family(isa);
        std::map<std::string, int> kinds;
        std::string names;
        for (const auto& file : std::filesystem::directory_iterator(directory)) {
          names += file.path().filename();
          if (file.path().extension() == ".bin") ++kinds[check_dumped(file.path(), isa)];
        }
        std::filesystem::remove_all(directory);
        for (const auto& [kind, count] : kinds) std::printf("%d %s kernels\n", count, kind.c_str());
        require(kinds.size() == declared_outputs.size(), "a kind of kernel was never dumped");
        for (const char* shape : {"_dealt_sum_", "_dealt_max_", "_lone_"})
          require(names.find(shape) != std::string::npos, "no kernel is named ", shape);
      },
      {{"BAGJIT_ISA", name(isa)}});
}

TEST_P(Kernels, OfEveryFamilyKeepTheCallingConventionAtEveryExit) {
  if (!supports(GetParam())) GTEST_SKIP() << "BAGJIT_ISA rules out " << name(GetParam());
  const std::array before = checked_exits();
  run_every_family(GetParam());
  const Ints indices{0, 5};
  const Ints offsets{0, 2, 1, 2};
  for (const std::int64_t width : {7, 547}) {
    const Array table = uniform_rows(Format::bf16, {1}, width);
    for (const Pooling pooling : poolings) {
      const auto check = [&](ErrorCode code, const char* phrase, std::int64_t rows, Bags bags) {
        const Array output(Format::bf16, rows, width);
        check_refused(code, {phrase}, [&] {
          forward(table.matrix(), {indices, bags, pooling}, output.matrix(), {},
                  {.isa = GetParam()});
        });
      };
      check(ErrorCode::bad_index, "indices[1]", 2, Bags::fixed(2, 1));
      if (pooling == Pooling::none) continue;
      check(ErrorCode::invalid_argument, "offsets[2]", 3, Bags::offsets(offsets));
    }
  }
  for (const std::int64_t status : {kernel_done, kernel_skipped, kernel_stopped}) {
    EXPECT_GT(checked_exits()[status], before[status]) << "status " << status;
  }
}

INSTANTIATE_TEST_SUITE_P(Generated, Kernels, testing::Values(Isa::avx2, Isa::avx512),
                         [](const auto& info) { return name(info.param); });

// The generator needs no AVX-512 to write it.
TEST(Listing, ALoneRowOfTwoVectorsTakesAtMost41InstructionsOfRowwiseAdagrad) {
  KernelKey key{
      .width = 32,
      .isa = Isa::avx512,
      .formula = FormulaKind::train,
      .variant = static_cast<std::uint8_t>(Rule::rowwise_adagrad),
      .gather = {.reduce = Reduce::sum, .indices = Integer::address, .bags = BagShape::lone},
      .stream_prefetch = {.distance = 16}};
  key.streams[train_formula::weight] =
      key.streams[train_formula::second_moment] = {Format::fp32, Integer::uint32, true, true};
  const std::string listing = codegen::generate(key, make_formula(key), {}, true).listing;
  // From the loop's start to its jump back, with the work that only a bag's first row does.
  std::istringstream loop(listing.substr(listing.find("align")));
  std::string line;
  std::getline(loop, line);
  int instructions = 1;
  while (std::getline(loop, line) && line.find("jl ") == std::string::npos)
    instructions += line.ends_with(':') ? 0 : 1;
  std::printf("%d instructions\n", instructions);
  EXPECT_GT(instructions, 20) << listing;
  EXPECT_LE(instructions, 41) << listing;
}

Bytes operator+(Bytes a, const Bytes& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

const Bytes leave{0xc5, 0xf8, 0x77, 0xc3};  // vzeroupper; ret

// mov rax, [rdi + field]
Bytes load_field(std::size_t field) {
  return {0x48, 0x8b, 0x87, static_cast<std::uint8_t>(field), static_cast<std::uint8_t>(field >> 8),
          0,    0};
}

TEST(Audit, FindsEachKindOfFault) {
  const auto fault_in = [](const Bytes& code) {
    const Audit result = audit(code, Isa::avx2, {stream_pointer(0)});
    return result.faults.empty() ? "" : result.faults[0].substr(0, result.faults[0].find(':'));
  };
  const Bytes output = load_field(stream_pointer(0));
  const Bytes offsets = load_field(offsetof(KernelArgs, offsets));
  const Bytes store{0x89, 0x08};  // mov [rax], ecx
  const Bytes maybe_skip_7{0x74, 0x07};
  EXPECT_EQ(fault_in(output + store + leave), "");
  EXPECT_EQ(fault_in(offsets + store + leave), "a store to no declared output");
  EXPECT_EQ(fault_in(load_field(stream_pointer(1)) + store + leave),
            "a store to no declared output");
  EXPECT_EQ(fault_in(offsets + maybe_skip_7 + output + store + leave),
            "a store to no declared output");
  EXPECT_EQ(fault_in(Bytes{0x89, 0x0f} + leave), "a store to no declared output");  // to [rdi]
  EXPECT_EQ(fault_in(Bytes{0x89, 0x4c, 0x24, 0xf8} + leave), "a stack operand");    // to [rsp - 8]
  EXPECT_EQ(fault_in(Bytes{0x51} + leave), "a stack operand");                      // push rcx
  EXPECT_EQ(fault_in(Bytes{0x8b, 0x0d, 0, 0, 0, 0} + leave), "a pool operand");     // from [rip]
  EXPECT_EQ(fault_in(Bytes{0xb8, 0, 0x10, 0, 0, 0x8b, 0x08} + leave), "a pool operand");  // [4096]
  EXPECT_EQ(fault_in(Bytes{0x62, 0xf1, 0x7d, 0x28, 0xdb, 0xc0} + leave), "AVX-512 in AVX2 code");
  EXPECT_EQ(fault_in(Bytes{0x0f, 0x57, 0xc0} + leave), "legacy SSE");  // xorps
  EXPECT_EQ(fault_in({0xc3}), "an exit without vzeroupper");
  EXPECT_EQ(fault_in({0xff, 0xe0}), "control leaves the kernel");
}

TEST(CheckingCaller, FindsEachKindOfFault) {
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "the host lacks avx2";
  const auto faults_in = [](const Bytes& code) {
    const Buffer page = Buffer::of(code, Placement::after_guard);
    require(mprotect(page.data(), page.size(), PROT_READ | PROT_EXEC) == 0, "mprotect failed");
    const unsigned flush_to_zero = 0x9f80;
    return call_checked(reinterpret_cast<const KernelArgs*>(&flush_to_zero),
                        reinterpret_cast<KernelEntry>(page.data()))
        .faults;
  };
  EXPECT_EQ(faults_in(leave), "");
  EXPECT_EQ(faults_in({0xc3}), "no vzeroupper; ");
  EXPECT_EQ(faults_in(Bytes{0x31, 0xdb} + leave), "rbx changed; ");
  EXPECT_EQ(faults_in(Bytes{0x49, 0xff, 0xc7} + leave), "r15 changed; ");
  EXPECT_EQ(faults_in(Bytes{0x0f, 0xae, 0x17} + leave), "MXCSR changed; ");  // ldmxcsr [rdi]
  EXPECT_EQ(faults_in(Bytes{0xfd} + leave), "the direction flag is set; ");
}

}  // namespace
}  // namespace bagjit::test
