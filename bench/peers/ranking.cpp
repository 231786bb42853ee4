// The request suite's ranking cells: one user and many candidates.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "served.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

constexpr std::int64_t least_user_length = 5;  // a feature with bags this long is the user's

bool is_users(const FeatureShape& shape) { return shape.length >= least_user_length; }

// One request, with the user repeated for each candidate. The first copy stands for the user alone.
class Ranked {
 public:
  Ranked(const ServedTables& model, std::int64_t candidates, std::uint64_t seed)
      : output(model.output, candidates, model.width), model_(model), random_(seed) {
    offsets.push_back(0);
    for (const FeatureShape& shape : model.shapes) {
      for (std::int64_t bag = 0; bag < candidates; ++bag)
        offsets.push_back(static_cast<std::int32_t>(offsets.back() + shape.length));
    }
    indices.resize(offsets.back());
    repeated = offsets_by_table(offsets, candidates);
    std::int64_t column = 0;
    for (const FeatureShape& shape : model.shapes) {
      const std::int64_t bags = is_users(shape) ? 1 : candidates;
      once.push_back(repeated[once.size()].first(bags + 1));
      inputs.push_back({.indices = std::span(&indices[once.back()[0]], bags * shape.length),
                        .bags = bagjit::Bags::fixed(bags, shape.length),
                        .shared = is_users(shape)});
      const std::int64_t bytes = bagjit::row_bytes(model.output, shape.width);
      if (is_users(shape)) {
        if (users_bytes_.empty() || users_bytes_.back().second != column)
          users_bytes_.emplace_back(column, column);
        users_bytes_.back().second += bytes;
      }
      column += bytes;
    }
    refresh();
  }

  void refresh() {
    for (std::size_t f = 0; const FeatureShape& shape : model_.shapes) {
      const std::span drawn(&indices[once[f][0]], &indices[once[f].back() - 1] + 1);
      draw_skewed(shape.rows, drawn, random_);
      for (const std::int32_t start :
           repeated[f].first(is_users(shape) ? output.view.rows : 1).subspan(1))
        std::ranges::copy(drawn, &indices[start]);
      ++f;
    }
  }

  // As a careful server would: neighbouring columns go as one.
  void copy_user() const {
    auto* const first = static_cast<std::byte*>(output.view.data);
    const std::int64_t stride = bagjit::row_bytes(model_.output, model_.width);
    for (std::int64_t row = 1; row < output.view.rows; ++row) {
      for (const auto& [begin, end] : users_bytes_)
        std::memcpy(first + row * stride + begin, first + begin, end - begin);
    }
  }

  std::vector<std::int32_t> indices;
  std::vector<std::int32_t> offsets;
  std::vector<std::span<const std::int32_t>> repeated;
  std::vector<std::span<const std::int32_t>> once;
  std::vector<bagjit::FeatureInput> inputs;
  OwnedMatrix output;

 private:
  const ServedTables& model_;
  Random random_;
  std::vector<std::pair<std::int64_t, std::int64_t>> users_bytes_;
};

enum Ratio { over_repeated, found_over_repeated, over_by_hand, found_share, ratios };

std::array<double, ratios> rank(Session& session, const ServedTables& model,
                                std::int64_t candidates, const std::string& name) {
  Ranked request(model, candidates, session.seed);
  const auto view = request.output.view;
  const Action refresh = [&] { request.refresh(); };
  constexpr int turn = 4;
  const auto loop = [&](const auto& offsets) {
    return fastest_loop(model, {request.indices.data(), offsets, view, refresh, turn},
                        session.effort)
        .second;
  };
  const auto prepared = model.prepare();
  const std::vector<Action> rivals{
      [&] { prepared.run({.by_feature = request.inputs}, view); },
      [&] {
        prepared.run({request.indices, bagjit::Bags::offsets(request.offsets)}, view);
      },
      loop(request.repeated),
      [&, pool = loop(request.once)] {
        pool();
        request.copy_user();
      }};

  const auto expected = request.output.written_by(rivals[0]);
  require_same_bits(expected, request.output.written_by(rivals[1]), name + ": found repeats");
  for (const Action& peer : {rivals[2], rivals[3]}) {
    require_agreement({expected.data(), view.format, view.rows, view.width},
                      {request.output.written_by(peer).data(), view.format, view.rows, view.width},
                      name + ": FBGEMM");
  }
  const auto times = time_requests(
      rivals, refresh, turn,
      Budget{.min_rounds = 25, .max_rounds = 400, .seconds = 0.12}.times(session.effort));
  session.report.add({"ranking", name + ", declared", times[0].p50 * 1e6, "us"});
  return {times[2].p50 / times[0].p50, times[2].p50 / times[1].p50, times[3].p50 / times[0].p50,
          times[0].p50 / times[1].p50};
}

void rank_all(Session& session, const std::string& suite, bool dlrm, std::int64_t candidates) {
  using bagjit::Format;
  const std::string kind = (dlrm ? "dlrm b" : "history b") + std::to_string(candidates);
  constexpr std::array names{"declared over FBGEMM", "found over FBGEMM",
                             "declared over FBGEMM by hand", "found over declared"};
  std::array<GeometricMean, ratios> means;
  std::array<std::map<double, std::string>, ratios> cells;
  for (const Format format : {Format::fp32, Format::bf16, Format::int8, Format::int4}) {
    for (const std::int64_t width : {16, 32, 64, 128}) {
      const RequestCell cell{-1, format, width, dlrm ? 26 : 3, Lengths::dlrm, candidates};
      if (!session.filter.allows(cell)) continue;
      const ServedTables model(
          session.table, format,
          dlrm ? shapes_of(cell)
               : std::vector<FeatureShape>{
                     {1'000'000, width, 100}, {1'000'000, width, 1}, {10'000, width, 1}});
      const std::string name = bagjit::name(format) + (" w" + std::to_string(width));
      const auto measured = rank(session, model, candidates, name + ' ' + kind);
      const std::string cell_title = name + ' ' + kind + ": ";
      for (std::size_t r = 0; r < measured.size(); ++r) {
        session.report.add({suite, cell_title + names[r], measured[r], "x"});
        means[r].add(measured[r]);
        cells[r][measured[r]] = name;
      }
    }
  }
  const std::array<std::optional<double>, ratios> targets{dlrm ? 1.5 : 3, std::nullopt, 1, 0.8};
  for (std::size_t r = 0; r < names.size() && means[r].count > 0; ++r) {
    const std::string title = kind + ": " + names[r];
    const auto& [worst, cell] = *cells[r].begin();
    session.report.add({suite, title, means[r].value(), "x", targets[r]});
    session.report.add({suite, title + ", worst: " + cell, worst, "x"});
  }
}

}  // namespace

void compare_ranking(Session& session, const std::string& suite) {
  for (const bool dlrm : {true, false}) {
    for (const std::int64_t candidates : {100, 500}) rank_all(session, suite, dlrm, candidates);
  }
}

}  // namespace bench::peers
