// Saving and opening model files and deltas.
#include <sys/resource.h>

#include <csignal>

#include "models.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

TEST_F(ModelFiles, SampleWeightsAreRefusedWhereNothingPools) {
  const std::vector<float> rows{1, 2};
  save_model(folder / "model",
             {{{"t", Matrix(rows.data(), 2, 1)}}, {{"f", {.pooling = Pooling::none}}}});
  check_refused(ErrorCode::invalid_argument, {"signature.sample_weights"}, [&] {
    const PreparedModel model(folder / "model", {.sample_weights = Format::fp32});
  });
}

TEST_F(ModelFiles, EveryFormatComesBackWithTheBitsOfQuantizingInMemory) {
  // The last is written in several pieces.
  for (const auto& [rows, width] : {std::pair{0, 4}, {3, 0}, {7, 4}, {2100, 36}}) {
    Random random(rows);
    const Array floats(Format::fp32, random_values(random, rows, width), width);
    Ints indices(rows);
    std::iota(indices.begin(), indices.end(), 0);
    const Request request{indices, Bags::fixed(1, rows)};
    for (const Format format : every_format()) {
      SCOPED_TRACE(text(name(format), ", ", rows, " rows"));
      const Array packed(format, rows, width);
      Table expected = packed.matrix();
      if (format >= Format::fp8_e4m3) expected.scale = fp8_scale(floats.matrix(), format);
      if (format <= Format::fp64) convert(floats.vector(), packed.vector(), one_thread);
      if (format > Format::fp64)
        quantize_scaled(floats.matrix(), expected.scale, packed.matrix(), one_thread);

      const std::uint64_t version =
          save_model(folder / "model", {{{"t", floats.matrix(), format}}}, one_thread);
      EXPECT_EQ(save_model(folder / "packed", {{{"t", expected}}}), version);
      EXPECT_TRUE(folder.read("model") == folder.read("packed"));
      for (const Loading loading : loadings) {
        const ModelFile file(folder / "model", loading);
        const Table& table = file.model().tables.at(0).table;
        EXPECT_EQ(file.version(), version);
        EXPECT_EQ(table.scale, expected.scale);
        const auto* const bytes = static_cast<const std::byte*>(table.weight.data);
        EXPECT_TRUE(std::equal(bytes, bytes + rows * row_bytes(format, width),
                               static_cast<const std::byte*>(expected.weight.data)));
        output_of(PreparedModel(folder / "model", {}, loading), 1, request)
            .check_same_bits(output_of(PreparedForward({&expected, 1}, {}, {}), 1, request));
      }
    }
  }
}

TEST_F(ModelFiles, KeysAndFeaturesComeBack) {
  Trained trained;
  trained.train();
  for (ModelTable& table : trained.model.tables) table.saved_as.reset();
  trained.model.features[0].name = "caf\xc3\xa9 \"\n";
  save_model(folder / "model", trained.model);
  const PreparedModel served(folder / "model");
  EXPECT_EQ(served.features()[0].name, trained.model.features[0].name);
  EXPECT_EQ(served.features()[2].first, 2 * Trained::width);
  EXPECT_EQ(served.features()[2].width, Trained::width);
  const auto [indices, offsets] = trained.draw_request(9);
  const Request request{indices, Bags::offsets(offsets)};
  output_of(served, 9, request).check_same_bits(output_of(forward_of(trained.model), 9, request));
}

TEST_F(ModelFiles, BasePlusDeltasEqualAFreshExportByteForByte) {
  for (const Loading loading : loadings) {
    Trained trained;
    ModelExporter exporter;
    exporter.save(folder / "base", trained.model);
    const std::string base = folder.read("base");
    PreparedModel served(folder / "base", {}, loading);
    std::vector<std::string> deltas;
    for (int round = 0; round < 8; ++round) {
      if (round != 3) trained.train();
      // Doubling an FP8 table changes its scale, and none of its bytes.
      for (const ModelTable& each : trained.model.tables) {
        auto* const values = static_cast<float*>(const_cast<void*>(each.table.weight.data));
        if (round != 3 || each.saved_as < Format::fp8_e4m3) continue;
        for (float& value : std::span(values, Trained::rows * Trained::width)) value *= 2;
      }
      const std::string& delta = deltas.emplace_back(text("delta ", round));
      EXPECT_EQ(exporter.save_delta(folder / delta, trained.model) == 0, round == 3);
      EXPECT_LT(folder.read(delta).size(), base.size());
      ModelFile file(folder / "base", loading);
      for (const std::string& each : deltas) file.apply(folder / each);
      served.update(folder / delta);

      const std::uint64_t version = save_model(folder / "fresh", trained.model);
      save_model(folder / "followed", file.model());
      EXPECT_TRUE(folder.read("fresh") == folder.read("followed")) << round;
      EXPECT_EQ(std::tuple(exporter.version(), file.version(), served.version()),
                std::tuple(version, version, version));
      const auto [indices, offsets] = trained.draw_request(9);
      const Request request{indices, Bags::offsets(offsets)};
      output_of(served, 9, request)
          .check_same_bits(output_of(PreparedModel(folder / "fresh"), 9, request));
    }
    EXPECT_TRUE(folder.read("base") == base);
  }
}

TEST_F(ModelFiles, NoDeltaLeavesAPreparedOperationWithAnOldScale) {
  std::vector<float> values{1, 2, 4, 8, 16};
  const Model model{{{"t", Matrix(values.data(), 5, 1), Format::fp8_e4m3}}};
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  values[0] = 3;
  exporter.save_delta(folder / "same scale", model);
  const std::uint64_t version = exporter.version();
  values[4] = 64;
  exporter.save_delta(folder / "other scale", model);

  const Ints all{0, 1, 2, 3, 4};
  const auto sum_by = [&](const PreparedForward& prepared) {
    float sum = 0;
    prepared.run({all, Bags::fixed(1, 5)}, {&sum, 1, 1});
    return sum;
  };
  ModelFile file(folder / "base");
  const PreparedForward earlier = forward_of(file.model());
  file.apply(folder / "same scale");
  check_refused(ErrorCode::wrong_base, {"scale of table", "open the file again"},
                [&] { file.apply(folder / "other scale"); });
  EXPECT_EQ(file.version(), version);
  EXPECT_EQ(sum_by(earlier), 33);

  ModelFile again(folder / "base");
  again.apply(folder / "same scale");
  again.apply(folder / "other scale");
  EXPECT_EQ(sum_by(forward_of(again.model())), 81);
}

TEST_F(ModelFiles, AnUpdateThatDoesNotFitIsRefusedAndChangesNothing) {
  save_chain();
  save_model(folder / "other", model_of(uniform_rows(Format::fp16, {1, 1, 1, 1, 1})));
  save_model(folder / "narrow", model_of(uniform_rows(Format::fp32, {1, 2, 4, 8, 16}, 3)));
  PreparedModel served(folder / "base");
  const auto check = [&](const std::string& path, ErrorCode code, const char* phrase) {
    const std::pair before(served.version(), sum_of_all_five(served));
    check_refused(code, {path, phrase}, [&] { served.update(path); });
    EXPECT_EQ(std::pair(served.version(), sum_of_all_five(served)), before);
  };
  check(folder / "second", ErrorCode::wrong_base, "out of order");
  check(folder / "narrow", ErrorCode::wrong_base, "features differ");
  check(folder / "missing", ErrorCode::file_system, "No such file");
  served.update(folder / "first");
  EXPECT_EQ(sum_of_all_five(served), 34);
  check(folder / "first", ErrorCode::wrong_base, "applied already");

  std::string damaged = folder.read("second");
  damaged.back() ^= 1;
  check(folder.write("damaged", damaged), ErrorCode::bad_file, "damaged");
  check(folder.write("short", damaged.substr(0, damaged.size() - 1)), ErrorCode::bad_file,
        "truncated");
  const auto row_numbers = [](const Ints& rows) {
    return std::string(reinterpret_cast<const char*>(rows.data()), 8 * rows.size());
  };
  for (const Ints& rows : {Ints{4, 3}, Ints{3, 3}, Ints{3, 5}, Ints{-1, 4}})
    check(edited("second", row_numbers({3, 4}), row_numbers(rows)), ErrorCode::bad_file, "ascend");
  check(edited("second", "sum", "max"), ErrorCode::bad_file, "changes the features");
  served.update(folder / "second");
  EXPECT_EQ(sum_of_all_five(served), 40);

  served.update(folder / "other");
  EXPECT_EQ(sum_of_all_five(served), 5);
  check(folder / "first", ErrorCode::wrong_base, "another base");
}

TEST_F(ModelFiles, ADamagedFileNamesItsCause) {
  save_chain();
  const auto check = [](const std::string& path, const char* phrase, Loading loading = {}) {
    check_refused(ErrorCode::bad_file, {path, phrase}, [&] { ModelFile(path, loading); });
    check_refused(ErrorCode::bad_file, {path, phrase}, [&] { PreparedModel(path, {}, loading); });
  };
  std::string bytes = folder.read("base");
  for (std::size_t size = 0; size < bytes.size(); size += 7)
    check(folder.write("short", bytes.substr(0, size)), "truncated", loadings[size % 2]);
  check(folder.write("long", bytes + "xy"), "belong to no tensor");
  check(folder.write("text", "userId,movieId,rating\n"), "not safetensors");
  check(folder / "first", "it is a delta");
  check(edited("base", "bagjit.model", "others.model"), "not saved as a bagjit model");
  check(edited("base", R"(format_version\":1)", R"(format_version\":3)"), "reads up to 2");
  check(edited("base", "fp32", "fp33"), "not \"fp33\"");
  check(edited("base", "fp32", "bf16"), "its description needs");
  check(edited("base", R"(rows\":5)", R"(rows\":6)"), "its description needs");
  check(edited("base", R"(table\":0)", R"(table\":1)"), "no such table");
  check(edited("base", "table.weight", "table.height"), "is missing");
  check(edited("base", "pooling", "cooling"), "lacks pooling");
  check(edited("base", "sum", "max"), "the header was changed");
  bytes.back() ^= 1;
  for (const Loading loading : loadings)
    check(folder.write("flipped", bytes), "do not match their hash", loading);
  check_refused(ErrorCode::file_system, {"directory"}, [&] { ModelFile(folder / "."); });
  std::string accents;
  while (accents.size() < 200) accents += "\xc3\xa9";
  check_refused(ErrorCode::file_system, {"...\xc3\xa9", "No such file"},
                [&] { ModelFile(folder / (accents + "x")); });
  check_refused(ErrorCode::bad_file, {"not a delta"},
                [&] { ModelFile(folder / "base").apply(folder / "base"); });
}

TEST_F(ModelFiles, AModelThatCannotBeSavedIsRefusedAndCountsForNothing) {
  const Array table = powers_of_two();
  const ModelTable named{"t", table.matrix()};
  const auto check = [&](ErrorCode code, const char* phrase, const Model& model) {
    check_refused(code, {phrase}, [&] { save_model(folder / "model", model); });
  };
  using enum ErrorCode;
  check(invalid_argument, "table", {});
  check(invalid_argument, "the same name", {{named, named}});
  check(invalid_argument, "UTF-8", {{{"\xff", table.matrix()}}});
  check(invalid_argument, "1024 bytes", {{{std::string(1025, 'x'), table.matrix()}}});
  check(invalid_argument, "no such table", {{named}, {{"f", {.table = 1}}}});
  check(invalid_argument, "padding_idx", {{named}, {{"f", {.padding_idx = 5}}}});
  check(invalid_argument, "whole_values", {{named}, {{"f", {.whole_values = true}}}});
  check(invalid_argument, "width", {{{"t", table.matrix(), Format::int4}}});
  const Array broken = uniform_rows(Format::fp32, {1, 2, NAN, 8, 16});
  check(unrepresentable, "row 2", {{{"t", broken.matrix(), Format::int8}}});
  EXPECT_EQ(folder.count_files(), 0);

  ModelExporter exporter;
  check_refused(wrong_base, {"needs a base"},
                [&] { exporter.save_delta(folder / "d", {{named}}); });
  exporter.save(folder / "base", {{named}});
  table.floats()[0] = 3;
  check_refused(wrong_base, {"format"}, [&] {
    exporter.save_delta(folder / "delta", {{{"t", table.matrix(), Format::bf16}}});
  });
  check_refused(file_system, {"No such file"},
                [&] { exporter.save_delta(folder / "no/delta", {{named}}); });
  EXPECT_EQ(exporter.save_delta(folder / "delta", {{named}}), 1);
  ModelFile(folder / "base").apply(folder / "delta");
}

// A limit on the size of files stops the save in its middle, with an error or with a signal.
TEST_F(ModelFiles, AFullDiskOrAKillDuringASaveLeavesTheEarlierFile) {
  save_model(folder / "model", model_of(powers_of_two()));
  const std::string earlier = folder.read("model");
  const Array large = uniform_rows(Format::fp32, Values(1000, 1));
  for (const bool killed : {false, true}) {
    const pid_t child = fork();
    if (child == 0) {
      const rlimit limit{50'000, 50'000};
      setrlimit(RLIMIT_FSIZE, &limit);
      std::signal(SIGXFSZ, killed ? +[](int) { raise(SIGKILL); } : SIG_IGN);
      run_and_exit([&] {
        check_refused(ErrorCode::file_system, {"cannot write", "too large"},
                      [&] { save_model(folder / "model", model_of(large), one_thread); });
        _exit(0);
      });
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, killed ? SIGKILL : 0);
    EXPECT_TRUE(folder.read("model") == earlier);
    EXPECT_EQ(folder.count_files(), killed ? 2 : 1);
  }
  const PreparedModel served(folder / "model");
  save_model(folder / "model", model_of(large), one_thread);
  EXPECT_EQ(folder.count_files(), 1);
  EXPECT_EQ(sum_of_all_five(served), 31);
  EXPECT_EQ(sum_of_all_five(PreparedModel(folder / "model")), 5);
}

TEST_F(ModelFiles, SavingCopiesNoTableAndAMappedOneStaysInTheFilesPages) {
  if (sanitized) GTEST_SKIP() << "a sanitizer has memory of its own";
  in_fresh_process([] {
    const Folder own;
    constexpr std::int64_t rows = 1 << 16, width = 256, little = 8 << 20;  // of 64 MiB
    const std::vector<float> values(rows * width, 1);
    const Matrix table(values.data(), rows, width);
    const std::int64_t peak = memory("VmHWM");
    ModelExporter().save(own / "model", {{{"t", table}}});
    save_model(own / "packed", {{{"t", table, Format::int8}}}, one_thread);
    require(memory("VmHWM") - peak < little, "saving took ", memory("VmHWM") - peak, " bytes");

    const std::int64_t private_bytes = memory("RssAnon");
    const PreparedModel served(own / "model", {}, Loading::mapped);
    Ints indices(rows);
    std::iota(indices.begin(), indices.end(), 0);
    require(output_of(served, 1, {indices, Bags::fixed(1, rows)}).at(0, 0) == rows, "a wrong sum");
    require(memory("RssAnon") - private_bytes < little, "the table was copied");
  });
}

}  // namespace
}  // namespace bagjit::test
