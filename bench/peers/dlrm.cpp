// Whole training steps on two threads and on 16 simulated workers.
#include <algorithm>
#include <deque>

#include "bagjit/bagjit.hpp"
#include "dlrm_v2.hpp"
#include "limit.hpp"
#include "simulation.hpp"
#include "suites.hpp"
#include "threads.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;

using dlrm_v2::width;
constexpr std::int64_t dlrm_bags = 2048;
constexpr int simulated_workers = 16;
constexpr bagjit::Optimizer adagrad{.rule = dlrm_v2::rule, .lr = dlrm_v2::lr};

// fp32 tables with one feature each, trained with Adagrad.
class Model {
 public:
  Model(const std::vector<std::int64_t>& rows, Trace batch)
      : batch_(std::move(batch)),
        bags_((std::ssize(batch_.offsets) - 1) / std::ssize(rows)),
        output_(Format::fp32, bags_, width * std::ssize(rows)),
        gradient_(Format::fp32, bags_, width * std::ssize(rows)) {
    for (const auto count : rows) {
      features_.push_back({.table = std::ssize(features_)});
      trained_.push_back(trainees_.emplace_back(Format::fp32, count, width, adagrad.rule).table());
      tables_.emplace_back(trained_.back().weight);
    }
  }

  void redraw() {
    for (std::size_t table = 0; table < tables_.size(); ++table) {
      draw_indices(Pattern::uniform, tables_[table].weight.rows, indices_of(table), random_);
    }
  }

  void forward(const bagjit::Execution& execution) {
    bagjit::forward(tables_, lookups(), output_.view, {}, execution);
  }

  void update(bagjit::Execution execution) {
    execution.workspace = &workspace_;
    const bagjit::Batch batch{lookups(), gradient_.view};
    bagjit::train_step(trained_, {&batch, 1}, adagrad, execution);
  }

  // The limit of `update`: rewrites the rows that it changes, in the tables and in their state.
  void touch(int threads, const bagjit::Prefetch& prefetch) {
    on_threads(threads, [&](int thread) {
      for (std::size_t table = 0; table < tables_.size(); ++table) {
        const auto& weight = trained_[table].weight;
        const auto rows = piece(distinct_[table], thread, threads);
        rewrite_rows(weight, rows, prefetch);
        rewrite_rows({trained_[table].second_moment.data(), weight.rows, width}, rows, prefetch);
      }
    });
  }

  // Prepares `touch` for the current indices.
  void find_distinct_rows() {
    distinct_.assign(tables_.size(), {});
    for (std::size_t table = 0; table < tables_.size(); ++table) {
      std::vector<bool> seen(tables_[table].weight.rows);
      for (const auto index : indices_of(table)) seen[index] = true;
      for (std::int32_t row = 0; row < std::ssize(seen); ++row) {
        if (seen[row]) distinct_[table].push_back(row);
      }
    }
  }

 private:
  std::span<std::int32_t> indices_of(std::size_t table) {
    auto* const start = batch_.indices.data();
    return {start + batch_.offsets[table * bags_], start + batch_.offsets[(table + 1) * bags_]};
  }

  [[nodiscard]] bagjit::Lookups lookups() const {
    return {.indices = batch_.indices,
            .bags = bagjit::Bags::offsets(batch_.offsets),
            .features = features_};
  }

  Trace batch_;
  std::int64_t bags_;
  OwnedMatrix output_;
  OwnedMatrix gradient_;
  std::deque<Trainee> trainees_;
  std::vector<bagjit::TrainedTable> trained_;
  std::vector<bagjit::Table> tables_;
  std::vector<bagjit::Feature> features_;
  std::vector<std::vector<std::int32_t>> distinct_;
  bagjit::Workspace workspace_;
  Random random_{1};
};

Model dlrm(std::int64_t row_cap) {
  std::vector<std::int64_t> rows;
  Trace batch{.indices = {}, .offsets = {0}};
  for (std::size_t table = 0; table < dlrm_v2::rows.size(); ++table) {
    rows.push_back(std::min(dlrm_v2::rows[table], row_cap));
    for (std::int64_t bag = 0; bag < dlrm_bags; ++bag) {
      batch.offsets.push_back(batch.offsets.back() + static_cast<int>(dlrm_v2::bag_lengths[table]));
    }
  }
  batch.indices.resize(batch.offsets.back());
  return {rows, std::move(batch)};
}

void measure_two_threads(Session& session, const std::string& suite, Model& model) {
  const Action refresh = [&] {
    model.redraw();
    model.find_distinct_rows();
  };
  const auto ours = [&](int threads) {
    return timed("bagjit", "", [&model, threads] { model.update({.threads = threads}); });
  };
  const auto limit = [&](int threads) {
    std::vector<Rival> settings;
    for (const auto prefetch : prefetch_settings()) {
      settings.push_back(timed("limit", "", [=, &model] { model.touch(threads, prefetch); }));
    }
    return fastest(settings, refresh);
  };
  const auto samples =
      interleave({ours(1), ours(2), limit(1), limit(2)}, refresh, Budget{}.times(session.effort));
  const double limit_gain = ratio(samples[2], samples[3]);
  session.report.add({suite, "DLRM-v2 update, one thread", 1e3 * median(samples[0]), "ms"});
  session.report.add({suite, "DLRM-v2 update, share of the limit's speed",
                      100 * ratio(samples[2], samples[0]), "%"});
  session.report.add({suite, "DLRM-v2 limit, gain from two threads", limit_gain, "x"});
  session.report.add({suite, "DLRM-v2 update, gain from two threads", ratio(samples[0], samples[1]),
                      "x", std::min(1.6, limit_gain)});
}

void simulate_step(Session& session, const std::string& suite, const std::string& name,
                   Model& model) {
  const Budget budget = Budget{}.times(session.effort);
  const auto forward = simulate(simulated_workers, budget.min_rounds, [&](bagjit::Executor& pool) {
    model.forward({.executor = &pool});
  });
  const auto update = simulate(simulated_workers, budget.min_rounds,
                               [&](bagjit::Executor& pool) { model.update({.executor = &pool}); });
  const Replay step{forward.work + update.work, forward.serial + update.serial,
                    forward.makespan + update.makespan};
  const auto efficiency = [](const Replay& replay) {
    return 100 * replay.work / (simulated_workers * replay.makespan);
  };
  const auto prefix = name + ", 16 simulated workers: ";
  session.report.add({suite, prefix + "efficiency of forward", efficiency(forward), "%"});
  session.report.add({suite, prefix + "efficiency of the update", efficiency(update), "%"});
  session.report.add({suite, prefix + "efficiency of the step", efficiency(step), "%", 85});
  session.report.add(
      {suite, prefix + "serial share of the work", 100 * step.serial / step.work, "%"});
}

}  // namespace

void measure_parallelism(Session& session, const std::string& suite) {
  Model model = dlrm(session.dlrm_rows);
  measure_two_threads(session, suite, model);
  simulate_step(session, suite, "DLRM-v2", model);
  if (session.trace.indices.empty()) return session.report.skip("simulating the trace: no --trace");
  Model traced({std::ranges::max(session.trace.indices) + std::int64_t{1}}, session.trace);
  simulate_step(session, suite, "trace", traced);
}

}  // namespace bench::peers
