// A C++ program written against bagjit 0.3.0. Never edit it: see README.md.
#include <algorithm>
#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace {

using bagjit::Bags;
using Floats = std::vector<float>;
using Inputs = std::vector<bagjit::FeatureInput>;
using Ints = std::vector<std::int64_t>;

void expect(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  std::fprintf(stderr, "v0_3_0.cpp:%d failed\n", line);
  std::exit(EXIT_FAILURE);
}

void rank() {
  Floats weight{1, 2, 4, 8, 16}, out(6);
  const std::vector<bagjit::Table> tables{bagjit::Matrix(weight.data(), 5, 1)};
  const Floats positions{2, 0.5};
  const std::vector<bagjit::Feature> features{{.position_weights = positions},
                                              {.whole_values = true}};
  const Ints history{0, 1}, films{2, 4}, choices{1, 1, 0};
  const Inputs inputs{{.indices = history, .bags = Bags::fixed(1, 2), .shared = true},
                      {.indices = films, .bags = Bags::fixed(2, 1), .choices = choices}};
  bagjit::PreparedForward(tables, features, {}).run({.by_feature = inputs}, {out.data(), 3, 2});
  expect(out == Floats{3, 16, 3, 16, 3, 4});

  bagjit::forward(tables[0], {.indices = films, .bags = Bags::fixed(2, 1), .choices = choices},
                  {out.data(), 3, 1});
  expect(out[0] == 16 && out[1] == 16 && out[2] == 4);

  const std::vector<bagjit::Feature> plain(2);
  const Floats gradient(6, 1);
  std::int64_t steps = 0;
  bagjit::train_step({.weight = {weight.data(), 5, 1}, .steps = &steps},
                     {{.features = plain, .by_feature = inputs}, {gradient.data(), 3, 2}},
                     {.rule = bagjit::Rule::sgd, .lr = 1});
  expect(weight == Floats{-2, -1, 3, 8, 14});
}

void score() {
  const Floats weight{1, 2, 4, 8, 16, 32}, user{1, -1};
  const bagjit::Matrix table(weight.data(), 3, 2), query(user.data(), 1, 2);
  const Ints candidates{2, 0};
  Floats some(2), all(3), again(3);
  bagjit::score(table, {candidates, Bags::fixed(1, 2)}, query, some);
  bagjit::score_all(table, query, {all.data(), 1, 3});
  expect(some == Floats{-16, -1} && all == Floats{-1, -4, -16});

  const bagjit::PreparedScores prepared(table, {});
  prepared.run(Ints{1, 1}, Bags::fixed(1, 2), query, some);
  prepared.run_all(query, {again.data(), 1, 3});
  expect(some == Floats{-4, -4} && again == all);
}

void change_ids() {
  Floats weight{1, 2, 4}, sums{10, 20, 40};
  const bagjit::TrainedTable table{{weight.data(), 3, 1}, {}, sums};
  bagjit::IdMap map(3, {.eviction = bagjit::Eviction::frequency, .half_life = 100});
  Ints three(3), four(4), one(1);
  expect(map.assign(Ints{70, 71, 72}, three).size() == 3 && three == Ints{0, 1, 2});
  map.admit(Ints{71, 72, 72, 72}, four);
  map.end_step();
  expect(map.admit(Ints{5}, one, {.evicts = false}).empty() && one[0] == bagjit::no_row);

  bagjit::move_rows(table, map.remove(Ints{70}));
  expect(weight == Floats{4, 2, 0} && sums == Floats{40, 20, 0});
  Ints last_steps(2), counts(2);
  expect(map.usage(last_steps, counts) == 2 && last_steps == Ints{1, 1} && counts == Ints{4, 2});
  map.admit(Ints{72}, one);
  map.end_step();
  const bagjit::RowMoves moves = map.expire(1);
  expect(moves.from.empty() && moves.used_before == 2 && moves.used_after == 1);
  expect(std::ranges::equal(map.evicted(), Ints{71}));
  expect(map.resize(8).used_after == 1 && map.capacity() == 8);

  Ints state(static_cast<std::size_t>(map.state_size()));
  map.save(state);
  bagjit::IdMap attached = bagjit::IdMap::attach(state);
  expect(attached.remove(Ints{72}).used_after == 0 && bagjit::IdMap::load(state).ids().empty());
}

bagjit::ErrorCode refusal(bagjit::PreparedModel& model, const std::string& path) {
  try {
    model.update(path);
  } catch (const bagjit::Error& error) {
    expect(error.code() == bagjit::ErrorCode::wrong_base);
    return error.exact_code();
  }
  return bagjit::ErrorCode::internal;
}

void serve(const std::string& folder) {
  Floats weight{1, 2, 4};
  const Ints ids{70, -9}, raw{-9, 5};
  bagjit::Model model{
      .tables = {{.name = "users", .table = bagjit::Matrix(weight.data(), 3, 1), .ids = ids}},
      .features = {{.name = "user", .include_last_offset = true},
                   {.name = "history",
                    .feature = {.pooling = bagjit::Pooling::none},
                    .sequence = true}},
      .attachments = {{"mlp", "one"}}};
  model.tables[0].table.default_row = true;
  bagjit::ModelExporter exporter;
  exporter.save(folder + "/base", model);
  weight[1] = 3;
  exporter.save_delta(folder + "/first", model);
  model.attachments["mlp"] = "two";
  expect(exporter.save_delta(folder + "/second", model) == 0);

  const auto build = [](const bagjit::NewVersion& next) -> std::shared_ptr<void> {
    if (next.same_attachments) return next.previous;
    return std::make_shared<std::string>(next.attachments.at("mlp"));
  };
  bagjit::PreparedModel served(folder + "/base", {},
                               {.loading = bagjit::Loading::automatic, .build = build});
  const bagjit::FeatureColumns& history = served.features()[1];
  expect(history.sequence && history.keys == bagjit::KeyKind::ids && history.rows == 3);
  expect(refusal(served, folder + "/second") == bagjit::ErrorCode::too_early);
  served.update(folder + "/first");
  served.update(folder + "/second");
  expect(refusal(served, folder + "/first") == bagjit::ErrorCode::already_applied);

  float pooled = 0;
  Floats rows(2);
  const Inputs inputs{{raw, Bags::fixed(1, 2)}, {raw}};
  const bagjit::MutableMatrix sequence(rows.data(), 2, 1);
  const bagjit::ModelReport report =
      served.run({.by_feature = inputs}, {&pooled, 1, 1}, {&sequence, 1});
  expect(pooled == 7 && rows == Floats{3, 4});
  expect(report.unknown == 2 && report.version == exporter.version());
  expect(*std::static_pointer_cast<std::string>(report.object) == "two");
  const bagjit::FeatureCounts counts = served.counts()[0];
  expect(counts.ids == 2 && counts.unknown == 1 && counts.skipped == 0);
  served.score(0, ids, Bags::fixed(1, 2), {&pooled, 1, 1}, rows);
  expect(rows == Floats{7, 21});
}

// The table is never whole in memory, in the trainer or in the server.
void serve_from_disk(const std::string& path) {
  constexpr std::int64_t rows = 1 << 19;
  const auto numbered = [](std::int64_t first, const bagjit::MutableMatrix& part) {
    for (std::int64_t row = 0; row < part.rows; ++row)
      static_cast<float*>(part.data)[row] = static_cast<float>(first + row);
  };
  const bagjit::Matrix absent(nullptr, bagjit::Format::fp32, rows, 1);
  bagjit::save_model(path, {.tables = {{.name = "large", .table = absent, .read_rows = numbered}}});

  const bagjit::PreparedModel served(path, {}, {.memory_limit = 1 << 20});
  const Ints indices{3, 500'000};
  const bagjit::Request request{indices, Bags::fixed(1, 2)};
  float sum = 0;
  served.prefetch(request);
  served.run(request, {&sum, 1, 1});
  const bagjit::CacheCounts counts = served.cache_counts();
  expect(sum == 500'003 && counts.hits == 0 && counts.misses == 2 && counts.changed_share == 0);
  Floats all(rows);
  served.score_all(0, {&sum, 1, 1}, {all.data(), 1, rows});
  expect(all[2] == 1'000'006);
}

}  // namespace

int main() {
  rank();
  score();
  change_ids();
  std::string folder = std::filesystem::temp_directory_path() / "bagjit-compat-XXXXXX";
  expect(mkdtemp(folder.data()) != nullptr);
  serve(folder);
  serve_from_disk(folder + "/large");
  std::filesystem::remove_all(folder);
}
