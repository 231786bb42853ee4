// What each command saves, against PyTorch's results for the files in data/.
#include <map>
#include <string>
#include <utility>

#include "bagjit/bagjit.hpp"
#include "harness.hpp"

namespace bagjit::cli_test {
namespace {

using std::int64_t;

class Results : public ProgramTest {
 protected:
  void SetUp() override {
    ProgramTest::SetUp();
    load("torch_bags");
  }

  void load(const std::string& name) { file_ = use("test/cli/data/" + name + ".safetensors"); }
  [[nodiscard]] const Tensor& stored(const std::string& name) const {
    return file_.tensors.at(name);
  }

  // The command saves exactly these tensors, and they are the file's `expected.CASE.NAME`.
  void expect(const std::string& arguments, const std::string& test_case,
              const std::vector<std::string>& names, double tolerance = 0) {
    const MappedFile saved = result(arguments + " --input in --check");
    EXPECT_EQ(saved.tensors.size(), names.size()) << arguments;
    for (const std::string& name : names) {
      EXPECT_TRUE(
          same(saved.tensors.at(name), stored("expected." + test_case + "." + name), tolerance))
          << arguments << ": " << name;
    }
  }

  // Saves the input again with these tensors replaced and those removed.
  void edit(const std::map<std::string, Tensor>& replaced,
            const std::vector<std::string>& removed = {}) {
    Contents edited = file_;
    for (const auto& [name, tensor] : replaced) edited.tensors[name] = tensor;
    for (const std::string& name : removed) edited.tensors.erase(name);
    save("in", edited);
  }

  template <class Integer>
  Tensor retyped(const std::string& name, const std::string& dtype) {
    const auto wide = elements<int64_t>(stored(name));
    return tensor(dtype, stored(name).shape, std::vector<Integer>(wide.begin(), wide.end()));
  }

  MappedFile file_;
};

TEST_F(Results, ForwardAndBackwardFollowPyTorchInEveryMode) {
  expect("forward", "sum", {"output"});
  for (const std::string mode : {"sum", "mean", "max"}) {
    const std::string padded = " --padding-idx 2 --mode " + mode;
    expect("forward --mode " + mode, mode, {"output"}, 1e-6);
    expect("backward --mode " + mode, mode, {"grad_weight"}, 1e-6);
    expect("forward" + padded, "padded_" + mode, {"output"}, 1e-6);
    expect("backward" + padded, "padded_" + mode, {"grad_weight"}, 1e-6);
  }
  expect("backward --scale-grad-by-freq", "by_freq", {"grad_weight"}, 1e-6);
  expect("forward --mode none", "none", {"output"});
  edit({}, {"offsets"});
  expect("forward --mode none", "none", {"output"});
}

TEST_F(Results, BackwardWithoutPoolingTakesAGradientForEachIndex) {
  save("in", {.tensors = {{"indices", tensor<int>("I32", {3}, {2, 0, 2})},
                          {"offsets", tensor<int>("I32", {2}, {0, 3})},
                          {"grad_output", tensor<float>("F32", {3, 1}, {1, 2, 4})}}});
  EXPECT_TRUE(same(result("backward --mode none --input in").tensors.at("grad_weight"),
                   tensor<float>("F32", {3, 1}, {2, 0, 5})));
}

TEST_F(Results, SampleWeightsApply) {
  edit({{"per_sample_weights", stored("samples")}});
  expect("forward", "weighted", {"output"}, 1e-6);
  expect("backward", "weighted", {"grad_weight"}, 1e-6);
}

TEST_F(Results, EveryIntegerTypeGivesTheSameResult) {
  for (const Tensor& indices :
       {retyped<std::int8_t>("indices", "I8"), retyped<std::uint8_t>("indices", "U8"),
        retyped<std::int16_t>("indices", "I16"), retyped<std::uint16_t>("indices", "U16"),
        retyped<std::int32_t>("indices", "I32"), retyped<std::uint64_t>("indices", "U64")}) {
    edit({{"indices", indices}, {"offsets", retyped<std::int32_t>("offsets", "I32")}});
    expect("forward", "sum", {"output"});
  }
}

TEST_F(Results, TwoDimensionalIndicesAreBagsOfOneLength) {
  edit({{"indices", {"I64", {3, 4}, stored("indices").data}}}, {"offsets"});
  expect("forward --mode mean", "fixed", {"output"}, 1e-6);
  EXPECT_TRUE(same(result("forward --mode none --input in").tensors.at("output"),
                   {"F32", {3, 4, 12}, stored("expected.none.output").data}));
}

TEST_F(Results, TensorsNeedNoAlignment) {
  std::string bytes = read_text(path("in"));
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), 8);
  bytes.insert(8 + length++, " ");
  std::memcpy(bytes.data(), &length, 8);
  write("in", bytes);
  expect("forward", "sum", {"output"});
  expect("backward --mode max", "max", {"grad_weight"}, 1e-6);
}

TEST_F(Results, TypesFollowTheFlags) {
  expect("forward --dtype bf16", "bf16", {"output"});
  const auto dtype = [&](const std::string& arguments) {
    return result(arguments + " --input in").tensors.begin()->second.dtype;
  };
  EXPECT_EQ(dtype("forward --out-dtype fp16"), "F16");
  EXPECT_EQ(dtype("forward --dtype bf16 --out-dtype fp32"), "F32");
  EXPECT_EQ(dtype("backward --dtype bf16"), "BF16");
  EXPECT_EQ(dtype("backward --out-dtype fp64"), "F64");
  EXPECT_EQ(dtype("forward --dtype fp16 --format int8"), "F32");
  EXPECT_EQ(dtype("train --optimizer sgd --lr 1 --dtype fp16"), "F16");
  EXPECT_EQ(dtype("train --optimizer sgd --lr 1 --out-dtype bf16"), "BF16");
}

TEST_F(Results, ASparseGradientHasSortedDistinctRows) {
  const MappedFile saved = result("backward --sparse --check --input in");
  const std::vector<int64_t> rows{0, 1, 2, 3, 4, 5, 7, 9};
  const auto dense_rows = elements<float>(stored("expected.sum.grad_weight"));
  std::vector<float> values;
  for (const int64_t row : rows) {
    values.insert(values.end(), &dense_rows[row * 12], &dense_rows[(row + 1) * 12]);
  }
  EXPECT_TRUE(same(saved.tensors.at("rows"), tensor("I64", {8}, rows)));
  EXPECT_TRUE(same(saved.tensors.at("grad_weight"), tensor("F32", {8, 12}, values), 1e-6));
}

TEST_F(Results, AMissingTableOrGradientIsGenerated) {
  edit({}, {"weight"});
  EXPECT_EQ(result("backward --input in").tensors.at("grad_weight").shape,
            (std::vector<int64_t>{10, 12}));
  expect("backward --rows 11", "sum", {"grad_weight"}, 1e-6);
  edit({}, {"weight", "grad_output"});
  const MappedFile saved = result("backward --input in --width 5 --check");
  EXPECT_EQ(saved.tensors.at("grad_weight").dtype, "BF16");
  EXPECT_EQ(saved.tensors.at("grad_weight").shape, (std::vector<int64_t>{10, 5}));
}

TEST_F(Results, IndicesPastTheLastBagGetANoteAndBadOnesCanBeSkipped) {
  Contents file{.tensors = {{"indices", tensor<int>("I32", {4}, {0, 1, 2, 99})},
                            {"offsets", tensor<int>("I32", {2}, {0, 2})},
                            {"weight", tensor<float>("F32", {5, 1}, {1, 2, 4, 8, 16})}}};
  save("in", file);
  EXPECT_TRUE(same(result("forward --mode mean --input in").tensors.at("output"),
                   tensor<float>("F32", {1, 1}, {1.5})));
  EXPECT_NE(read_text(path("stderr")).find("offsets ends at 2 of 4"), std::string::npos);
  file.tensors["offsets"] = tensor<int>("I32", {2}, {0, 4});
  save("in", file);
  EXPECT_TRUE(same(result("forward --skip-bad-indices --input in").tensors.at("output"),
                   tensor<float>("F32", {1, 1}, {7})));
  EXPECT_NE(read_text(path("stdout")).find("skipped: 1"), std::string::npos);
}

TEST_F(Results, LengthsStandInForOffsets) {
  Contents file{.tensors = {{"indices", tensor<int>("I32", {4}, {0, 1, 2, 99})},
                            {"lengths", tensor<int>("I32", {3}, {2, 0, 1})},
                            {"weight", tensor<float>("F32", {5, 1}, {1, 2, 4, 8, 16})}}};
  save("in", file);
  EXPECT_TRUE(same(result("forward --input in").tensors.at("output"),
                   tensor<float>("F32", {3, 1}, {3, 0, 4})));
  EXPECT_NE(read_text(path("stderr")).find("lengths add up to 3 of 4"), std::string::npos);
  EXPECT_TRUE(same(result("quantize --input in").tensors.at("lengths"), file.tensors["lengths"]));
  for (const int bad : {-1, 3}) {
    file.tensors["lengths"] = tensor<int>("I32", {2}, {2, bad});
    save("in", file);
    expect_refusal("bagjit-bench forward --input in", "lengths[1] = " + std::to_string(bad));
  }
}

TEST_F(Results, EmptyInputsGiveEmptyOrZeroResults) {
  edit({{"indices", {"I64", {0}, {}}}, {"offsets", tensor<int>("I32", {1}, {0})}}, {"grad_output"});
  EXPECT_TRUE(
      same(result("forward --mode max --input in").tensors.at("output"), {"F32", {0, 12}, {}}));
  EXPECT_TRUE(same(result("backward --input in").tensors.at("grad_weight"),
                   tensor("F32", {11, 12}, std::vector<float>(132))));
  EXPECT_TRUE(
      same(result("forward --width 0 --bags 3").tensors.at("output"), {"BF16", {3, 0}, {}}));
}

TEST_F(Results, NumPysDefaultTypesWork) {
  load("numpy");
  expect("forward", "sum", {"output"}, 1e-14);
  expect("backward", "sum", {"grad_weight"}, 1e-14);
  expect("train --optimizer sgd --lr 0.5", "sgd", {"weight"}, 1e-6);
  EXPECT_EQ(result("forward --format int8 --input in").tensors.at("output").dtype, "F32");
}

TEST_F(Results, QuantizingGivesPyTorchsBytesAndPackedTablesPoolAsTheyAre) {
  for (const std::string format : {"int8", "int4", "int2"}) {
    edit({});
    expect("forward --format " + format, format, {"output"}, 1e-5);
    succeed("bagjit-bench quantize --check --input in --output packed --format " + format);
    const MappedFile packed = safetensors::map_file(path("packed"));
    const Tensor& bytes = stored("expected." + format + ".weight");
    EXPECT_TRUE(same(packed.tensors.at("weight"), bytes));
    EXPECT_EQ(packed.metadata,
              (decltype(packed.metadata){
                  {"bagjit.version", "1"}, {"bagjit.format", format}, {"bagjit.width", "12"}}));
    save("in", packed);
    expect("forward", format, {"output"}, 1e-5);
    edit({{"weight", bytes}});
    expect("forward --format " + format, format, {"output"}, 1e-5);
  }
}

TEST_F(Results, EveryCommandTakesATableOfFp8) {
  const std::map<std::string, std::vector<std::uint8_t>> powers_of_two{
      {"F8_E4M3", {0x38, 0x40, 0x48, 0x50}}, {"F8_E5M2", {0x3c, 0x40, 0x44, 0x48}}};
  for (const auto& table : powers_of_two) {
    const std::string& dtype = table.first;
    save("in", {.tensors = {{"indices", tensor<int>("I32", {1, 2}, {1, 0})},
                            {"weight", tensor(dtype, {2, 2}, table.second)},
                            {"grad_output", tensor<float>("F32", {1, 2}, {1, 3})}}});
    const auto gives = [&](const std::string& arguments, const char* name,
                           const std::vector<float>& values) {
      EXPECT_TRUE(same(result(arguments + " --input in --check").tensors.at(name),
                       tensor("F32", {std::ssize(values) / 2, 2}, values), 1e-6))
          << dtype << ": " << arguments;
    };
    for (const char* pooling : {"forward", "request", "forward --dtype fp32",
                                "forward --format int8", "forward --format fp8-e5m2"})
      gives(pooling, "output", {5, 10});
    gives("backward --mode max", "grad_weight", {0, 0, 1, 3});
    gives("train --optimizer sgd --lr 1", "weight", {0, -1, 3, 5});
    EXPECT_NE(succeed("bagjit-bench forward --input in --json").find("fp8_e"), std::string::npos);
  }
}

TEST_F(Results, APaddedTableBatchedRowNeedsItsWidth) {
  // fp16 scale 2 and bias 1, the codes 1 to 4, and two bytes of padding.
  save("in", {.tensors = {{"indices", tensor<int>("I32", {1, 1}, {0})},
                          {"weight", tensor<std::uint8_t>("U8", {1, 8},
                                                          {0, 0x40, 0, 0x3c, 0x21, 0x43, 9, 9})}}});
  EXPECT_TRUE(same(result("forward --input in --format int4-tbe --width 4").tensors.at("output"),
                   tensor<float>("F32", {1, 4}, {3, 5, 7, 9})));
}

TEST_F(Results, TrainingTakesExactlyTheStepsAskedForAndLeavesItsInputAlone) {
  const std::string before = read_text(path("in"));
  expect("train --optimizer adagrad --lr 0.1 --eps 0.01 --steps 3", "adagrad", {"weight"}, 1e-6);
  EXPECT_TRUE(
      same(result("train --optimizer adam --lr 1 --steps 0 --input in").tensors.at("weight"),
           stored("weight")));
  EXPECT_EQ(read_text(path("in")), before);
}

TEST_F(Results, EveryTrainingFlagReachesTheOptimizer) {
  const std::vector<std::pair<std::string, Optimizer>> cases{
      {"sgd", {}},
      {"adagrad", {.rule = Rule::adagrad}},
      {"rowwise-adagrad", {.rule = Rule::rowwise_adagrad}},
      {"adam", {.rule = Rule::adam}},
      {"partial-rowwise-adam", {.rule = Rule::partial_rowwise_adam}},
      {"lamb", {.rule = Rule::lamb}},
      {"partial-rowwise-lamb", {.rule = Rule::partial_rowwise_lamb}},
      {"lars", {.rule = Rule::lars}},
      {"rowwise_adagrad --eps 2 --seed 9", {.rule = Rule::rowwise_adagrad, .eps = 2, .seed = 9}},
      {"adam --beta1 0.5 --beta2 0.75 --weight-decay 1 --decay decoupled",
       {.rule = Rule::adam,
        .beta1 = 0.5,
        .beta2 = 0.75,
        .weight_decay = 1,
        .decay = Decay::decoupled}},
      {"lamb --beta1 0.25 --beta2 0.5 --eps 1 --weight-decay 1",
       {.rule = Rule::lamb, .eps = 1, .beta1 = 0.25, .beta2 = 0.5, .weight_decay = 1}},
      {"lars --eta 2 --momentum 0.5", {.rule = Rule::lars, .eta = 2, .momentum = 0.5}},
      {"sgd --clip 0.5 --grad-scale 3 --max-row-norm 3 --scale-grad-by-freq --rounding nearest",
       {.clip = 0.5,
        .grad_scale = 3,
        .max_row_norm = 3,
        .scale_grad_by_freq = true,
        .rounding = Rounding::nearest}}};
  const auto indices = elements<int64_t>(stored("indices"));
  const auto offsets = elements<int64_t>(stored("offsets"));
  const auto gradient = elements<float>(stored("grad_output"));
  for (auto [flags, optimizer] : cases) {
    optimizer.lr = 0.125;
    std::vector<bf16> weight(132);
    convert(elements<float>(stored("weight")), weight);
    const StateSize size = state_size(optimizer.rule, 11, 12);
    std::vector<float> first(size.first_moment);
    std::vector<float> second(size.second_moment);
    for (int64_t steps = 0; steps < 4;) {
      train_step({{weight.data(), 11, 12}, first, second, &steps},
                 {{.indices = indices, .bags = Bags::offsets(offsets)}, {gradient.data(), 5, 12}},
                 optimizer);
    }
    const MappedFile saved =
        result("train --input in --dtype bf16 --lr 0.125 --steps 4 --optimizer " + flags);
    EXPECT_TRUE(same(saved.tensors.at("weight"), tensor("BF16", {11, 12}, weight))) << flags;
  }
}

TEST_F(Results, TrainingWithMaxPoolingFindsTheWinnersAtEachStep) {
  save("in", {.tensors = {{"indices", tensor<int>("I32", {1, 2}, {0, 1})},
                          {"weight", tensor<float>("F32", {2, 1}, {4, 3.5})},
                          {"grad_output", tensor<float>("F32", {1, 1}, {1})}}});
  const MappedFile saved = result("train --input in --mode max --optimizer sgd --lr 1 --steps 2");
  EXPECT_TRUE(same(saved.tensors.at("weight"), tensor<float>("F32", {2, 1}, {3, 2.5})));
}

TEST_F(Results, NormsFollowPyTorch) {
  load("torch_norms");
  const std::vector<std::string> gradients{"grad_input", "grad_weight", "grad_bias"};
  expect("norm", "layer", {"output"}, 1e-5);
  expect("norm --backward", "layer", gradients, 1e-5);
  expect("norm --norm rms --eps 0.5", "rms", {"output"}, 1e-5);
  expect("norm --norm rms --eps 0.5 --backward", "rms", gradients, 1e-5);
}

TEST_F(Results, TheInputBlockFollowsPyTorch) {
  load("torch_block");
  std::vector<std::string> gradients{"grad_weight", "grad_position_weight", "grad_segment_weight"};
  expect("input-block --norm none", "none", {"output"});
  expect("input-block --norm none --padding-idx 2 --backward", "none", gradients, 1e-5);
  gradients.insert(gradients.end(), {"grad_norm_weight", "grad_norm_bias"});
  expect("input-block", "layer", {"output"}, 1e-5);
  expect("input-block --padding-idx 2 --backward", "layer", gradients, 1e-5);
}

}  // namespace
}  // namespace bagjit::cli_test
