#include "served.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <stdexcept>

#include "fbgemm.hpp"

namespace bench::peers {
namespace {

// 4 serves a feature's 16 lookups, which the longer distances mostly overshoot.
constexpr std::array distances{0, 4, 8, 16, 32, 64, 128};

// FBGEMM's kernels, one for each table, writing their own columns of the output.
class FbgemmLoop {
 public:
  FbgemmLoop(const ServedTables& model, const LoopArrays& client, int distance)
      : indices_(client.indices) {
    const auto output = client.output;
    auto* columns = static_cast<std::byte*>(output.data);
    std::map<std::int64_t, fbgemm::Forward> kernels;
    for (const bagjit::Table& table : model.tables) {
      const auto& weight = table.weight;
      auto& kernel = kernels[weight.width];
      if (!kernel) {
        kernel = fbgemm::forward(
            {.format = weight.format, .output = output.format, .width = weight.width}, distance,
            output.width);
      }
      steps_.push_back({kernel, weight.rows, weight.data, client.offsets[steps_.size()], columns});
      columns += bagjit::row_bytes(output.format, weight.width);
    }
  }

  void operator()() const {
    for (const Step& step : steps_) run(step);
  }

  void run_table(std::size_t table) const { run(steps_[table]); }

  void take_kernel(std::size_t table, const FbgemmLoop& other) {
    steps_[table] = other.steps_[table];
  }

 private:
  struct Step {
    fbgemm::Forward kernel;
    std::int64_t rows;
    const void* table;
    std::span<const std::int32_t> offsets;
    void* output;
  };

  void run(const Step& step) const {
    const auto offsets = step.offsets;
    if (!step.kernel(std::ssize(offsets) - 1, offsets.back() - offsets[0], step.rows, step.table,
                     indices_ + offsets[0], offsets.data(), nullptr, step.output)) {
      throw std::runtime_error("FBGEMM refused a request");
    }
  }

  std::vector<Step> steps_;
  const std::int32_t* indices_;
};

// Times each table inside whole requests, at each distance. Tables of one shape pool their times.
FbgemmLoop best_for_each_table(const ServedTables& model, const LoopArrays& client,
                               const std::vector<FbgemmLoop>& uniform, const Budget& budget) {
  std::map<FeatureShape, std::array<Samples, distances.size()>> seconds;
  take_turns(uniform.size(), budget, [&](std::size_t setting) {
    Samples own(model.shapes.size());
    for (int request = 0; request < client.turn; ++request) {
      client.refresh();
      for (std::size_t table = 0; table < own.size(); ++table) {
        own[table] = seconds_of([&] { uniform[setting].run_table(table); });
      }
      for (std::size_t table = 0; table < own.size(); ++table) {
        seconds[model.shapes[table]][setting].push_back(own[table]);
      }
    }
  });
  std::map<FeatureShape, std::size_t> best;
  for (const auto& [shape, settings] : seconds) {
    best[shape] = std::ranges::min_element(settings, {}, smooth_median) - settings.begin();
  }
  FbgemmLoop mixed = uniform.front();
  for (std::size_t table = 0; table < model.shapes.size(); ++table) {
    mixed.take_kernel(table, uniform[best[model.shapes[table]]]);
  }
  return mixed;
}

}  // namespace

// Timing a table alone hides how it overlaps the next, so the tables' own choices must also beat
// every single distance on whole requests.
std::pair<std::string, Action> fastest_loop(const ServedTables& model, const LoopArrays& client,
                                            double effort) {
  const auto budget = Budget{.min_rounds = 5, .max_rounds = 40, .seconds = 0.02}.times(effort);
  std::vector<FbgemmLoop> uniform;
  uniform.reserve(distances.size());
  for (const int distance : distances) uniform.emplace_back(model, client, distance);
  std::vector<Action> loops(uniform.begin(), uniform.end());
  loops.emplace_back(best_for_each_table(model, client, uniform, budget));
  const auto latencies = time_requests(loops, client.refresh, client.turn, budget);
  const std::size_t best =
      std::ranges::min_element(latencies, {}, &Latency::p50) - latencies.begin();
  return {best < distances.size() ? std::to_string(distances[best]) : "by table", loops[best]};
}

ServedTables::ServedTables(SharedTable& memory, bagjit::Format format,
                           std::vector<FeatureShape> given)
    : output(output_for(format)), shapes(std::move(given)) {
  std::int64_t start = 0;
  for (const FeatureShape& shape : shapes) {
    features.push_back({.table = std::ssize(tables)});
    tables.emplace_back(memory.view(format, shape.rows, shape.width, start));
    start += (shape.rows * bagjit::row_bytes(format, shape.width) + 63) / 64 * 64;
    width += shape.width;
  }
}

bagjit::PreparedForward ServedTables::prepare() const {
  return {tables, features, {.output = output, .index_type = bagjit::IndexType::int32}};
}

std::vector<std::span<const std::int32_t>> offsets_by_table(std::span<const std::int32_t> flat,
                                                            std::int64_t batch) {
  std::vector<std::span<const std::int32_t>> all;
  for (; flat.size() > 1; flat = flat.subspan(batch)) all.push_back(flat.first(batch + 1));
  return all;
}

}  // namespace bench::peers
