// Backward and fused rowwise Adagrad on one table and one thread.
#include <bit>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "bagjit/bagjit.hpp"
#include "fbgemm.hpp"
#include "race.hpp"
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

// One xorshift generator for each lane.
using Noise = std::array<std::uint32_t, 8>;

// Adds rate * gradient to 16 weights.
[[gnu::target("avx2,fma"), gnu::always_inline]] inline void add_scaled(float* weights, float rate,
                                                                       const float* gradient,
                                                                       Noise& /*noise*/) {
#pragma omp simd
  for (int c = 0; c < 16; ++c) weights[c] += rate * gradient[c];
}

[[gnu::target("avx2,fma"), gnu::always_inline]] inline void add_scaled(std::uint16_t* weights,
                                                                       float rate,
                                                                       const float* gradient,
                                                                       Noise& noise) {
  std::array<std::uint16_t, 16> halves{};
#pragma omp simd
  for (int lane = 0; lane < 8; ++lane) {
    noise[lane] ^= noise[lane] << 13;
    noise[lane] ^= noise[lane] >> 17;
    noise[lane] ^= noise[lane] << 5;
  }
  std::memcpy(halves.data(), noise.data(), sizeof halves);
#pragma omp simd
  for (int c = 0; c < 16; ++c) {
    const float sum = std::bit_cast<float>(std::uint32_t{weights[c]} << 16) + rate * gradient[c];
    weights[c] = (std::bit_cast<std::uint32_t>(sum) + halves[c]) >> 16;
  }
}

// FBGEMM's method in plain C++: each lookup is applied on its own, and nothing is checked. FBGEMM's
// own kernel mixes SSE with AVX, for which some processors stall at every row. A 16-bit `Weight` is
// bf16, rounded stochastically.
template <class Weight>
[[gnu::target("avx2,fma")]] void apply_each_lookup(const bagjit::TrainedTable& table,
                                                   const float* gradient, std::int64_t length,
                                                   std::span<const std::int32_t> indices,
                                                   int prefetch) {
  const std::int64_t columns = table.weight.width;
  auto* const weights = static_cast<Weight*>(table.weight.data);
  Noise noise{};
  for (Random random(indices.front()); auto& lane : noise) lane = random.next() | 1;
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
        add_scaled(weights + indices[i] * columns + line, rate, gradient + line, noise);
      }
    }
  }
}

// With an fp32 gradient, which is the only kind that FBGEMM takes.
struct Step {
  Step(std::int64_t width, std::int64_t bags, std::int64_t length = 20,
       Pattern pattern = Pattern::uniform)
      : cell{.format = Format::fp32,
             .width = width,
             .table_bytes = adagrad_rows * width * 4,
             .bags = bags,
             .length = length,
             .pattern = pattern},
        batches(cell, {}),
        gradient(Format::fp32, bags, width) {}

  [[nodiscard]] Rival ours(const bagjit::TrainedTable& table, bool stochastic,
                           const Version& version = present) const {
    return per_lookup(
        "bagjit", "", batches,
        version.train({table.weight, table.second_moment, table.steps, adagrad.lr, stochastic},
                      batches.arrays(), gradient.view));
  }

  // FBGEMM has no bf16, so its fp16 stands in.
  Rival theirs(bagjit::TrainedTable table) {
    const bool half = table.weight.format != Format::fp32;
    if (half) table.weight.format = Format::fp16;
    return at_best_prefetch("fbgemm", [&](int prefetch) {
      const auto kernel = fbgemm::rowwise_adagrad(
          table.weight.format, static_cast<int>(table.weight.width), prefetch, half);
      return [this, table, kernel](auto indices) { apply(kernel, table, indices); };
    });
  }

  Rival loop(const bagjit::TrainedTable& table) {
    return at_best_prefetch("loop", [&](int prefetch) {
      return [this, table, prefetch](auto indices) { apply_loop(table, indices, prefetch); };
    });
  }

  // `make` takes a distance, and returns what applies one call's indices.
  template <class Make>
  Rival at_best_prefetch(const char* peer, const Make& make) {
    std::vector<Rival> settings;
    for (const int prefetch : fbgemm::prefetch_distances) {
      const auto work = [this, update = make(prefetch)] {
        for (std::int64_t call = 0; call < batches.calls; ++call) update(batches.indices(call));
      };
      settings.push_back(per_lookup(peer, "prefetch " + std::to_string(prefetch), batches, work));
    }
    return fastest(settings, [this] { batches.refresh(); });
  }

  void apply_loop(const bagjit::TrainedTable& table, std::span<const std::int32_t> indices,
                  int prefetch) const {
    const auto update = table.weight.format == Format::fp32 ? apply_each_lookup<float>
                                                            : apply_each_lookup<std::uint16_t>;
    update(table, static_cast<const float*>(gradient.view.data), cell.length, indices, prefetch);
  }

  void apply(const fbgemm::Adagrad& kernel, const bagjit::TrainedTable& table,
             std::span<const std::int32_t> indices) const {
    kernel(batches.bags, batches.lookups, table.weight.rows, table.weight.data,
           static_cast<const float*>(gradient.view.data), table.second_moment.data(),
           indices.data(), batches.offsets(0).data(), static_cast<float>(adagrad.eps),
           static_cast<float>(-adagrad.lr));
  }

  // The rows and the sums that the rival leaves, after which its steps are undone.
  [[nodiscard]] std::string written_by(const Rival& rival,
                                       const bagjit::TrainedTable& table) const {
    const auto row_bytes = bagjit::row_bytes(table.weight.format, table.weight.width);
    std::vector<std::span<char>> touched{{reinterpret_cast<char*>(table.steps), 8}};
    for (std::int64_t call = 0; call < batches.calls; ++call) {
      for (const std::int32_t row : batches.indices(call)) {
        touched.emplace_back(static_cast<char*>(table.weight.data) + row * row_bytes, row_bytes);
        touched.emplace_back(reinterpret_cast<char*>(&table.second_moment[row]), sizeof(float));
      }
    }
    const auto copy = [&] {
      std::string bytes;
      for (const auto part : touched) bytes.append(part.data(), part.size());
      return bytes;
    };
    const auto before = copy();
    rival.sample();
    auto after = copy();
    for (std::size_t done = 0; const auto part : touched) {
      done += before.copy(part.data(), part.size(), done);
    }
    return after;
  }

  Cell cell;
  Batches batches;
  OwnedMatrix gradient;
};

// The peers do not merge duplicates, so they agree with bagjit only on distinct rows.
void check_peers(Format format) {
  const Step step(width, 64);
  std::vector<std::int32_t> distinct(step.batches.lookups);
  std::iota(distinct.rbegin(), distinct.rend(), 0);
  Trainee ours(format, step.batches.lookups, width, adagrad.rule);
  auto lookups = step.batches.describe(0);
  lookups.indices = distinct;
  bagjit::train_step(ours.table(), {lookups, step.gradient.view}, adagrad);
  if (format != Format::bf16 && fbgemm::has_adagrad()) {
    Trainee theirs(format, step.batches.lookups, width, adagrad.rule);
    step.apply(fbgemm::rowwise_adagrad(format, width, fbgemm::default_prefetch, false),
               theirs.table(), distinct);
    require_agreement(ours.table().weight, theirs.table().weight, "FBGEMM's rowwise Adagrad");
  }
  if (format == Format::fp16) return;
  Trainee looped(format, step.batches.lookups, width, adagrad.rule);
  step.apply_loop(looped.table(), distinct, fbgemm::default_prefetch);
  require_agreement(ours.table().weight, looped.table().weight, "the loop over lookups");
}

RaceResult compare_step(const std::string& suite, Step& step, const bagjit::TrainedTable& table,
                        const Version* release, const Budget& budget) {
  Cell cell = step.cell;
  cell.format = cell.output = table.weight.format;
  cell.table_bytes = adagrad_rows * bagjit::row_bytes(cell.format, cell.width);
  const bool stochastic = cell.format != Format::fp32;
  Field field{step.ours(table, stochastic), {step.loop(table)}};
  if (fbgemm::has_adagrad()) field.peers.push_back(step.theirs(table));
  if (release != nullptr) {
    field.release = step.ours(table, stochastic, *release);
    require_same_bits(step.written_by(field.ours, table), step.written_by(*field.release, table),
                      label(cell) + ": 0.2.0");
  }
  return race(suite, cell, field, step.batches, budget);
}

// Stochastic rounding's time over that of rounding to the nearest.
double rounding_cost(Step& step, bagjit::TrainedTable table, Format format, const Budget& budget) {
  table.weight.format = format;
  const auto samples = interleave(
      {step.ours(table, true), step.ours(table, false)}, [&] { step.batches.refresh(); }, budget);
  return ratio(samples[0], samples[1]);
}

void compare_adagrad_grid(Session& session, const std::string& suite) {
  Report& report = session.report;
  if (!fbgemm::has_adagrad()) {
    report.skip("FBGEMM's fused rowwise Adagrad: fbgemm-gpu-cpu is not installed");
  }
  const Version* const release = load_release(report);
  for (const Format format : {Format::fp32, Format::bf16, Format::fp16}) check_peers(format);
  const auto budget = Budget{.min_rounds = 21}.times(session.effort);
  std::map<Format, Standing> over_peers;
  std::map<Format, Standing> over_release;
  std::map<Format, GeometricMean> rounding;
  for (int id = 0; const std::int64_t columns : {16, 32, 64, 128, 256}) {
    if (!session.filter.widths.empty() && std::ranges::count(session.filter.widths, columns) == 0)
      continue;
    Trainee fp32(Format::fp32, adagrad_rows, columns, adagrad.rule);
    // Its pages serve fp16 too, since two allocations can differ much in speed on a virtual
    // machine. Moderate numbers of either format are finite in the other.
    Trainee bf16(Format::bf16, adagrad_rows, columns, adagrad.rule);
    for (const std::int64_t length : {1, 20}) {
      for (const Pattern pattern : {Pattern::uniform, Pattern::zipf}) {
        Step step(columns, 2048, length, pattern);
        for (const auto& table : {fp32.table(), bf16.table()}) {
          step.cell.id = id++;
          const auto result = compare_step(suite, step, table, release, budget);
          report.add(result);
          const Cell& cell = result.cell;
          over_peers[cell.format].add(cell, result.peers.front().ratio);
          if (columns <= 128) over_release[cell.format].add(cell, result.over_release);
        }
        for (const Format format : {Format::bf16, Format::fp16}) {
          rounding[format].add(rounding_cost(step, bf16.table(), format, budget));
        }
      }
    }
  }
  const std::string peers =
      fbgemm::has_adagrad() ? " against the faster of FBGEMM and the loop" : " against the loop";
  for (const auto& [format, standing] : over_peers) {
    standing.report(report, suite, name(format) + peers);
  }
  for (const auto& [format, standing] : over_release) {
    standing.report(report, suite, name(format) + std::string(" against 0.2.0, widths to 128"),
                    1.3);
  }
  for (const auto& [format, mean] : rounding) {
    const auto title = std::string("cost of stochastic rounding, ") + name(format);
    report.add({suite, title, 100 * (mean.value() - 1), "%", {}, 15});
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
  compare_adagrad_grid(session, suite);
  if (!session.filter.widths.empty()) return;
  Step step(width, 2048);
  Step large_step(width, 20'480);
  Trainee fp32(Format::fp32, adagrad_rows, width, adagrad.rule);
  const auto growth = interleave(
      {step.ours(fp32.table(), false), large_step.ours(fp32.table(), false)},
      [&] {
        large_step.batches.refresh();
        step.batches.refresh();
      },
      Budget{}.times(session.effort));
  bagjit::Workspace workspace;
  bagjit::train_step(fp32.table(), {step.batches.describe(0), step.gradient.view}, adagrad,
                     {.threads = 1, .workspace = &workspace});
  const auto bytes = static_cast<double>(workspace.bytes());
  session.report.add({suite,
                      "workspace, a lookup",
                      bytes / static_cast<double>(step.batches.lookups),
                      "B",
                      {},
                      32});
  session.report.add({suite,
                      "time for ten times the lookups, fp32",
                      10 * ratio(growth[1], growth[0]),
                      "x",
                      {},
                      12});
}

}  // namespace bench::peers
