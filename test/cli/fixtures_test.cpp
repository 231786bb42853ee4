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
  const MappedFile recorded = use("test/fixtures/tables/recorded.safetensors", "source");
  for (const Format format : packed_formats) {
    const std::string layout = name(format);
    SCOPED_TRACE(layout);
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
  for (const Rule rule :
       {Rule::sgd, Rule::adagrad, Rule::rowwise_adagrad, Rule::adam, Rule::partial_rowwise_adam,
        Rule::lamb, Rule::partial_rowwise_lamb, Rule::lars}) {
    SCOPED_TRACE(name(rule));
    const MappedFile file =
        use(std::string("test/fixtures/optimizers/") + name(rule) + ".safetensors");
    const auto& saved = file.tensors;
    ASSERT_EQ(file.metadata.at("state_version"), std::to_string(state_version));
    auto weight = elements<bf16>(saved.at("weight"));
    auto first = elements<float>(saved.at("first_moment"));
    auto second = elements<float>(saved.at("second_moment"));
    std::int64_t steps = elements<std::int64_t>(saved.at("steps")).at(0);
    const auto indices = elements<std::int32_t>(saved.at("indices"));
    const auto offsets = elements<std::int32_t>(saved.at("offsets"));
    const auto gradient = elements<float>(saved.at("grad_output"));
    const auto& shape = saved.at("weight").shape;

    train_step({{weight.data(), shape[0], shape[1]}, first, second, &steps},
               {{.indices = indices, .bags = Bags::offsets(offsets)},
                {gradient.data(), std::ssize(offsets) - 1, shape[1]}},
               {.rule = rule, .lr = 0.1, .eta = 0.5, .weight_decay = 0.01, .seed = 7});

    EXPECT_EQ(steps, 4);
    EXPECT_TRUE(same(tensor("BF16", shape, weight), saved.at("next.weight")));
    EXPECT_TRUE(same(tensor("F32", {std::ssize(first)}, first), saved.at("next.first_moment")));
    EXPECT_TRUE(same(tensor("F32", {std::ssize(second)}, second), saved.at("next.second_moment")));
  }
}

}  // namespace
}  // namespace bagjit::cli_test
