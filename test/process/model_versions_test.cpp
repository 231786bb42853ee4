// What a version holds besides rows, and what a run says of it.

#include "models.hpp"

namespace bagjit::test {
namespace {

class ModelVersions : public ModelFiles {
 protected:
  // The extended code of a refused update.
  ErrorCode refusal_of(PreparedModel& served, const std::string& name) {
    try {
      served.update(folder / name);
    } catch (const Error& error) {
      require(error.code() == ErrorCode::wrong_base, error.what());
      return error.exact_code();
    }
    throw Mismatch(name + " was taken");
  }

  std::vector<float> values{1, 2, 4, 8, 16};
  Model model{{{"t", Matrix(values.data(), 5, 1)}}};
};

TEST_F(ModelVersions, AttachmentsCountInTheVersionAndADeltaHasOnlyThoseThatChanged) {
  const std::uint64_t bare = save_model(folder / "bare", model);
  const std::string large(3 << 20, 'x'), with_zero("a\0b", 3);
  model.attachments = {{"large", large}, {"mlp", with_zero}, {"", ""}, {"gone", "soon"}};
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  EXPECT_NE(exporter.version(), bare);
  model.attachments["mlp"] = "a?b";
  model.attachments["t"] = "new";
  model.attachments.erase("gone");
  EXPECT_EQ(exporter.save_delta(folder / "delta", model), 0);
  EXPECT_LT(folder.read("delta").size(), 2000);
  EXPECT_EQ(save_model(folder / "fresh", model), exporter.version());
  for (const Loading loading : loadings) {
    ModelFile file(folder / "base", loading);
    EXPECT_EQ(file.model().attachments.at("mlp"), with_zero);
    file.apply(folder / "delta");
    EXPECT_TRUE(file.model().attachments == model.attachments);
    save_model(folder / "followed", file.model());
    EXPECT_TRUE(folder.read("followed") == folder.read("fresh"));
    check_refused(ErrorCode::bad_file, {"gone.attachment", "damaged"},
                  [&] { ModelFile(edited("base", "soon", "moon"), loading); });
  }
  check_refused(ErrorCode::bad_file, {"mlp.attachment", "damaged"},
                [&] { PreparedModel(folder / "base").update(edited("delta", "a?b", "a!b")); });
  model.attachments = {{"\xff", ""}};
  check_refused(ErrorCode::invalid_argument, {"UTF-8"}, [&] { save_model(folder / "x", model); });
}

TEST_F(ModelVersions, AServerBuildsItsObjectFirstAndMayRefuse) {
  ModelExporter exporter;
  model.attachments["mlp"] = "one";
  exporter.save(folder / "base", model);
  const std::uint64_t first = exporter.version();
  values[0] = 3;
  exporter.save_delta(folder / "rows", model);
  save_model(folder / "same again", model);
  values[0] = 5;
  model.attachments["mlp"] = "two";
  exporter.save_delta(folder / "both", model);

  std::optional<PreparedModel> served;
  bool refuses = false;
  const auto build = [&](const NewVersion& next) -> std::shared_ptr<void> {
    EXPECT_EQ(next.previous != nullptr, served.has_value());
    if (refuses) throw std::system_error(EDOM, std::generic_category());
    if (next.same_attachments) return next.previous;
    EXPECT_TRUE(!served || served->version() != next.version);
    return std::make_shared<std::string_view>(next.attachments.at("mlp"));  // it keeps no copy
  };
  served = PreparedModel(folder / "base", {}, {.build = build});
  float row = 0;
  const auto run = [&] { return served->run({Ints{0}, Bags::fixed(1, 1)}, {&row, 1, 1}); };
  const auto text_of = [](const ModelReport& report) {
    return *static_cast<std::string_view*>(report.object.get());
  };
  std::optional<ModelReport> earliest = run();
  EXPECT_EQ(earliest->version, first);
  const void* const object = earliest->object.get();
  earliest.reset();
  for (const char* name : {"rows", "same again"}) {
    served->update(folder / name);
    EXPECT_EQ(run().object.get(), object);
    EXPECT_EQ(text_of(run()), "one");
  }
  const ModelReport before = run();
  refuses = true;
  for (const char* name : {"both", "base"})
    EXPECT_THROW(served->update(folder / name), std::system_error);
  const std::uint64_t still = run().version;
  EXPECT_EQ(std::pair(still, row), std::pair(before.version, 3.0F));
  refuses = false;
  served->update(folder / "both");
  const ModelReport after = run();
  served.reset();
  EXPECT_EQ(std::tuple(after.version, row, text_of(after)),
            std::tuple(exporter.version(), 5, "two"));
  EXPECT_EQ(text_of(before), "one");
}

TEST_F(ModelVersions, AnObjectThatOutlivesItsVersionKeepsItsAttachmentsAndNoOthers) {
  ModelExporter exporter;
  model.attachments["mlp"] = "first";
  exporter.save(folder / "base", model);
  std::vector<std::weak_ptr<const void>> owners;
  const auto build = [&](const NewVersion& next) -> std::shared_ptr<void> {
    owners.emplace_back(next.owner);
    if (next.previous != nullptr) return next.previous;
    return std::make_shared<std::string_view>(next.attachments.at("mlp"));
  };
  PreparedModel served(folder / "base", {}, {.build = build});
  for (const char* layers : {"second", "third"}) {
    model.attachments["mlp"] = layers;
    exporter.save_delta(folder / layers, model);
    served.update(folder / layers);
  }
  ASSERT_FALSE(owners[0].expired());
  EXPECT_TRUE(owners[1].expired());
  float row = 0;
  const ModelReport report = served.run({Ints{0}, Bags::fixed(1, 1)}, {&row, 1, 1});
  EXPECT_EQ(*static_cast<std::string_view*>(report.object.get()), "first");
}

TEST_F(ModelVersions, ADeltaThatWasAppliedAndOneThatIsEarlyHaveCodesOfTheirOwn) {
  ModelExporter exporter, rival;
  exporter.save(folder / "0", model);
  rival.save(folder / "0", model);
  for (int n = 1; n <= 4; ++n) {
    values[0] += 1;
    exporter.save_delta(folder / text(n), model);
    if (n == 2) save_model(folder / "whole 2", model);
  }
  rival.save_delta(folder / "fork", model);
  using enum ErrorCode;
  PreparedModel served(folder / "0");
  EXPECT_EQ(refusal_of(served, "2"), too_early);
  for (const char* name : {"1", "2", "3"}) served.update(folder / name);
  for (const char* name : {"1", "2", "3"}) EXPECT_EQ(refusal_of(served, name), already_applied);
  EXPECT_EQ(refusal_of(served, "fork"), wrong_base);
  served.update(folder / "whole 2");  // rolls back
  EXPECT_EQ(refusal_of(served, "1"), already_applied);
  EXPECT_EQ(refusal_of(served, "4"), too_early);
  PreparedModel restarted(folder / "whole 2");
  restarted.update(folder / "3");
  EXPECT_EQ(refusal_of(restarted, "2"), already_applied);
}

// A plain table, one with ids and one whose unknown ids read its last row.
class RichModels : public ModelVersions {
 protected:
  RichModels() {
    model.tables.push_back({.name = "users", .table = model.tables[0].table, .ids = ids});
    model.tables.push_back({.name = "zch", .table = model.tables[0].table, .ids = ids});
    model.tables[2].table.default_row = true;
  }

  const Ints ids{70, -9};
  const std::vector<float> positions{1, 0.5, 0.25};
};

TEST_F(RichModels, ARunCountsUnknownIdsAndErrorsNameTheirFeature) {
  model.features = {{"plain", {0, Pooling::max}}, {"user", {1, Pooling::mean, 0}}, {"zch", {2}}};
  save_model(folder / "model", model);
  const PreparedModel served(folder / "model", {.skip_bad_indices = true});
  const auto described = [&](int f) {
    const FeatureColumns& own = served.features()[f];
    return std::tuple(own.pooling, own.keys, own.rows, own.weighted);
  };
  EXPECT_EQ(described(0), std::tuple(Pooling::max, KeyKind::rows, 5, false));
  EXPECT_EQ(described(2), std::tuple(Pooling::sum, KeyKind::ids, 5, true));

  std::vector<float> output(3);
  const Ints indices{1, 2, 7, /**/ -9, 5, 0, /**/ 70, 5, 6};
  const auto run = [&](const PreparedModel& by, const Request& request) {
    return by.run(request, {output.data(), 1, 3});
  };
  run(served, {indices, Bags::fixed(3, 3)});
  const Report report = run(served, {indices, Bags::fixed(3, 3)});
  EXPECT_EQ(output, (std::vector<float>{4, 1, 33}));
  EXPECT_EQ(std::tuple(report.skipped, report.unknown, report.version),
            std::tuple(1, 3, served.version()));
  Ints counts;
  for (const auto& [all, unknown, skipped] : served.counts())
    counts.insert(counts.end(), {all, unknown, skipped});
  EXPECT_EQ(counts, (Ints{0, 0, 2, /**/ 6, 2, 0, /**/ 6, 4, 0}));

  const PreparedModel strict(folder / "model");
  check_refused(ErrorCode::bad_index, {"feature \"plain\": indices[2] = 7"}, [&] {
    run(strict, {indices, Bags::fixed(3, 3)});
  });
  const Ints one{0}, too_long{2};
  const std::vector<int> narrow{0};
  const FeatureInput sound{one, Bags::fixed(1, 1)};
  for (const FeatureInput& bad : {FeatureInput{narrow, Bags::fixed(1, 1)},
                                  {one, Bags::fixed(1, 2)},
                                  {one, Bags::lengths(too_long)},
                                  {one, Bags::fixed(2, 0)}}) {
    const std::array inputs{sound, bad, sound};
    check_refused(ErrorCode::invalid_argument, {"feature \"user\": by_feature[1]"},
                  [&] { run(strict, {.by_feature = inputs}); });
  }
}

TEST_F(RichModels, PositionWeightsAndSampleWeightsServeSideBySideAndChangeByDeltas) {
  std::vector<float> weights = positions;
  model.features = {{"by position", {.position_weights = weights}},
                    {"weighted", {}},
                    {"neither", {.weighted = false}}};
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  PreparedModel plain(folder / "base"), weighted(folder / "base", {.sample_weights = Format::fp64});
  const Ints indices{2, 3, 4, 2, 3, 4, 2, 3, 4};
  const std::vector<double> twos(9, 2);
  const auto sums = [&](const PreparedModel& served, const Vector& given = {}) {
    std::vector<float> output(3);
    served.run({indices, Bags::fixed(3, 3), given}, {output.data(), 1, 3});
    return output;
  };
  EXPECT_EQ(sums(plain), (std::vector<float>{12, 28, 28}));
  weights[2] = 1;
  exporter.save_delta(folder / "delta", model);
  weighted.update(folder / "delta");
  EXPECT_EQ(sums(weighted, twos), (std::vector<float>{24, 56, 28}));
  check_refused(ErrorCode::invalid_argument, {"feature \"by position\"", "at most 3"}, [&] {
    output_of(plain, 1, {indices, Bags::lengths(Ints{4, 0, 0})});
  });
  ModelFile lent(folder / "base");
  EXPECT_EQ(lent.model().features[0].feature.position_weights[2], 0.25);
  check_refused(ErrorCode::wrong_base, {"position weights"}, [&] { lent.apply(folder / "delta"); });

  weights[1] = NAN;
  check_refused(ErrorCode::unrepresentable, {"position weight 1"},
                [&] { save_model(folder / "x", model); });
  model.features = {{"mean", {.pooling = Pooling::mean, .position_weights = positions}}};
  check_refused(ErrorCode::invalid_argument, {"sum pooling"},
                [&] { save_model(folder / "x", model); });
}

TEST_F(RichModels, ASequenceHasAnOutputOfItsOwnBesidePooledFeatures) {
  model.features = {{.name = "history", .feature = {1, Pooling::none}, .sequence = true},
                    {"bag", {0}},
                    {.name = "tokens", .feature = {0, Pooling::none}, .sequence = true},
                    {"lone", {0, Pooling::none}}};
  save_model(folder / "model", model);
  const PreparedModel served(folder / "model");
  EXPECT_EQ(
      std::tuple(served.output_width(), served.features()[2].first, served.features()[3].first),
      std::tuple(2, 1, 1));
  const Ints history{-9, 3, 70}, bag{0, 1, 2, 3}, tokens{4}, bad{5, 0, 0, 0};
  std::array<FeatureInput, 4> inputs{
      {{history}, {bag, Bags::fixed(2, 2)}, {tokens}, {bag, Bags::fixed(2, 1)}}};
  std::vector<float> all(8);
  std::array sequences{MutableMatrix(&all[4], 3, 1), MutableMatrix(&all[7], 1, 1)};
  const auto run = [&] {
    return served.run({.by_feature = inputs}, {all.data(), 2, 2}, sequences);
  };
  EXPECT_EQ(run().unknown, 1);
  EXPECT_EQ(all, (std::vector<float>{3, 1, 12, 2, /**/ 2, 0, 1, /**/ 16}));
  EXPECT_EQ(served.counts()[0].unknown, 1);

  using enum ErrorCode;
  check_refused(invalid_argument, {"sequences.size = 0"},
                [&] { output_of(served, 2, {.by_feature = inputs}); });
  check_refused(invalid_argument, {"by_feature.size = 0"}, [&] {
    served.run({bag, Bags::fixed(4, 1)}, {all.data(), 1, 2}, sequences);
  });
  inputs[3].indices = bad;
  check_refused(bad_index, {"feature \"lone\": by_feature[3]"}, run);
  inputs[3].indices = bag;
  sequences[0].rows = 2;
  check_refused(invalid_argument, {"feature \"history\"", "3"}, run);
  sequences[0] = {&all[3], 3, 1};
  check_refused(invalid_argument, {"sequences[0]"}, run);
}

TEST_F(RichModels, TheSecondFormatKeepsItsResultsAndItsBytes) {
  const std::string stored = BAGJIT_TEST_FIXTURES "/models/ranker";
  std::vector<float> weights = positions;
  model.features = {{"by position", {.position_weights = weights}},
                    {"zch", {2}},
                    {.name = "history", .feature = {1, Pooling::none}, .sequence = true}};
  model.attachments = {{"mlp", "one"}, {"vocabulary", "abc"}};
  ModelExporter exporter;
  exporter.save(folder / "base", model);
  values[1] = 3;
  weights[0] = 2;
  model.attachments["mlp"] = "two";
  model.tables[1].ids = std::span(ids).first(1);
  model.tables[2].table.weight.rows = 4;
  exporter.save_delta(folder / "delta", model);
  EXPECT_TRUE(folder.read("base") == text(std::ifstream(stored + ".safetensors").rdbuf()));
  EXPECT_TRUE(folder.read("delta") == text(std::ifstream(stored + "_delta.safetensors").rdbuf()));

  PreparedModel served(stored + ".safetensors");
  const auto outputs = [&] {
    const Ints rows{2, 3, 4}, raw{70, -9, 5};
    const std::array<FeatureInput, 3> inputs{
        {{rows, Bags::fixed(1, 3)}, {raw, Bags::fixed(1, 3)}, {raw}}};
    std::vector<float> all(5);
    served.run({.by_feature = inputs}, {all.data(), 1, 2},
               std::array{MutableMatrix(&all[2], 3, 1)});
    return all;
  };
  EXPECT_EQ(outputs(), (std::vector<float>{12, 19, 1, 2, 0}));
  served.update(stored + "_delta.safetensors");
  EXPECT_EQ(outputs(), (std::vector<float>{16, 12, 1, 0, 0}));
}

}  // namespace
}  // namespace bagjit::test
