// Bad flags, bad tensors and damaged files: each gets a message with its cause.
#include <limits>
#include <random>
#include <string>
#include <utility>

#include "harness.hpp"

namespace bagjit::cli_test {
namespace {

using std::int64_t;
using Cases = std::vector<std::pair<std::string, std::string>>;

std::string file_with(const std::string& header, std::size_t data_bytes) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, '\0');
}

std::string entry(const std::string& shape, const std::string& range) {
  return R"({"dtype":"I32","shape":)" + shape + R"(,"data_offsets":)" + range + "}";
}

class Refusals : public ProgramTest {
 protected:
  Contents valid() {
    return {.tensors = {{"indices", tensor<int>("I32", {4}, {0, 1, 2, 3})},
                        {"offsets", tensor<int>("I32", {3}, {0, 2, 4})},
                        {"weight", tensor<float>("F32", {5, 1}, {1, 2, 4, 8, 16})}}};
  }

  void refuse(const std::string& arguments, const std::string& cause) {
    expect_refusal("bagjit-bench " + arguments + " --input in --output out.safetensors", cause);
  }

  void refuse_with(const std::string& name, const Tensor& tensor, const std::string& arguments,
                   const std::string& cause) {
    Contents file = valid();
    file.tensors[name] = tensor;
    save("in", file);
    refuse(arguments, cause);
  }
};

TEST_F(Refusals, BadFlags) {
  save("in", valid());
  for (const auto& [arguments, cause] :
       Cases{{"", "A command is required"},
             {"foward", "foward"},
             {"forward --mode median", "median"},
             {"forward --isa neon", "neon"},
             {"forward --threads 0", "--threads"},
             {"forward --repeats 0", "--repeats"},
             {"forward --repeats 1,2", "--repeats"},
             {"forward --width 65537", "--width"},
             {"forward --width 8x", "--width"},
             {"forward --rows 99999999999999999999", "--rows"},
             {"forward --rows 4000000000 --width 65536", "too large"},
             {"forward --preset dlrm-v2 --max-rows 40000000 --width 65536", "too large"},
             {"forward --bags 2000000000 --bag-length 2000000000", "must be at most 2147483647"},
             {"forward --width 8,16 --output out.safetensors", "no flag may be a list"},
             {"forward --width $(seq -s, 200) --bags $(seq -s, 200)", "at most 10000 runs"},
             {"forward --input in --bags 3", "excludes"},
             {"forward --input in --width 3", "contradicts --width"},
             {"forward --input in --rows 3", "contradicts --rows"},
             {"forward --input in --padding-idx 5", "padding_idx"},
             {"forward --input in --output ./in", "must not be the input"},
             {"forward --input in --output missing/out", "cannot write missing/out"},
             {"forward --input in --format int4", "width"},
             {"forward --input missing", "No such file"},
             {"forward --input ''", "--input"},
             {"forward --input .", "Is a directory"},
             {"request --input in --tables 3", "excludes"},
             {"request --tables 65537", "--tables"},
             {"request --tables 3 --max-rows 9 --mode none", "pooling"},
             {"tune --width 8,16", "--width"},
             {"norm --norm none", "none"},
             {"train --lr 0.1", "--optimizer is required"},
             {"train --optimizer sgd", "--lr is required"},
             {"train --input in --optimizer sgd --lr nan", "lr"},
             {"train --input in --optimizer sgd --lr 1 --steps -1", "--steps"},
             {"train --optimizer sgd --lr 1 --max-rows 5", "--preset"}}) {
    expect_refusal("bagjit-bench " + arguments, cause);
  }
  expect_refusal("BAGJIT_ISA=avx2 bagjit-bench forward --isa avx512", "--isa avx512");
  expect_refusal("mkfifo pipe && bagjit-bench forward --input pipe", "regular file");
}

TEST_F(Refusals, BadIndicesAreNamedByEveryCommand) {
  for (const int64_t index : {int64_t{5}, int64_t{-1}, (int64_t{1} << 32) + 1}) {
    for (const char* command :
         {"forward", "forward --format int8", "request", "backward", "backward --sparse",
          "train --optimizer adam --lr 1", "input-block"}) {
      refuse_with("indices", tensor<int64_t>("I64", {4}, {0, 1, 2, index}), command,
                  "indices[3] = " + std::to_string(index));
    }
  }
}

TEST_F(Refusals, BadTensors) {
  const auto floats = [&](const std::vector<int64_t>& shape, std::size_t count) {
    return tensor("F32", shape, std::vector<float>(count));
  };
  refuse_with("offsets", tensor<int>("I32", {4}, {0, 3, 1, 4}), "forward", "offsets[2] = 1");
  refuse_with("offsets", tensor<int>("I32", {2}, {0, 9}), "forward", "offsets[1] = 9");
  refuse_with("offsets", {"I32", {0}, {}}, "forward", "must be [B + 1]");
  refuse_with("indices", floats({4}, 4), "forward", "indices has dtype F32");
  refuse_with("indices", tensor<int>("I32", {}, {1}), "forward", "indices is a scalar");
  refuse_with("indices", tensor<int>("I32", {2, 2}, {0, 1, 2, 3}), "forward", "must be [N]");
  refuse_with("indices", tensor<int64_t>("U64", {1}, {-1}), "forward", "= 18446744073709551615");
  refuse_with("weight", floats({5}, 5), "forward", "must be [rows, width]");
  refuse_with("weight", floats({int64_t{1} << 40, 0}, 0), "forward", "too large");
  refuse_with("weight", tensor<int>("I32", {1, 1}, {1}), "forward", "weight has dtype I32");
  refuse_with("grad_output", floats({3, 1}, 3), "backward", "must be the output's, [2, 1]");
  refuse_with("per_sample_weights", floats({3}, 3), "forward", "sample_weights");
  refuse_with("per_sample_weights", floats({4}, 4), "forward --mode mean", "sample_weights");
  refuse_with("weight", tensor<float>("F32", {2, 1}, {1, std::numeric_limits<float>::quiet_NaN()}),
              "quantize", "row 1");

  Contents file = valid();
  file.tensors.erase("offsets");
  save("in", file);
  refuse("forward", "no tensor named offsets (it has: indices, weight)");
  save("in", {.tensors = {{"indices", tensor<int64_t>("I64", {1, 1}, {4'000'000'000})}}});
  refuse("forward --width 65536", "too large");
  save("in", {.tensors = {{"indices", tensor<int64_t>("I64", {1, 1}, {5'000'000'000})}}});
  refuse("forward", "indices[0] = 5000000000");
}

// The cap on time stands for one on memory, under which the sanitizers cannot start.
TEST_F(Refusals, LimitsAreCheckedBeforeMemoryIsSpent) {
  const auto refuse_at_once = [&](const std::string& arguments, const std::string& cause) {
    expect_refusal("ulimit -t 2; bagjit-bench " + arguments, cause);
  };
  save("in", {.tensors = {{"indices", {"I64", {int64_t{1} << 31, 0}, {}}}}});
  for (const std::string command :
       {"forward", "request", "tune", "backward", "train --optimizer sgd --lr 1"}) {
    for (const char* width : {"1", "128"}) {
      refuse_at_once(command + " --input in --width " + width,
                     "the count of bags is 2147483648: must be at most 2147483647");
    }
  }

  // A sparse file, whose bytes would be widened to 16 GiB.
  const int64_t size = (int64_t{1} << 31) + 1;
  const std::string count = std::to_string(size);
  write("in", file_with(R"({"indices":{"dtype":"U8","shape":[)" + count +
                            R"(],"data_offsets":[0,)" + count + "]}}",
                        0));
  std::filesystem::resize_file(path("in"), std::filesystem::file_size(path("in")) + size);
  for (const std::string command : {"forward --mode none", "input-block"}) {
    refuse_at_once(command + " --input in",
                   "the size of indices is " + count + ": must be at most 2147483647");
  }

  for (const auto& [name, command] :
       Cases{{"weight", "quantize"}, {"grad_output", "backward"}, {"input", "norm"}}) {
    Contents file = valid();
    file.tensors.erase("weight");
    file.tensors[name] = {"F32", {0, size}, {}};
    save("in", file);
    refuse_at_once(command + " --input in",
                   "the width of " + name + " is " + count + ": must be at most 65536");
  }

  for (const auto& [arguments, cause] :
       Cases{{"forward --bags 1000000000 --bag-length 0 --width 65536", "too large"},
             {"backward --bags 50000000 --rows 4000000000 --width 65536", "too large"},
             {"forward --rows 40000000 --width 129 --format int4", "width"},
             {"quantize --rows 40000000 --width 129 --format int4", "width"},
             {"input-block --tokens 1000000000 --rows 9 --width 65536", "too large"},
             {"request --tables 65536 --bags 40000 --bag-length 0", "at most 2147483647"}}) {
    refuse_at_once(arguments, cause);
  }
}

TEST_F(Refusals, PackedTablesThatAreAmbiguousOrContradicted) {
  Contents file = valid();
  file.tensors["weight"] = tensor("U8", {5, 6}, std::vector<char>(30));
  save("in", file);
  refuse("forward", "name its layout with --format");
  refuse("forward --format int8", "rows of 6 bytes");
  refuse("forward --format int4 --width 2", "rows of 6 bytes");
  refuse("forward --format int4 --dtype bf16", "--dtype does not apply");
  refuse("quantize", "packed already");
  refuse("train --optimizer sgd --lr 1", "weight has dtype U8");
  for (const auto& [key, value] : Cases{{"bagjit.version", "2"},
                                        {"bagjit.format", "int3"},
                                        {"bagjit.width", "four"},
                                        {"bagjit.width", "99999999999999999999"}}) {
    file.metadata = {{key, value}};
    save("in", file);
    refuse("forward --format int4", key);
  }
  file.metadata = {{"bagjit.format", "int2"}};
  save("in", file);
  refuse("forward --format int4", "saved as int2");
}

TEST_F(Refusals, DamagedFiles) {
  const auto one = [](const std::string& text, std::size_t data_bytes) {
    return file_with(R"({"a":)" + text + "}", data_bytes);
  };
  const std::string two = entry("[2]", "[0,8]");
  for (const auto& [bytes, cause] :
       Cases{{"", "empty or truncated"},
             {"abc", "empty or truncated"},
             {"PK\3\4 a zip, as torch.save writes", "is not safetensors"},
             {"\x93NUMPY\1 and so on", "is not safetensors"},
             {std::string(64, '\xff'), "past the limit"},
             {one(two, 8).substr(0, 20), "truncated"},
             {one(two, 7), "truncated"},
             {one(two, 9), "last 1 bytes belong to no tensor"},
             {file_with("", 0), "not valid JSON"},
             {file_with("{\"a\xff\":1}", 0), "not valid JSON"},
             {file_with("[]", 0), "must be a JSON object"},
             {one("7", 0), "must be a JSON object"},
             {one(R"({"shape":)" + std::string(1'000'000, '['), 0), "nested too deeply"},
             {one(R"({"shape":[1],"data_offsets":[0,4]})", 4), "dtype must be a string"},
             {one(entry("[-2]", "[0,8]"), 8), "shape must be a list of integers"},
             {one(entry("[2.5]", "[0,8]"), 8), "shape must be a list of integers"},
             {one(entry("[1e999]", "[0,8]"), 8), "out of range"},
             {one(entry("[3]", "[0,8]"), 8), "need 12 bytes"},
             {one(entry("[4294967296,4294967296]", "[0,0]"), 0), "too large"},
             {one(entry("[2]", "[8,0]"), 8), "a start and an end"},
             {one(entry("[2]", "[0,18446744073709551615]"), 8), "data_offsets must be"},
             {one(entry("[1]", "[4,8]"), 8), "belong to no tensor"},
             {one(two + R"(,"a":)" + two, 8), "listed twice"},
             {one(two + R"(,"b":)" + entry("[1]", "[4,8]"), 8), "overlap"},
             {file_with(R"({"\u001b[2J":7})", 0), R"("\u001b[2J")"}}) {
    write("in", bytes);
    refuse("forward", cause);
  }
}

TEST_F(Refusals, NullMetadataIsNoDamage) {
  const std::string file =
      file_with(R"({"__metadata__":null,"a":)" + entry("[2]", "[0,8]") + "}", 8);
  EXPECT_EQ(safetensors::parse(std::as_bytes(std::span(file))).tensors.at("a").elements(), 2);
}

TEST_F(Refusals, NoCutFileParsesAndNoChangedOnePointsOutsideItself) {
  save("in", valid());
  const std::string whole = read_text(path("in"));
  for (std::size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THROW(safetensors::parse(std::as_bytes(std::span(whole).first(size))),
                 safetensors::FormatError);
  }
  std::mt19937 random(1);
  int parsed = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string changed = whole;
    changed[random() % changed.size()] = static_cast<char>(random() % 128);
    const auto bytes = std::as_bytes(std::span(changed));
    try {
      for (const auto& [name, tensor] : safetensors::parse(bytes).tensors) {
        EXPECT_GE(tensor.data.data(), bytes.data());
        EXPECT_LE(tensor.data.data() + tensor.data.size(), bytes.data() + bytes.size());
      }
      ++parsed;
    } catch (const safetensors::FormatError&) {  // the only exception allowed
    }
  }
  EXPECT_GT(parsed, 0);
}

TEST_F(Refusals, OfAModelOrItsUpdates) {
  use("test/fixtures/models/base.safetensors", "base");
  use("test/fixtures/models/delta.safetensors", "delta");
  use("test/fixtures/tables/int8.safetensors", "table");
  write("short", read_text(path("base")).substr(0, 900));
  const std::string command = "bagjit-bench model --output out.safetensors ";
  expect_refusal(command, "required");
  expect_refusal(command + "missing", "No such file");
  expect_refusal(command + "short", "truncated");
  expect_refusal(command + "table", "not saved as a bagjit model");
  expect_refusal(command + "delta", "it is a delta");
  expect_refusal(command + "base --update delta --update delta", "applied already");
  expect_refusal(command + "base --input table --bags 2", "excludes");
  expect_refusal(command + "base --bags 2000000000", "the count of bags");
  expect_refusal("bagjit-bench model base --output base", "must not be the model");
}

}  // namespace
}  // namespace bagjit::cli_test
