// What the commands print, on generated workloads.
#include <sys/resource.h>

#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "bagjit/bagjit.hpp"
#include "harness.hpp"
#include "result_bits.hpp"

namespace bagjit::cli_test {
namespace {

using Json = nlohmann::json;

class Reports : public ProgramTest {
 protected:
  Json json(const std::string& arguments) {
    return Json::parse(succeed("bagjit-bench " + arguments + " --repeats 2 --json"));
  }
};

const std::string small = " --rows 500 --width 20 --bags 300";

std::string host_isas() {
  std::string names = "portable";
  for (const Isa isa : {Isa::avx2, Isa::avx512}) {
    if (supports(isa)) {
      names += std::string(",") + name(isa);
    } else {
      std::cout << "skipped " << name(isa) << ": the host lacks it\n";
    }
  }
  return names;
}

TEST_F(Reports, AModelUnderAMemoryLimitHasAHitRateAndTheSameResult) {
  use("test/fixtures/models/pieces.safetensors", "pieces");
  const Json whole = json("model pieces --distribution uniform");
  const Json limited = json("model pieces --distribution uniform --memory-limit 80kB --check");
  EXPECT_EQ(limited["checksum"], whole["checksum"]);
  EXPECT_EQ(limited["memory_limit"], 80'000);
  EXPECT_LT(limited["hit_rate"], 0.5);
  EXPECT_GT(limited["bytes_read"], 16'000);
  EXPECT_GE(limited["p99_us"], limited["p50_us"]);
  expect_refusal("bagjit-bench model pieces --memory-limit 100", "memory_limit = 100: must be");
  expect_refusal("bagjit-bench model pieces --memory-limit 0", "--memory-limit");
}

TEST_F(Reports, VersionAndHelp) {
  EXPECT_EQ(succeed("bagjit-bench --version"), "bagjit-bench " BAGJIT_VERSION "\n");
  EXPECT_NE(succeed("bagjit-bench train --help").find("partial-rowwise-lamb"), std::string::npos);
}

TEST_F(Reports, JsonDescribesTheRun) {
  const Json run = json("forward --threads 3 --check" + small);
  EXPECT_EQ(run.at("isa"), name(default_isa()));
  EXPECT_EQ(run.at("threads"), 3);
  EXPECT_EQ(run.at("lookups"), 6000);
  EXPECT_EQ(run.at("check"), "passed");
  EXPECT_GT(run.at("ns_per_lookup"), 0);
  EXPECT_NEAR(run.at("ns_per_lookup").get<double>() * 6, run.at("us_per_call"), 1e-6);
  EXPECT_EQ(run.at("checksum"), cli::checksum(result("forward" + small)));
  EXPECT_NE(run.at("checksum"), json("forward --seed 1" + small).at("checksum"));
  EXPECT_NE(run.at("checksum"), json("forward --weighted" + small).at("checksum"));
  EXPECT_EQ(json("forward --dtype fp64" + small).at("isa"), "portable");
}

TEST_F(Reports, RequestIsForwardOnAPreparedOperation) {
  const std::string sizes = " --max-rows 50 --bags 5 --width 24 --distribution zipf --check ";
  for (const std::string options :
       {"", "--weighted", "--mode max --padding-idx 1", "--format int4 --out-dtype fp16"}) {
    const Json run = json("request" + sizes + options);
    EXPECT_EQ(run.at("checksum"),
              json("forward --preset dlrm-v2" + sizes + options).at("checksum"));
    EXPECT_EQ(run.at("isa"), name(default_isa()));
    EXPECT_EQ(run.at("check"), "passed");
    EXPECT_EQ(run.at("lookups"), 5 * 214);
    EXPECT_GT(run.at("p50_us"), 0);
    EXPECT_GE(run.at("p99_us"), run.at("p50_us"));
  }
  const Json runs = json("request --tables 1,200 --bag-length 1" + sizes);
  EXPECT_EQ(runs.at(0).at("lookups"), 5);
  EXPECT_EQ(runs.at(1).at("lookups"), 1000);
}

TEST_F(Reports, SmallTablesShareTheirPages) {
  const auto peak_kib = [&](const std::string& tables) {
    const std::string run = "request --bags 1 --width 4 --max-rows 10 --tables ";
    EXPECT_EQ(json(run + tables).at("tables"), std::stoi(tables));
    rusage usage{};
    getrusage(RUSAGE_CHILDREN, &usage);
    return usage.ru_maxrss;
  };
  const auto before = peak_kib("1");
  EXPECT_LT(peak_kib("1000") - before, 500 * 1024);  // a huge page each would be 2,000 MiB
}

TEST_F(Reports, RequestTakesAFile) {
  save("in", {.tensors = {{"indices", tensor<int>("I32", {4}, {0, 1, 7, 4})},
                          {"offsets", tensor<std::int64_t>("I64", {3}, {0, 2, 4})},
                          {"weight", tensor<float>("F32", {5, 1}, {1, 2, 4, 8, 16})}}});
  const std::string request = "request --input in --skip-bad-indices --mode mean";
  EXPECT_EQ(elements<float>(result(request).tensors.at("output")), (std::vector<float>{1.5, 16}));
  EXPECT_EQ(json(request).at("skipped"), 1);
}

// The figures depend on the machine, so only their agreement with the exit status is checked.
TEST_F(Reports, GrowthFailsExactlyWhenALineDoes) {
  const Outcome outcome = shell("bagjit-growth 'bags: forward'");
  EXPECT_NE(outcome.out.find("\nbags: forward "), std::string::npos) << outcome.err;
  EXPECT_NE(outcome.out.find(std::to_string(outcome.status) + " of 1 grew"), std::string::npos);
  expect_refusal("bagjit-growth nothing", "usage");
}

TEST_F(Reports, EveryCommandHasOneChecksumOnEveryInstructionSetAndThreadCount) {
  const std::string sweep = " --threads 1,3 --isa " + host_isas();
  for (const std::string& command : std::vector<std::string>{
           "forward --distribution zipf --weighted" + small, "forward --format int4" + small,
           "backward --mode max" + small, "backward --sparse --mode none" + small,
           "train --optimizer lamb --lr 0.1 --steps 2" + small, "quantize --rows 99",
           "request --max-rows 50 --weighted", "request --max-rows 50 --format int8 --bag-length 1",
           "forward --preset dlrm-v2 --max-rows 50 --bags 8", "norm --tokens 70",
           "backward --sparse --preset dlrm-v2 --max-rows 50 --bags 8",
           "norm --norm rms --backward --tokens 70", "input-block --tokens 70 --rows 9 --width 33",
           "input-block --backward --tokens 70 --rows 9 --width 33"}) {
    const Json runs = json(command + sweep);
    std::set<std::string> settings;
    for (const Json& run : runs) {
      EXPECT_EQ(run.at("checksum"), runs.at(0).at("checksum")) << command;
      settings.insert(run.at("isa").dump() + run.at("threads").dump());
    }
    EXPECT_EQ(settings.size(), 2U * (1 + supports(Isa::avx2) + supports(Isa::avx512))) << command;
  }
}

TEST_F(Reports, ListsSweepEveryCombination) {
  const std::string sweep = "forward --rows 50 --bags 4 --width 8,16,24 --mode sum,max";
  std::set<std::string> checksums;
  for (const Json& run : json(sweep)) checksums.insert(run.at("checksum").get<std::string>());
  EXPECT_EQ(checksums.size(), 6U);
  const std::string table = succeed("bagjit-bench " + sweep);
  EXPECT_NE(table.find("rows: 50"), std::string::npos) << table;
  EXPECT_NE(table.find("mode  width"), std::string::npos) << table;
  for (const std::string& checksum : checksums) EXPECT_NE(table.find(checksum), std::string::npos);
}

TEST_F(Reports, ZipfGivesTheKthRowOneKthOfTheFirstsLookups) {
  // Without pooling, the output shows which rows were drawn.
  const MappedFile saved =
      result("forward --mode none --distribution zipf --rows 4 --width 1 --dtype fp32 --bags 5000");
  std::map<float, int> hits;
  for (const float value : elements<float>(saved.tensors.at("output"))) ++hits[value];
  std::multiset<int, std::greater<>> counts;
  for (const auto& [value, count] : hits) counts.insert(count);
  ASSERT_EQ(counts.size(), 4U);
  int rank = 0;
  for (const int count : counts) EXPECT_NEAR(count, 48'000.0 / ++rank, 800);  // 5 sigma
}

TEST_F(Reports, ThePresetIsDlrmV2WithItsRowsCapped) {
  const std::string preset = "train --preset dlrm-v2 --max-rows 100 --bags 4";
  const Json run = json(preset + " --check");
  EXPECT_EQ(run.at("lookups"), 4 * 214);
  EXPECT_EQ(run.at("rows"), 20 * 100 + 3 + 63 + 10 + 4 + 14 + 36);
  EXPECT_EQ(run.at("checksum"), json(preset + " --optimizer adagrad --lr 0.005").at("checksum"));
  EXPECT_NE(run.at("checksum"), json(preset + " --lr 0.5").at("checksum"));
  const MappedFile saved = result(preset);
  EXPECT_EQ(saved.tensors.size(), 26U);
  EXPECT_EQ(saved.tensors.at("weight.5").shape, (std::vector<std::int64_t>{3, 128}));
}

TEST_F(Reports, TunePrintsSettingsThatTheLibraryAccepts) {
  const Json tuning = json("tune" + small);
  const std::string forward = " bagjit-bench forward --repeats 1" + small;
  ASSERT_GT(tuning.at("candidates").size(), 10U);
  for (const Json& candidate : tuning.at("candidates")) {
    const std::string setting = candidate.at("prefetch");
    if (setting == "default") continue;
    EXPECT_LE(tuning.at("ns_per_lookup"), candidate.at("ns_per_lookup"));
    succeed("BAGJIT_PREFETCH=" + setting + forward);
  }
  use("test/cli/data/torch_bags.safetensors");
  const std::string last_line = succeed("bagjit-bench tune --input in --repeats 1 | tail -n 1");
  ASSERT_TRUE(last_line.starts_with("BAGJIT_PREFETCH=")) << last_line;
  succeed(last_line.substr(0, last_line.size() - 1) + forward);
}

TEST_F(Reports, TunePrintsARowForTheHost) {
  const std::string row = json("tune --rows 100").at("row");
  EXPECT_TRUE(row.starts_with("Row{\"") && row.ends_with("}},")) << row;
  EXPECT_NE(row.find(cpu_name()), std::string::npos) << row;
  for (const char* field : {".level = CacheLevel::l", ".near_level = CacheLevel::l",
                            ".far_lines = ", ".update_lines = "})
    EXPECT_NE(row.find(field), std::string::npos) << row;
}

TEST_F(Reports, TheCheckAndTheChecksumSeeEveryBitButANansPayload) {
  const auto holding = [&](std::uint16_t bits) {
    return Contents{.tensors = {{"output", tensor<std::uint16_t>("BF16", {2}, {1, bits})}}};
  };
  EXPECT_EQ(cli::find_difference(holding(0x3f81), holding(0x3f80)),
            "element 1 of output is 0x3f81, not 0x3f80");
  EXPECT_TRUE(cli::find_difference(holding(0x8000), holding(0)));
  EXPECT_TRUE(cli::find_difference(holding(0x7f81), holding(0x7f80)));
  EXPECT_FALSE(cli::find_difference(holding(0x7fc0), holding(0xffff)));
  EXPECT_NE(cli::checksum(holding(0x8000)), cli::checksum(holding(0)));
  EXPECT_EQ(cli::checksum(holding(0x7fc0)), cli::checksum(holding(0xffff)));
}

TEST_F(Reports, TheManualsCommandsRun) {
  use("test/cli/data/torch_bags.safetensors", "trace.safetensors");
  use("test/fixtures/models/base.safetensors", "model.safetensors");
  use("test/fixtures/models/delta.safetensors", "delta.safetensors");
  for (const std::string page : {"docs/cli.md", "docs/quantization.md"}) {
    std::istringstream lines(read_text(source_path(page)));
    int commands = 0;
    for (std::string line; std::getline(lines, line);) {
      if (!line.starts_with("bagjit-bench ")) continue;
      succeed(line + " --repeats 1");
      ++commands;
    }
    EXPECT_GT(commands, 1) << page;
  }
}

}  // namespace
}  // namespace bagjit::cli_test
