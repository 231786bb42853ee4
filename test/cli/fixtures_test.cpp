// Every stored form in test/fixtures still opens and gives its recorded results.
#include <iomanip>
#include <sstream>

#include "bagjit/bagjit.hpp"
#include "harness.hpp"
#include "settings.hpp"

namespace bagjit::cli_test {
namespace {

using Fixtures = ProgramTest;
using cli::packed_formats;

TEST_F(Fixtures, TheManualShowsEachLayoutsRealBytes) {
  std::string manual = read_text(source_path("docs/quantization.md"));
  std::erase(manual, '`');
  const std::vector<float> row{-1, 0, 2, 6.5};
  for (const Format format : packed_formats) {
    std::vector<std::uint8_t> packed(row_bytes(format, 4));
    quantize({row.data(), 1, 4}, {packed.data(), format, 1, 4});
    std::ostringstream line;
    line << "| " << name(format) << " | " << std::hex << std::setfill('0');
    for (const int byte : packed) line << std::setw(2) << byte << ' ';
    EXPECT_NE(manual.find(line.str() + '|'), std::string::npos) << line.str();
  }
}

TEST_F(Fixtures, SavedTablesKeepTheirValuesAndTheirBytes) {
  for (const Format format : packed_formats) {
    const std::string layout = name(format);
    SCOPED_TRACE(layout);
    const std::string source = layout.starts_with("fp8") ? "recorded_fp8" : "recorded";
    const MappedFile recorded = use("test/fixtures/tables/" + source + ".safetensors", "source");
    const MappedFile file = use("test/fixtures/tables/" + layout + ".safetensors");
    const Tensor& values = recorded.tensors.at(layout + ".values");
    const std::int64_t rows = values.shape[0];
    const std::int64_t width = values.shape[1];
    std::vector<float> decoded(rows * width);
    dequantize({file.tensors.at("weight").data.data(), format, rows, width},
               {decoded.data(), rows, width});
    EXPECT_TRUE(same(tensor("F32", values.shape, decoded), values));
    for (const std::string mode : {"sum", "mean", "max"}) {
      EXPECT_TRUE(same(result("forward --check --input in --mode " + mode).tensors.at("output"),
                       recorded.tensors.at(layout + "." + mode)));
    }
    EXPECT_TRUE(same(result("quantize --input source --format " + layout).tensors.at("weight"),
                     file.tensors.at("weight")));
  }
}

TEST_F(Fixtures, SavedOptimizerStatesGoOnAsRecorded) {
  std::map<std::string, Rule> runs{{"split", Rule::rowwise_adagrad}};
  for (const Rule rule :
       {Rule::sgd, Rule::adagrad, Rule::rowwise_adagrad, Rule::adam, Rule::partial_rowwise_adam,
        Rule::lamb, Rule::partial_rowwise_lamb, Rule::lars, Rule::momentum_sgd, Rule::ftrl})
    runs[name(rule)] = rule;
  for (const auto& [run, rule] : runs) {
    SCOPED_TRACE(run);
    const MappedFile file = use("test/fixtures/optimizers/" + run + ".safetensors");
    const auto& saved = file.tensors;
    ASSERT_EQ(file.metadata.at("state_version"), "1");
    auto weight = elements<bf16>(saved.at("weight"));
    auto first = elements<float>(saved.at("first_moment"));
    auto second = elements<float>(saved.at("second_moment"));
    std::int64_t steps = elements<std::int64_t>(saved.at("steps")).at(0);
    const auto indices = elements<std::int32_t>(saved.at("indices"));
    const auto offsets = elements<std::int32_t>(saved.at("offsets"));
    const auto gradient = elements<float>(saved.at("grad_output"));
    const auto& shape = saved.at("weight").shape;
    std::vector<std::uint16_t> low;
    if (run == "split") low = elements<std::uint16_t>(saved.at("low_halves"));

    train_step({{weight.data(), shape[0], shape[1]}, first, second, &steps, {}, 0, low},
               {{.indices = indices, .bags = Bags::offsets(offsets)},
                {gradient.data(), std::ssize(offsets) - 1, shape[1]}},
               {.rule = rule, .lr = 0.1, .eta = 0.5, .weight_decay = 0.01, .seed = 7});

    EXPECT_EQ(steps, 4);
    EXPECT_TRUE(same(tensor("BF16", shape, weight), saved.at("next.weight")));
    EXPECT_TRUE(same(tensor("F32", {std::ssize(first)}, first), saved.at("next.first_moment")));
    EXPECT_TRUE(same(tensor("F32", {std::ssize(second)}, second), saved.at("next.second_moment")));
    EXPECT_TRUE(low.empty() || low == elements<std::uint16_t>(saved.at("next.low_halves")));
  }
}

TEST_F(Fixtures, ASavedModelAndItsDeltaKeepTheirResultsAndTheirBytes) {
  const MappedFile recorded = use("test/fixtures/models/recorded.safetensors");
  use("test/fixtures/models/base.safetensors", "base");
  use("test/fixtures/models/delta.safetensors", "delta");
  for (const std::string loading : {"", " --huge-pages", " --mapped"}) {
    const std::string command = "model base --input in --check" + loading;
    EXPECT_TRUE(same(result(command).tensors.at("output"), recorded.tensors.at("output")));
    EXPECT_TRUE(same(result(command + " --update delta").tensors.at("output"),
                     recorded.tensors.at("next.output")));
  }
  // The base has rows without an id, which are no longer saved. Without that table, it is the same.
  ModelExporter exporter;
  exporter.save(path("base_again"), ModelFile(path("base")).model());
  ModelFile file(path("base"));
  file.apply(path("delta"));
  exporter.save_delta(path("delta_again"), file.model());
  EXPECT_EQ(exporter.version(), file.version());
  for (const std::string name : {"base", "delta"}) {
    const MappedFile again = safetensors::map_file(path(name + "_again"));
    for (const MappedFile old = safetensors::map_file(path(name));
         const auto& [key, tensor] : old.tensors)
      EXPECT_TRUE(key.starts_with("ids.") || same(again.tensors.at(key), tensor)) << name << key;
  }
  for (const std::string base : {"base", "base_again"}) {
    EXPECT_TRUE(
        same(result("model " + base + " --input in --update delta_again").tensors.at("output"),
             recorded.tensors.at("next.output")));
  }
  use("test/fixtures/models/unweighted.safetensors", "plain");
  save_model(path("plain_again"), ModelFile(path("plain")).model());
  EXPECT_TRUE(read_text(path("plain_again")) == read_text(path("plain")));
}

TEST_F(Fixtures, ASavedIdMapGoesOnAsRecorded) {
  const MappedFile file = use("test/fixtures/ids/map.safetensors");
  const auto integers = [&](const char* name) {
    return elements<std::int64_t>(file.tensors.at(name));
  };
  IdMap map = IdMap::load(integers("state"));
  std::vector<std::int64_t> rows(integers("ids").size()), state(map.state_size());
  std::vector<float> weight(100);
  start_rows({.weight = {weight.data(), 5, 20}}, map, map.admit(integers("ids"), rows),
             {.seed = 7});
  map.end_step();
  map.save(state);
  EXPECT_EQ(rows, integers("rows"));
  EXPECT_EQ(state, integers("next.state"));
  EXPECT_TRUE(same(tensor("F32", {5, 20}, weight), file.tensors.at("weight")));
}

}  // namespace
}  // namespace bagjit::cli_test
