// Scores on the tables of a served model.
#include "bagjit/bagjit.h"
#include "models.hpp"

namespace bagjit::test {
namespace {

using ServedScores = ModelFiles;
using Floats = std::vector<float>;

// Each feature gives the scores of its table in `file`.
void check_scores_of(const PreparedModel& served, const ModelFile& file) {
  Random random(3);
  const Array queries(Format::fp32, random_values(random, 2, Trained::width), Trained::width);
  for (std::int64_t f = 0; const ModelFeature& named : file.model().features) {
    const Table& table = file.model().tables[named.feature.table].table;
    const FeatureColumns& feature = served.features()[f];
    const bool raw = feature.keys != KeyKind::rows;
    Ints indices(14, 1);  // the first is some features' padding
    for (std::int64_t& index : std::span(indices).subspan(1))
      index = raw ? random.between(-20, 20) : random.between(0, feature.rows - 1);
    Lookups lookups{indices, Bags::fixed(2, 7)};
    if (raw) lookups.padding_idx = named.feature.padding_idx;
    Floats actual(14), expected(14);
    const Report report = served.score(f, indices, lookups.bags, queries.matrix(), actual);
    const Report right = score(table, lookups, queries.matrix(), expected);
    require(actual == expected, named.name, " has other scores");
    require(report.version == file.version() && report.unknown == right.unknown, "a wrong report");
    if (feature.keys != KeyKind::ids) {
      actual = expected = Floats(2 * feature.rows);
      served.score_all(f, queries.matrix(), {actual.data(), 2, feature.rows});
      score_all(table, queries.matrix(), {expected.data(), 2, feature.rows});
      require(actual == expected, named.name, " has other scores of every row");
    }
    ++f;
  }
}

TEST_F(ServedScores, AreThoseOfOneVersionBeforeDuringAndAfterADelta) {
  Trained trained;
  trained.train();
  ModelExporter exporter;
  exporter.save(folder / "base", trained.model);
  Gate gate;
  PreparedModel served(folder / "base", {}, {}, {.executor = &gate});
  check_scores_of(served, ModelFile(folder / "base"));
  const auto request = trained.draw_request(300);
  trained.train();
  exporter.save_delta(folder / "delta", trained.model);
  save_model(folder / "fresh", trained.model);
  const ModelFile fresh(folder / "fresh");
  gate.update(
      served, folder / "delta",
      [&] {
        output_of(served, 300, {request.first, Bags::offsets(request.second)});
      },
      [&] { check_scores_of(served, fresh); });
  check_scores_of(served, fresh);
}

TEST_F(ServedScores, CountAndNameTheirFeatureBesideSequences) {
  const Array rows = powers_of_two(), mapped = uniform_rows(Format::fp32, {3, 5});
  IdMap map(2);
  admit(map, {70, 80});
  Model model{{{"rows", rows.matrix()}, {"mapped", mapped.matrix()}},
              {{"history", {0, Pooling::none}}, {"film", {1}}, {"genre", {0}}}};
  model.tables[1].table.ids = &map;
  model.features[0].sequence = true;
  save_model(folder / "model", model);
  const PreparedModel served(folder / "model");
  const Array query = uniform_rows(Format::fp32, {1});
  Floats scores(2);
  const auto run = [&](std::int64_t feature, const Ints& indices) {
    served.score(feature, indices, Bags::fixed(1, 2), query.matrix(), scores);
    return scores;
  };
  EXPECT_EQ(run(0, {4, 0}), (Floats{592, 37}));
  EXPECT_EQ(run(1, {80, 90}), (Floats{185, 0}));
  EXPECT_EQ(run(2, {1, 2}), (Floats{74, 148}));
  EXPECT_EQ(served.counts()[1].ids, 2);
  EXPECT_EQ(served.counts()[1].unknown, 1);
  check_refused(ErrorCode::bad_index, {"genre", "indices[1] = 5"}, [&] { run(2, {1, 5}); });
  check_refused(invalid, {"feature = 3"}, [&] { run(3, {1, 1}); });
  check_refused(ErrorCode::unsupported, {"film"}, [&] {
    served.score_all(1, query.matrix(), {scores.data(), 1, 2});
  });
}

TEST_F(ServedScores, InC) {
  const Array table = powers_of_two(), query = uniform_rows(Format::fp32, {1});
  const std::uint64_t version = save_model(folder / "model", model_of(table));
  bagjit_signature signature{};
  signature.struct_size = sizeof signature;
  bagjit_prepared_model* model = nullptr;
  ASSERT_EQ(bagjit_prepared_model_open((folder / "model").c_str(), &signature, 0, nullptr, &model),
            BAGJIT_OK);
  const std::array<std::int16_t, 2> listed{4, 1};
  const bagjit_indices indices{listed.data(), BAGJIT_INDEX_INT16, 2};
  const bagjit_bags bags{BAGJIT_BAGS_FIXED, {}, 1, 2};
  const bagjit_matrix queries{query.floats().data(), BAGJIT_FORMAT_FP32, 1, example_width,
                              BAGJIT_DENSE};
  Floats some(2), all(5);
  const bagjit_mutable_vector scores{some.data(), BAGJIT_FORMAT_FP32, 2};
  const bagjit_mutable_matrix every{all.data(), BAGJIT_FORMAT_FP32, 1, 5, BAGJIT_DENSE};
  bagjit_report report{sizeof report, 0, 0, 0};
  EXPECT_EQ(bagjit_prepared_model_score(model, 0, &indices, &bags, &queries, &scores, &report),
            BAGJIT_OK);
  EXPECT_EQ(bagjit_prepared_model_score_all(model, 0, &queries, &every, nullptr), BAGJIT_OK);
  EXPECT_EQ(some, (Floats{592, 74}));
  EXPECT_EQ(all, (Floats{37, 74, 148, 296, 592}));
  EXPECT_EQ(report.version, version);
  bagjit_prepared_model_destroy(model);
}

}  // namespace
}  // namespace bagjit::test
