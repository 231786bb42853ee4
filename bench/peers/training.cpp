// Backward and fused rowwise Adagrad on one table and one thread.
#include <cmath>
#include <numeric>

#include "bagjit/bagjit.hpp"
#include "fbgemm.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;

constexpr std::int64_t width = 128;
constexpr std::int64_t adagrad_rows = 4'000'000;
constexpr bagjit::Optimizer adagrad{.rule = bagjit::Rule::rowwise_adagrad, .lr = 0.01};

double ns_each(const Samples& samples, std::int64_t lookups) {
  return 1e9 * median(samples) / static_cast<double>(lookups);
}

// FBGEMM's method in plain C++, for fp32: each lookup is applied on its own, and nothing is
// checked. FBGEMM's own kernel mixes SSE with AVX, for which some processors stall at every row.
[[gnu::target("avx2,fma")]] void apply_each_lookup(const bagjit::TrainedTable& table,
                                                   const float* gradient, std::int64_t length,
                                                   std::span<const std::int32_t> indices,
                                                   int prefetch) {
  const std::int64_t columns = table.weight.width;
  auto* const weights = static_cast<float*>(table.weight.data);
  float* const sums = table.second_moment.data();
  const std::int64_t count = std::ssize(indices);
  for (std::int64_t first = 0; first < count; first += length, gradient += columns) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (std::int64_t c = 0; c < columns; ++c) squares += gradient[c] * gradient[c];
    squares /= static_cast<float>(columns);
    for (std::int64_t i = first; i < first + length; ++i) {
      const std::int64_t later = indices[std::min(i + prefetch, count - 1)];
      __builtin_prefetch(sums + later);
      const float root = std::sqrt(sums[indices[i]] += squares);
      const float rate = static_cast<float>(-adagrad.lr) / (root + static_cast<float>(adagrad.eps));
      for (std::int64_t line = 0; line < columns; line += 16) {
        __builtin_prefetch(weights + later * columns + line);
        float* const w = weights + indices[i] * columns + line;
#pragma omp simd
        for (int c = 0; c < 16; ++c) w[c] += rate * gradient[line + c];
      }
    }
  }
}

// With an fp32 gradient, which is the only kind that FBGEMM takes.
struct Step {
  Step(std::int64_t width, std::int64_t bags, std::int64_t length = 20,
       Pattern pattern = Pattern::uniform)
      : batches({.format = Format::fp32,
                 .width = width,
                 .table_bytes = adagrad_rows * width * 4,
                 .bags = bags,
                 .length = length,
                 .pattern = pattern},
                {}),
        gradient(Format::fp32, bags, width) {}

  Rival ours(const bagjit::TrainedTable& table, bagjit::Rounding rounding) {
    auto optimizer = adagrad;
    optimizer.rounding = rounding;
    return timed("bagjit", "", [this, table, optimizer] {
      for (std::int64_t call = 0; call < batches.calls; ++call) {
        bagjit::train_step(table, {batches.describe(call), gradient.view}, optimizer,
                           {.threads = 1, .workspace = &workspace});
      }
    });
  }

  // At its fastest prefetch distance.
  Rival theirs(const bagjit::TrainedTable& table, bagjit::Rounding rounding) {
    std::vector<Rival> settings;
    for (const int prefetch : fbgemm::prefetch_distances) {
      const auto kernel =
          fbgemm::rowwise_adagrad(table.weight.format, static_cast<int>(table.weight.width),
                                  prefetch, rounding == bagjit::Rounding::stochastic);
      settings.push_back(timed("fbgemm", "", [this, table, kernel] {
        for (std::int64_t call = 0; call < batches.calls; ++call)
          apply(kernel, table, batches.indices(call));
      }));
    }
    return fastest(settings, [this] { batches.refresh(); });
  }

  Rival loop(const bagjit::TrainedTable& table) {
    std::vector<Rival> settings;
    for (const int prefetch : fbgemm::prefetch_distances) {
      settings.push_back(timed("loop", "", [this, table, prefetch] {
        for (std::int64_t call = 0; call < batches.calls; ++call) {
          apply_each_lookup(table, static_cast<const float*>(gradient.view.data),
                            batches.lookups / batches.bags, batches.indices(call), prefetch);
        }
      }));
    }
    return fastest(settings, [this] { batches.refresh(); });
  }

  void apply(const fbgemm::Adagrad& kernel, const bagjit::TrainedTable& table,
             std::span<const std::int32_t> indices) const {
    kernel(batches.bags, batches.lookups, table.weight.rows, table.weight.data,
           static_cast<const float*>(gradient.view.data), table.second_moment.data(),
           indices.data(), batches.offsets(0).data(), static_cast<float>(adagrad.eps),
           static_cast<float>(-adagrad.lr));
  }

  Batches batches;
  OwnedMatrix gradient;
  bagjit::Workspace workspace;
};

// FBGEMM does not merge duplicates, so the two agree only on distinct rows.
void check_adagrad(Format format) {
  constexpr std::int64_t bags = 64;
  const Step step(width, bags);
  std::vector<std::int32_t> distinct(step.batches.lookups);
  std::iota(distinct.rbegin(), distinct.rend(), 0);
  Trainee ours(format, step.batches.lookups, width, adagrad.rule);
  Trainee theirs(format, step.batches.lookups, width, adagrad.rule);
  auto lookups = step.batches.describe(0);
  lookups.indices = distinct;
  bagjit::train_step(ours.table(), {lookups, step.gradient.view}, adagrad);
  step.apply(fbgemm::rowwise_adagrad(format, width, fbgemm::default_prefetch, false),
             theirs.table(), distinct);
  require_agreement(ours.table().weight, theirs.table().weight, "FBGEMM's rowwise Adagrad");
  if (format != Format::fp32) return;
  Trainee looped(format, step.batches.lookups, width, adagrad.rule);
  apply_each_lookup(looped.table(), static_cast<const float*>(step.gradient.view.data),
                    step.batches.lookups / bags, distinct, fbgemm::default_prefetch);
  require_agreement(ours.table().weight, looped.table().weight, "the loop over lookups");
}

struct GridMeans {
  GeometricMean fp32;
  GeometricMean bf16;
  GeometricMean loop;
  GeometricMean bf16_rounding;
  GeometricMean fp16_rounding;
  double worst = INFINITY;
};

void compare_adagrad_cell(Session& session, const std::string& name, Step& step,
                          const std::array<bagjit::TrainedTable, 3>& tables, GridMeans& means) {
  using enum bagjit::Rounding;
  const auto& [fp32, bf16, fp16] = tables;
  const auto samples = interleave(
      {step.ours(fp32, nearest), step.theirs(fp32, nearest), step.ours(bf16, stochastic),
       step.theirs(fp16, stochastic), step.ours(bf16, nearest), step.ours(fp16, stochastic),
       step.ours(fp16, nearest), step.loop(fp32)},
      [&] { step.batches.refresh(); }, Budget{.min_rounds = 21}.times(session.effort));
  const auto add = [&](const char* what, GeometricMean& mean, std::size_t ours) {
    const double speedup = ratio(samples[ours + 1], samples[ours]);
    const double ns = ns_each(samples[ours], step.batches.calls * step.batches.lookups);
    session.report.add({"adagrad", name + what + ", at " + std::to_string(std::lround(ns)) + " ns",
                        speedup, "x", 0.9});
    mean.add(speedup);
    means.worst = std::min(means.worst, speedup);
  };
  add(": fp32", means.fp32, 0);
  add(": bf16", means.bf16, 2);
  const double over_loop = ratio(samples[7], samples[0]);
  session.report.add({"adagrad", name + ": fp32 against the loop", over_loop, "x"});
  means.loop.add(over_loop);
  means.bf16_rounding.add(ratio(samples[2], samples[4]));
  means.fp16_rounding.add(ratio(samples[5], samples[6]));
}

void compare_adagrad_grid(Session& session, const std::string& suite) {
  check_adagrad(Format::fp32);
  check_adagrad(Format::fp16);
  GridMeans means;
  for (const std::int64_t columns : {32, 64, 128, 256}) {
    if (!session.filter.widths.empty() && std::ranges::count(session.filter.widths, columns) == 0)
      continue;
    Trainee fp32(Format::fp32, adagrad_rows, columns, adagrad.rule);
    Trainee bf16(Format::bf16, adagrad_rows, columns, adagrad.rule);
    // The same pages, since two allocations can differ much in speed on a virtual machine. Moderate
    // numbers of either format are finite in the other.
    std::array tables{fp32.table(), bf16.table(), bf16.table()};
    tables[2].weight.format = Format::fp16;
    for (const std::int64_t length : {1, 20}) {
      for (const Pattern pattern : {Pattern::uniform, Pattern::zipf}) {
        Step step(columns, 2048, length, pattern);
        const std::string cell = std::string("w").append(std::to_string(columns)) + " 2048x" +
                                 std::to_string(length) + " " + name(pattern);
        compare_adagrad_cell(session, cell, step, tables, means);
      }
    }
  }
  Report& report = session.report;
  report.add({suite, "fp32 against FBGEMM's fp32", means.fp32.value(), "x", 1.15});
  report.add({suite, "bf16 against FBGEMM's fp16, both stochastic", means.bf16.value(), "x", 1.4});
  report.add({suite, "the worst cell", means.worst, "x", 0.9});
  report.add({suite, "fp32 against a loop with FBGEMM's method", means.loop.value(), "x"});
  for (const auto& [format, mean] :
       {std::pair("bf16", means.bf16_rounding), {"fp16", means.fp16_rounding}}) {
    report.add({suite,
                std::string("cost of stochastic rounding, ") + format,
                100 * (mean.value() - 1),
                "%",
                {},
                15});
  }
}

}  // namespace

void measure_backward(Session& session, const std::string& suite) {
  for (const auto bytes : {256 * kib, 16 * mib, gib}) {
    const Cell cell{.table_bytes = bytes};
    Batches batches(cell, {});
    const auto table = session.table.view(cell.format, batches.rows, width);
    OwnedMatrix output(cell.format, batches.bags, width);
    OwnedMatrix grad_output(cell.format, batches.bags, width);
    OwnedMatrix values(cell.format, batches.lookups, width);
    std::vector<std::int64_t> rows(batches.lookups);
    bagjit::SparseGradient gradient{.table_rows = table.rows, .rows = rows, .values = values.view};
    bagjit::Workspace workspace;
    const bagjit::Execution execution{.threads = 1, .workspace = &workspace};
    const auto lookups = batches.describe(0);
    const auto samples = interleave(
        {timed("forward", "", [&] { bagjit::forward(table, lookups, output.view, {}, execution); }),
         timed("backward", "",
               [&] {
                 bagjit::sparse_backward(gradient, {lookups, grad_output.view}, {}, execution);
               })},
        [&] { batches.refresh(); }, Budget{}.times(2 * session.effort));
    const auto name = label(cell) + ": sparse backward";
    session.report.add({suite, name, ns_each(samples[1], batches.lookups), "ns"});
    session.report.add({suite,
                        name + " over forward",
                        ratio(samples[1], samples[0]),
                        "x",
                        {},
                        bytes == gib ? std::optional(4.0) : std::nullopt});
  }
}

void compare_adagrad(Session& session, const std::string& suite) {
  if (fbgemm::has_adagrad()) {
    compare_adagrad_grid(session, suite);
  } else {
    session.report.skip("FBGEMM's fused rowwise Adagrad: fbgemm-gpu-cpu is not installed");
  }
  if (!session.filter.widths.empty()) return;
  Step step(width, 2048);
  Step large_step(width, 20'480);
  Trainee fp32(Format::fp32, adagrad_rows, width, adagrad.rule);
  const auto growth = interleave(
      {step.ours(fp32.table(), bagjit::Rounding::nearest),
       large_step.ours(fp32.table(), bagjit::Rounding::nearest)},
      [&] {
        large_step.batches.refresh();
        step.batches.refresh();
      },
      Budget{}.times(session.effort));
  const auto bytes = static_cast<double>(step.workspace.bytes());
  session.report.add({suite,
                      "workspace, a lookup",
                      bytes / static_cast<double>(step.batches.lookups),
                      "B",
                      {},
                      32});
  session.report.add(
      {suite, "time for ten times the lookups, fp32", ratio(growth[1], growth[0]), "x", {}, 12});
}

}  // namespace bench::peers
