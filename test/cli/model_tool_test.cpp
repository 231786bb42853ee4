// bagjit-model.
#include <nlohmann/json.hpp>
#include <numeric>

#include "bagjit/bagjit.hpp"
#include "harness.hpp"

namespace bagjit::cli_test {
namespace {

class ModelTool : public ProgramTest {
 protected:
  // "base", "d1" and so on, and "fresh". Rows change, ids come and go, and so does an attachment.
  void save_chain(int deltas) {
    std::vector<float> values(64 * 4, 1);
    std::vector<std::int64_t> ids(64);
    std::iota(ids.begin(), ids.end(), 100);
    const Matrix rows(values.data(), 64, 4);
    Model model{{{"caf\xc3\xa9 \"", rows, Format::int8}, {.name = "users", .table = rows}}};
    ModelExporter exporter;
    std::string layers;
    for (int n = 0; n <= deltas; ++n) {
      values[n * 37 % values.size()] += 1;
      ids[n * 5 % 64] = 1000 + n;
      model.tables[1].table.weight.rows = 32 + n / 7 % 3 * 16;
      model.tables[1].ids = std::span(ids).first(10 + n % 23);
      model.attachments["mlp"] = layers = "layers " + std::to_string(n / 2);
      const std::string file = path(n == 0 ? "base" : "d" + std::to_string(n));
      n == 0 ? exporter.save(file, model) : static_cast<void>(exporter.save_delta(file, model));
    }
    save_model(path("fresh"), model);
  }

  template <class Element>
  void write_npy(const std::string& name, const std::string& header,
                 const std::vector<Element>& values) {
    write(name, std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header +
                    std::string(reinterpret_cast<const char*>(values.data()),
                                values.size() * sizeof(Element)));
  }

  void expect_import(const std::string& arguments, const Model& expected) {
    succeed("bagjit-model import --output imported " + arguments);
    save_model(path("expected"), expected);
    EXPECT_TRUE(read_text(path("imported")) == read_text(path("expected"))) << arguments;
  }

  const std::vector<float> eight{1, 2, 3, 4, 5, 6, 7, 8.5};
  const Matrix matrix{eight.data(), 2, 4};
};

TEST_F(ModelTool, CompactingGivesAFreshExportsBytes) {
  save_chain(100);
  const Outcome outcome = shell("bagjit-model compact base d[0-9]* --output base --progress");
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_NE(outcome.err.find("writing: 100%"), std::string::npos);
  EXPECT_TRUE(read_text(path("base")) == read_text(path("fresh")));
}

TEST_F(ModelTool, DeltasThatChangeNothingOrUndoOthersMayComeInAnyOrder) {
  Model model{{{"t", matrix}}};
  ModelExporter exporter;
  exporter.save(path("base"), model);
  std::vector<std::string> names;
  for (const char* layers : {"a", "a", "b", "a", "c"}) {
    model.attachments["mlp"] = layers;
    exporter.save_delta(path(names.emplace_back(std::to_string(names.size()))), model);
  }
  save_model(path("fresh"), model);
  for (const std::string order : {"0 1 2 3 4", "4 3 2 1 0", "0 4 2 1 3", "2 4 0 3 1"}) {
    succeed("bagjit-model compact --output next base " + order);
    EXPECT_TRUE(read_text(path("next")) == read_text(path("fresh"))) << order;
  }
}

TEST_F(ModelTool, ACompactedModelOfTheFirstFormatTakesItsTrainersLaterDeltas) {
  use("test/fixtures/models/base.safetensors", "base");
  use("test/fixtures/models/delta.safetensors", "delta");
  succeed("bagjit-model compact base --output next");
  EXPECT_EQ(succeed("bagjit-model verify next delta"), succeed("bagjit-model verify base delta"));
}

TEST_F(ModelTool, VerifyNoticesEveryKindOfDamage) {
  save_chain(3);
  for (const char* files : {"base", "d2", "base d2 d1 d3"})
    succeed(std::string("bagjit-model verify ") + files);
  expect_refusal("bagjit-model verify base d3 d1", "d3: it leads from");
  expect_refusal("bagjit-model compact base d1 d1 --output out.safetensors", "applied already");
  expect_refusal("bagjit-model compact d1 d2 --output out.safetensors", "it is a delta");
  for (const std::string name : {"base", "d2"}) {
    const MappedFile file = safetensors::map_file(path(name));
    for (const auto& [key, tensor] : file.tensors) {
      std::string bytes = read_text(path(name));
      bytes[tensor.data.data() - static_cast<const std::byte*>(file.pages.get())] ^= 1;
      write("flipped", bytes);
      expect_refusal("bagjit-model verify flipped", "damaged");
    }
  }
  use("test/fixtures/models/nan.safetensors", "nan");
  expect_refusal("bagjit-model verify nan", "NaN");
  use("test/fixtures/models/delta.safetensors", "old");
  expect_refusal("bagjit-model verify old", "name its base");
  EXPECT_EQ(shell("bagjit-model verify missing").status, 1);
  for (const char* wrong : {"", "check base", "verify", "verify base --json", "verify -x base",
                            "compact base", "compact base --output"})
    EXPECT_EQ(shell(std::string("bagjit-model ") + wrong).status, 2) << wrong;
}

TEST_F(ModelTool, InspectListsAModelAndADelta) {
  save_chain(1);
  const auto base = nlohmann::json::parse(succeed("bagjit-model inspect base --json"));
  const auto delta = nlohmann::json::parse(succeed("bagjit-model inspect --json d1"));
  EXPECT_EQ(std::stoull(base["version"].get<std::string>(), nullptr, 16),
            ModelFile(path("base")).version());
  EXPECT_EQ(delta["base"], base["version"]);
  EXPECT_EQ(base["features"][0]["table"], "caf\xc3\xa9 \"");
  EXPECT_EQ(base["tables"][1],
            nlohmann::json::parse(R"({"name": "users", "format": "fp32", "keys": "ids",
    "rows": 32, "width": 4, "ids": 10, "default_row": false, "rows_in_file": 10, "bytes_in_file": 240})"));
  EXPECT_EQ(delta["tables"][0]["rows_in_file"], 1);
  EXPECT_EQ(delta["attachments"][0]["in_file"], false);
  EXPECT_NE(succeed("bagjit-model inspect base").find("\n  users           fp32    ids   32 "),
            std::string::npos);
}

TEST_F(ModelTool, ImportGivesTheBytesOfSavingInEveryFormat) {
  save("t.safetensors",
       {{{"t.weight", tensor("F32", {2, 4}, eight)}, {"bias", tensor("F32", {8}, eight)}}});
  for (int code = 0; code <= static_cast<int>(Format::fp8_tbe); ++code) {
    const auto format = static_cast<Format>(code);
    expect_import(std::string("t.safetensors --format ") + name(format), {{{"t", matrix, format}}});
  }
  write_npy("t.npy", "{'descr': '<f8', 'fortran_order': True, 'shape': (2, 4), }\n",
            std::vector<double>{1, 5, 2, 6, 3, 7, 4, 8.5});
  expect_import("t.npy --format t=int8", {{{"t", matrix, Format::int8}}});
  std::vector<std::uint8_t> packed(2 * row_bytes(Format::int4, 4));
  quantize(matrix, {packed.data(), Format::int4, 2, 4});
  write_npy("p.npy", "{'descr': '|u1', 'fortran_order': False, 'shape': (2, 6), }\n", packed);
  write_npy("ids.npy", "{'descr': '<i4', 'fortran_order': False, 'shape': (2,), }\n",
            std::vector{-7, 9});
  write("mlp", "layers");
  const std::vector<std::int64_t> ids{-7, 9};
  Model model{{{"users", matrix, Format::int4, ids}, {"t", matrix}},
              {{"seen", {1, Pooling::mean, {}, false}}, {"past", {0, Pooling::none}, false, true}},
              {{"mlp", "layers"}}};
  model.tables[1].table.hashed = true;
  expect_import(
      "users=p.npy t.safetensors --packed int4 --ids users=ids.npy --hashed t --attach mlp=mlp "
      "--feature seen=t --feature past=users --pooling mean --pooling past=sequence",
      model);

  const auto refuse = [&](const std::string& arguments, const std::string& cause) {
    expect_refusal("bagjit-model import --output out.safetensors " + arguments, cause);
  };
  refuse("p.npy", "--packed");
  refuse("t.npy --format other=int8", "fits no table");
  refuse("t.npy --format int3", "not a format");
  refuse("t.safetensors --table bias", "no matrix");
  refuse("t.npy t.safetensors", "the same name");
  refuse("t.npy --ids t=p.npy", "2 integers");
  refuse("imported", "a model file already");
  for (const std::string beside : {"t.id_map", "t.weight_scale"}) {
    save("state",
         {{{"t.weight", tensor("F32", {2, 4}, eight)}, {beside, tensor("F32", {8}, eight)}}});
    refuse("state --table t", beside);
  }
  for (const char* header :
       {"{'descr': '>f4', 'fortran_order': False, 'shape': (2, 4)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 5)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-2, -4)}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2, 4", "{'descr':"}) {
    write_npy("bad.npy", header, eight);
    refuse("bad.npy", "bad.npy: ");
  }
}

}  // namespace
}  // namespace bagjit::cli_test
