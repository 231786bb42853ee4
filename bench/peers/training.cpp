// Backward and fused rowwise Adagrad on one table and one thread.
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

// Bags of 20 with an fp32 gradient, which is the only kind that FBGEMM takes.
struct Step {
  Step(std::int64_t rows, std::int64_t bags)
      : batches({.format = Format::fp32, .table_bytes = rows * width * 4, .bags = bags}, {}),
        gradient(Format::fp32, bags, width) {}

  Rival ours(const bagjit::TrainedTable& table, bagjit::Rounding rounding) {
    auto optimizer = adagrad;
    optimizer.rounding = rounding;
    return timed("bagjit", "", [this, table, optimizer] {
      bagjit::train_step(table, {batches.describe(0), gradient.view}, optimizer,
                         {.threads = 1, .workspace = &workspace});
    });
  }

  // At its fastest prefetch distance.
  Rival theirs(const bagjit::TrainedTable& table, bagjit::Rounding rounding) {
    std::vector<Rival> settings;
    for (const int prefetch : fbgemm::prefetch_distances) {
      const auto kernel = fbgemm::rowwise_adagrad(table.weight.format, width, prefetch,
                                                  rounding == bagjit::Rounding::stochastic);
      settings.push_back(
          timed("fbgemm", "", [this, table, kernel] { apply(kernel, table, batches.indices(0)); }));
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
  const Step step(adagrad_rows, bags);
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
  using enum bagjit::Rounding;
  Step step(adagrad_rows, 2048);
  Step large_step(adagrad_rows, 20'480);
  Trainee fp32(Format::fp32, adagrad_rows, width, adagrad.rule);
  Trainee bf16(Format::bf16, adagrad_rows, width, adagrad.rule);
  // The same pages, since two allocations can differ much in speed on a virtual machine. Moderate
  // numbers of either format are finite in the other.
  auto fp16 = bf16.table();
  fp16.weight.format = Format::fp16;
  const auto add = [&](const std::string& name, double value, const char* unit,
                       std::optional<double> at_least = {}, std::optional<double> at_most = {}) {
    session.report.add({suite, name, value, unit, at_least, at_most});
  };
  std::vector rivals{step.ours(fp32.table(), nearest), step.ours(bf16.table(), stochastic),
                     step.ours(bf16.table(), nearest), step.ours(fp16, stochastic),
                     step.ours(fp16, nearest)};
  if (fbgemm::has_adagrad()) {
    check_adagrad(Format::fp32);
    check_adagrad(Format::fp16);
    rivals.push_back(step.theirs(fp32.table(), nearest));
    rivals.push_back(step.theirs(fp16, stochastic));
    rivals.push_back(step.theirs(fp16, nearest));
  } else {
    session.report.skip("FBGEMM's fused rowwise Adagrad: fbgemm-gpu-cpu is not installed");
  }
  const auto budget = Budget{.min_rounds = 21}.times(session.effort);
  const auto samples = interleave(
      rivals, [&] { step.batches.refresh(); }, budget);
  const auto lookups = step.batches.lookups;
  add("fp32, a lookup", ns_each(samples[0], lookups), "ns");
  add("bf16 with stochastic rounding, a lookup", ns_each(samples[1], lookups), "ns");
  if (fbgemm::has_adagrad()) {
    add("fp32 against FBGEMM's fp32", ratio(samples[5], samples[0]), "x", 1);
    add("bf16 against FBGEMM's fp16, both stochastic", ratio(samples[6], samples[1]), "x", 1.3);
    add("fp16 against FBGEMM's fp16, both stochastic", ratio(samples[6], samples[3]), "x");
    add("bf16 against FBGEMM's fp16, both to nearest", ratio(samples[7], samples[2]), "x");
  }
  add("cost of stochastic rounding, bf16", 100 * (ratio(samples[1], samples[2]) - 1), "%", {}, 15);
  add("cost of stochastic rounding, fp16", 100 * (ratio(samples[3], samples[4]) - 1), "%", {}, 15);
  add("workspace, a lookup",
      static_cast<double>(step.workspace.bytes()) / static_cast<double>(lookups), "B", {}, 32);

  const auto growth = interleave(
      {rivals[0], large_step.ours(fp32.table(), nearest)},
      [&] {
        large_step.batches.refresh();
        step.batches.refresh();
      },
      Budget{}.times(session.effort));
  add("time for ten times the lookups, fp32", ratio(growth[1], growth[0]), "x", {}, 12);
}

}  // namespace bench::peers
