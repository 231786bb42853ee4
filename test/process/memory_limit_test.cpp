// Models under a memory limit give the bits of those in memory, and keep within it.
#include <functional>

#include "limited_models.hpp"
#include "support/fresh_process.hpp"

namespace bagjit::test {
namespace {

// Tables of one format, with each kind of key and each pooling.
class EveryKey {
 public:
  static constexpr std::int64_t rows = 1500, width = 24, first_id = 7'000'000'000;

  explicit EveryKey(Format format) {
    for (float& value : weight_) value = static_cast<float>(random_.uniform());
    for (std::int32_t& row : row_map_)
      row = static_cast<std::int32_t>(random_.between(-1, rows - 1));
    for (const char* name : {"plain", "hashed", "ids", "pruned"})
      model.tables.push_back({name, Matrix(weight_.data(), rows, width), format});
    model.tables[1].table.hashed = true;
    model.tables[2].ids = ids_;
    model.tables[2].table.default_row = true;
    model.tables[3].table.row_map = row_map_;
    for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
      for (std::int64_t t = 0; t < 4; ++t) {
        Feature feature{t, pooling};
        if (pooling == Pooling::mean) feature.padding_idx = t == 2 ? first_id + 1 : 1;
        model.features.push_back({text("feature ", model.features.size()), feature});
      }
    }
    weight_[0] = 1;  // so that an FP8 scale stays
  }

  void train() {
    for (int i = 0; i < 12; ++i) weight_[random_.between(1, 40 * width)] *= 0.5F;
    weight_.back() *= 0.5F;
    ids_[random_.between(2, 40)] += rows * random_.between(1, 1000);
  }

  // Half of them are among the first rows, which change.
  Ints draw(std::int64_t feature, std::int64_t count) {
    Ints indices = draw_rows(random_, count, rows);
    for (std::int64_t& index : indices)
      index = (random_.chance(0.5) ? index % 40 : index) + (feature % 4 == 2 ? first_id : 0);
    return indices;
  }

  Model model;

 private:
  Random random_{3};
  std::vector<float> weight_ = std::vector<float>(rows * width);
  Ints ids_ = rows_from(first_id, rows - 100);
  std::vector<std::int32_t> row_map_ = std::vector<std::int32_t>(rows);
};

// Some features are shared, some have choices, and the others a bag for each sample.
void check_same_lookups(EveryKey& source, const PreparedModel& served, const PreparedModel& whole,
                        std::int64_t samples) {
  const Ints choices = [&] {
    Random random(samples);
    return draw_rows(random, samples, 2);
  }();
  std::vector<Ints> indices;
  std::vector<FeatureInput> inputs;
  for (std::int64_t f = 0; f < 12; ++f) {
    const std::int64_t bags = f % 5 == 0 ? 1 : f % 5 == 1 ? 2 : samples;
    indices.push_back(source.draw(f, 5 * bags));
    inputs.push_back({indices.back(), Bags::fixed(bags, 5), {}, f % 5 == 0});
    if (f % 5 == 1) inputs.back().choices = choices;
  }
  const Request request{.by_feature = inputs};
  if (samples == 1) served.prefetch(request);
  output_of(served, samples, request).check_same_bits(output_of(whole, samples, request));
}

void check_same_scores(EveryKey& source, const PreparedModel& served, const PreparedModel& whole) {
  Random random(1);
  const Array queries(Format::fp32, random_values(random, 2, EveryKey::width), EveryKey::width);
  for (std::int64_t f = 0; f < 4; ++f) {
    const Ints indices = source.draw(f, 1200);
    const auto scores_of = [&](const PreparedModel& model) {
      const Array some(Format::fp32, 1, 1200), all(Format::fp32, 2, EveryKey::rows);
      model.score(f, indices, Bags::fixed(2, 600), queries.matrix(), some.vector());
      if (f != 2) model.score_all(f, queries.matrix(), all.matrix());
      return Arrays{some, f != 2 ? all : some};
    };
    const Arrays got = scores_of(served), right = scores_of(whole);
    for (const int i : {0, 1}) got[i].check_same_bits(right[i]);
  }
}

using MemoryLimit = ModelFiles;

TEST_F(MemoryLimit, EveryFormatAndKeyGivesTheSameBitsThroughUpdates) {
  for (int turn = 0; const Format format : every_format()) {
    SCOPED_TRACE(name(format));
    EveryKey source(format);
    const Folder own;
    ModelExporter exporter;
    exporter.save(own / "base", source.model);
    const std::int64_t table_bytes = EveryKey::rows * row_bytes(format, EveryKey::width);
    const Execution execution{.threads = 1 + turn++ % 2};
    PreparedModel served =
        limited(own / "base", least_limit(own / "base") + 2 * table_bytes, {}, execution);
    PreparedModel whole(own / "base");
    for (int round = 0; round < 4; ++round) {
      for (const std::int64_t samples : {1, 9, round == 1 ? 150 : 2})
        check_same_lookups(source, served, whole, samples);
      if (round == 2) check_same_scores(source, served, whole);
      source.train();
      const std::string path = own / text(round);
      round == 2 ? exporter.save(path, source.model)
                 : void(exporter.save_delta(path, source.model));
      served.update(path);
      whole.update(path);
      EXPECT_EQ(served.cache_counts().changed_share > 0, round != 2);
    }
    EXPECT_GT(served.cache_counts().misses, 1000);
    EXPECT_EQ(served.counts()[2].ids, whole.counts()[2].ids);
    EXPECT_EQ(served.counts()[2].unknown, whole.counts()[2].unknown);
  }
}

TEST_F(MemoryLimit, SmallTablesStayWholeAndCountsTellTheRest) {
  const Numbered large(4000), small(50);
  Model model = large.model();
  model.tables.push_back({"small", small.model().tables[0].table});
  model.features = {{"large", {0}},
                    {.name = "small", .feature = {1}},
                    {"again", {0, Pooling::none}, false, true}};
  save_model(folder / "model", model);
  const PreparedModel served = limited(folder / "model", 200'000, {.skip_bad_indices = true});
  const Ints pooled{3000, 7, 3000, 4000}, few{1, 2, 3, 49}, sequence{7, 2000};
  const std::vector<FeatureInput> inputs{
      {pooled, Bags::fixed(1, 4)}, {few, Bags::fixed(1, 4)}, {sequence, Bags::fixed(2, 1)}};
  const Array output(Format::fp32, 1, 128), rows(Format::fp32, 2, 64);
  const MutableMatrix sequences[]{rows.matrix()};
  const auto counts = [&] {
    const CacheCounts all = served.cache_counts();
    return Ints{all.hits, all.misses, all.bytes_read};
  };
  served.prefetch({.by_feature = inputs});
  EXPECT_EQ(counts(), (Ints{0, 0, 0}));
  for (const Ints& expected : {Ints{1, 4, 3072}, Ints{6, 4, 3072}}) {
    EXPECT_EQ(served.run({.by_feature = inputs}, output.matrix(), sequences).skipped, 1);
    EXPECT_EQ((Values{output.at(0, 0), output.at(0, 64)}), (Values{6007, 55}));
    EXPECT_EQ(row_values(rows), (Values{7, 2000}));
    EXPECT_EQ(counts(), expected);
  }
}

TEST_F(MemoryLimit, HotRowsOutlastAScanAndARequestMayExceedTheCache) {
  save_model(folder / "model", Numbered(8000).model());
  const PreparedModel served = limited(folder / "model", 200'000);
  const Ints hot = rows_from(0, 100, 71), all = rows_from(0, 8000);
  for (int i = 0; i < 8; ++i) Numbered::look_up(served, hot);
  EXPECT_EQ(Numbered::look_up(served, all), all);
  for (int i = 0; i < 20; ++i) Numbered::look_up(served, rows_from(100 * i, 100));
  const std::int64_t misses = served.cache_counts().misses;
  EXPECT_EQ(Numbered::look_up(served, hot), hot);
  EXPECT_EQ(served.cache_counts().misses, misses);
  check_refused(ErrorCode::bad_index, {"indices[1] = 8000"}, [&] {
    Numbered::look_up(served, {5, 8000});
  });
}

TEST_F(MemoryLimit, TheLeastLimitServesAndJoinsPieces) {
  save_model(folder / "model", Numbered(8000).model());
  const PreparedModel served = limited(folder / "model", least_limit(folder / "model"));
  Random random(1);
  for (int i = 0; i < 20; ++i) {
    const Ints wanted = draw_rows(random, 10, 8000);
    ASSERT_EQ(Numbered::look_up(served, wanted), wanted);
  }
  EXPECT_EQ(Numbered::look_up(served, {7999}), Ints{7999});
  EXPECT_GT(served.cache_counts().bytes_read, 4096 * served.cache_counts().misses);
}

TEST_F(MemoryLimit, DeltasTakeTheCachesRoomUntilAWholeModelFreesIt) {
  Numbered table(4000);
  ModelExporter exporter;
  exporter.save(folder / "base", table.model());
  PreparedModel served = limited(folder / "base", 200'000);
  Ints expected = rows_from(0, 4000);
  const Ints all = expected;
  const auto change = [&](std::int64_t first, const std::string& name) {
    for (std::int64_t row = first; row < first + 100; ++row) table.set(row, ++expected[row] - row);
    exporter.save_delta(folder / name, table.model());
  };
  for (int turn = 0; turn < 10; ++turn) {
    change(turn / 2 * 100, text(turn));
    served.update(folder / text(turn));
    ASSERT_EQ(Numbered::look_up(served, all), expected);
  }
  EXPECT_GT(served.cache_counts().changed_share, 0.9);
  const Ints before = expected;
  change(500, "too many");
  check_refused(ErrorCode::out_of_memory, {"memory_limit = 200000", "numbered", "would change 600"},
                [&] { served.update(folder / "too many"); });
  EXPECT_EQ(Numbered::look_up(served, all), before);
  save_model(folder / "whole", table.model());
  served.update(folder / "whole");
  change(600, "later");
  served.update(folder / "later");
  EXPECT_EQ(Numbered::look_up(served, all), expected);
}

TEST_F(MemoryLimit, ATableWithIdsMayGrowShrinkAndChangeItsCapacityWhileItIsRead) {
  Numbered table(6000);
  const Ints ids = rows_from(100, 6000), asked = rows_from(95, 2400);
  std::string attachment;
  const auto model_of_size = [&](std::int64_t used, std::int64_t capacity) {
    Model model = table.model();
    model.tables[0].table.weight.rows = capacity;
    model.tables[0].table.default_row = true;
    model.tables[0].ids = std::span(ids).first(used);
    model.attachments["layers"] = attachment;
    return model;
  };
  ModelExporter exporter;
  exporter.save(folder / "base", model_of_size(2000, 2050));
  Gate gate;
  PreparedModel served =
      limited(folder / "base", least_limit(folder / "base") + 450'000, {}, {.executor = &gate});
  PreparedModel whole(folder / "base");
  const Ints many(40'000, 101);
  int turn = 0;
  for (const auto& [used, capacity] :
       {std::pair(2030, 2050), {1900, 2050}, {2200, 3000}, {1950, 1960}, {2100, 2101}}) {
    table.set(1, ++turn);
    attachment.resize(10'000 * turn, 'a');
    exporter.save_delta(folder / text(turn), model_of_size(used, capacity));
    whole.update(folder / text(turn));
    const auto check = [&] {
      require(Numbered::look_up(served, asked) == Numbered::look_up(whole, asked), "turn ", turn);
    };
    gate.update(
        served, folder / text(turn),
        [&] { require(Numbered::look_up(served, many).back() == turn, "the old run"); }, check);
    check();
  }
  EXPECT_GT(served.cache_counts().misses, 2000);
  attachment.resize(500'000);
  exporter.save_delta(folder / "large", model_of_size(2100, 2101));
  check_refused(ErrorCode::out_of_memory, {"memory_limit", "attachments"},
                [&] { served.update(folder / "large"); });
}

TEST_F(MemoryLimit, AFileWithoutPiecesIsCheckedOnOpeningAndThenPieceByPiece) {
  save_model(folder / "model", Numbered(250).model());
  std::string bytes = folder.read("model");
  ASSERT_NE(bytes.find(R"(format_version\":1)"), std::string::npos);
  const PreparedModel served = limited(folder / "model", 20'000);
  EXPECT_EQ(Numbered::look_up(served, rows_from(0, 240)), rows_from(0, 240));
  bytes.back() ^= 1;
  folder.write("model", bytes);
  check_refused(ErrorCode::bad_file, {"rows 248 to 249"},
                [&] { Numbered::look_up(served, {248}); });
  check_refused(ErrorCode::bad_file, {"damaged"}, [&] { limited(folder / "model", 20'000); });
}

TEST_F(MemoryLimit, TheStoredFormOfPiecesStays) {
  const std::string fixture = BAGJIT_TEST_FIXTURES "/models/pieces.safetensors";
  const Numbered table(400);
  const Ints ids = rows_from(1000, 257);
  Model model = table.model();
  model.tables[0].ids = ids;
  model.tables[0].table.default_row = true;
  save_model(folder / "again", model);
  EXPECT_TRUE(folder.read("again") == text(std::ifstream(fixture).rdbuf()));
  const PreparedModel served = limited(fixture, least_limit(fixture));
  EXPECT_EQ(Numbered::look_up(served, {1003, 1256, 5}), (Ints{3, 256, 399}));
  EXPECT_EQ(served.cache_counts().misses, 2);
}

TEST_F(MemoryLimit, ResidentMemoryStaysWithinIt) {
  if (BAGJIT_TEST_SANITIZED) GTEST_SKIP() << "the sanitizers take memory of their own";
  constexpr std::int64_t rows = 120'000, limit = 9 << 20;
  save_model(folder / "model", Numbered(rows).model());
  Numbered::look_up(limited(folder / "model", limit), rows_from(0, 256));
  const std::int64_t before = memory("RssAnon");
  const PreparedModel served = limited(folder / "model", limit);
  for (std::int64_t first = 0; first < rows; first += 250)
    Numbered::look_up(served, rows_from(first, 250));
  EXPECT_LT(memory("RssAnon") - before, limit);
  EXPECT_GT(memory("RssAnon") - before, limit * 3 / 4);
}

TEST_F(MemoryLimit, WhatCannotFitIsRefusedByName) {
  const Numbered table(4000);
  save_model(folder / "model", table.model());
  check_refused(invalid, {"memory_limit = -1"}, [&] { limited(folder / "model", -1); });
  check_refused(invalid, {"memory_limit", "mapped"}, [&] {
    PreparedModel(folder / "model", {},
                  ModelOptions{.loading = Loading::mapped, .memory_limit = 1 << 20});
  });
  const PreparedModel fits = limited(folder / "model", 1 << 30);
  EXPECT_EQ(Numbered::look_up(fits, {3999}), Ints{3999});
  EXPECT_EQ(fits.cache_counts().misses, 0);

  // With a hole of 8 TiB, which takes no room on the disk either.
  std::error_code unsupported;
  std::filesystem::resize_file(folder / "model", std::int64_t{1} << 43, unsupported);
  if (unsupported) GTEST_SKIP() << unsupported.message();
  const std::vector<std::string> phrases{"8388608 MiB", "machine or container", "memory_limit"};
  check_refused(ErrorCode::out_of_memory, phrases, [&] { PreparedModel(folder / "model"); });
  check_refused(ErrorCode::out_of_memory, phrases, [&] { ModelFile(folder / "model"); });
}

}  // namespace
}  // namespace bagjit::test
