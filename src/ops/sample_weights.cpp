// The gradient of the sample weights.
#include <atomic>
#include <cstring>
#include <list>

#include "bagjit/backward.hpp"
#include "batch/bags.hpp"
#include "batch/scoring.hpp"
#include "ops/shared_weights.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// One of the parts of one feature's lookups.
struct ScoringTask {
  const Scoring* scoring;
  std::int64_t part;
  std::int64_t parts;
};

// A sample weight's gradient is its row's score against the gradient of its bag.
void score_gradients(Call& call, const CheckedLookups& lookups, std::span<const Rows> tables,
                     const Rows& gradient, const Rows& output) {
  std::list<ScorePlan, ArenaAllocator<ScorePlan>> plans(&call.arena);
  List<Scoring> scorings = call.list<Scoring>(lookups.slices().size());
  List<ScoringTask> tasks(&call.arena);
  std::int64_t work = 0;
  for (const Slice& slice : lookups.slices()) {
    const Rows& table = tables[slice.table];
    const auto& features = lookups.given().features;
    const bool weighted = features.empty() || features[&slice - lookups.slices().data()].weighted;
    if (!weighted || slice.pooling != Pooling::sum || table.width == 0 ||
        slice.range.lookups() == 0)
      continue;
    Feature feature;
    if (slice.padding >= 0) feature.padding_idx = slice.padding;
    // The indices have been scanned, so whatever names no row is skipped.
    const ScorePlan& plan =
        plans.emplace_back(call, table, TableShape{table.rows, table.width}, feature, true);
    const Scoring& scoring =
        scorings.emplace_back(plan, lookups.given().indices, lookups.bags(), slice.range,
                              slice.part_of(gradient, table.width), output);
    const std::int64_t parts = call.team.tasks_for(scoring.work());
    for (std::int64_t part = 0; part < parts; ++part) tasks.push_back({&scoring, part, parts});
    work += scoring.work();
  }
  if (output.bytes() != 0) std::memset(output.data, 0, output.bytes());
  std::atomic<std::int64_t> status = kernel_done;
  call.team.run(std::ssize(tasks), call.team.tasks_for(work) > 1, [&](std::int64_t i) {
    status |= tasks[i].scoring->run(tasks[i].part, tasks[i].parts);
  });
  if ((status & kernel_stopped) != 0) fail_for_changing_input();
}

// Adds up each feature's lookups by their place in the bag, bag after bag, and rounds once.
template <class Real>
void sum_by_position(Call& call, const CheckedLookups& lookups, const Rows& by_lookup,
                     const Rows& output) {
  const std::int64_t positions = output.width / std::ssize(lookups.slices());
  Real* const sums = call.arena.array<Real>(output.width);
  std::fill_n(sums, output.width, Real{0});
  for (Real* own = sums; const Slice& slice : lookups.slices()) {
    std::int64_t start = slice.range.position;
    for (std::int64_t bag = slice.range.first; slice.weighted && bag < slice.range.last; ++bag) {
      const std::int64_t end = std::clamp(lookups.start(bag + 1), start, slice.range.limit);
      for (std::int64_t place = 0; place < std::min(end - start, positions); ++place)
        own[place] += read<Real>(by_lookup.data, start + place);
      start = end;
    }
    own += positions;
  }
  for (std::int64_t i = 0; i < output.width; ++i)
    portable::store(output.format, output.data, i, 1, sums + i);
}

Report differentiate(Call& call, std::span<const Matrix> given, const Batch& batch,
                     const MutableVector& result) {
  const Rows output = checked({"grad_sample_weights"}, result, Accepts::floats);
  List<Rows> tables = call.list<Rows>(given.size());
  List<TableShape> shapes = call.list<TableShape>(given.size());
  for (const Matrix& matrix : given) {
    const Name name = one_of("table", "tables", std::ssize(tables), given.size());
    require_apart(output, tables.emplace_back(checked(name, matrix, Accepts::floats)));
    shapes.push_back({matrix.rows, matrix.width});
  }
  const CheckedLookups lookups(call, batch.lookups, shapes);
  const Rows gradient =
      checked({"grad_output"}, batch.grad_output, Accepts::floats, max_joined_width);
  require_shape(gradient, lookups.output_rows(), lookups.output_width());
  const bool by_position = batch.lookups.weights_by_position;
  if (by_position) {
    require_size(output, batch.lookups.sample_weights.size, "one for each sample weight");
  } else {
    require_size(output, batch.lookups.indices.size, "one for each index");
  }
  require_apart(output, gradient);
  for (const Rows& input : lookups.arrays()) require_apart(output, input);
  if (batch.lookups.pooling != Pooling::sum) {
    fail(ErrorCode::invalid_argument, "pooling: must be sum for sample weights to have a gradient");
  }
  const Report report{lookups.scan()};

  Rows by_lookup = output;
  if (by_position) {
    const auto is_fp64 = [](const Rows& rows) { return rows.format == Format::fp64; };
    const bool fp64 = is_fp64(output) || is_fp64(gradient) || std::ranges::any_of(tables, is_fp64);
    const std::int64_t count = batch.lookups.indices.size;
    by_lookup = checked_array({""}, call.arena.array<float>(fp64 ? 2 * count : count), count,
                              fp64 ? 8 : 4, true, fp64 ? Format::fp64 : Format::fp32);
  }

  score_gradients(call, lookups, tables, gradient, by_lookup);
  if (by_position) {
    by_lookup.format == Format::fp64 ? sum_by_position<double>(call, lookups, by_lookup, output)
                                     : sum_by_position<float>(call, lookups, by_lookup, output);
  }
  return report;
}

}  // namespace

Report sample_weights_backward(std::span<const Matrix> tables, const Batch& batch,
                               const MutableVector& grad_sample_weights,
                               const Execution& execution) {
  require_at_most("tables", std::ssize(tables), max_tables);
  if (!batch.lookups.by_feature.empty() || batch.lookups.choices.size != 0)
    return sample_weights_by_parts(tables, batch, grad_sample_weights, execution);
  return with_call(execution, [&](Call& call) {
    return differentiate(call, tables, batch, grad_sample_weights);
  });
}

}  // namespace bagjit
