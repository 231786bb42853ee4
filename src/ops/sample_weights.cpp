// The gradient of the sample weights.
#include <cstring>

#include "bagjit/backward.hpp"
#include "batch/bags.hpp"
#include "formulas/formulas.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

struct Task {
  KernelRef kernel;
  const Slice* slice;
  BagRange range;
};

// One kernel call for each stretch of lookups between padding and skipped indices. Another thread
// may have changed the arrays since their scan, so the kernel gets a checked copy of each index.
void run(const Task& task, const CheckedLookups& lookups, const Rows& table, const Rows& gradient,
         const Rows& output) {
  const Indices& indices = lookups.given().indices;
  const Slice& slice = *task.slice;
  std::array<std::uint32_t, 1024> rows;  // NOLINT(*-member-init): written before it is read
  std::array<std::uint32_t, 1024> bags;  // NOLINT(*-member-init)
  const Rows own = slice.part_of(gradient, table.width);
  KernelArgs args;
  args.streams[dot_formula::left] = {table.data, table.stride, rows.data()};
  args.streams[dot_formula::right] = {own.data, own.stride, bags.data()};
  std::int64_t position = task.range.position;
  std::int64_t taken = 0;  // the lookups just before `position`
  const auto flush = [&] {
    args.streams[dot_formula::output] = {output.at(0, position - taken),
                                         layout(output.format).bytes(1)};
    args.last = std::exchange(taken, 0);
    (*task.kernel)(args);
  };
  for (std::int64_t bag = task.range.first; bag < task.range.last; ++bag) {
    for (const std::int64_t end = std::min(lookups.start(bag + 1), task.range.limit);
         position < end; ++position) {
      const std::int64_t index = read(indices, position);
      const bool counts = index >= 0 && index < table.rows && index != slice.padding;
      if (taken == std::ssize(rows) || (!counts && taken > 0)) flush();
      if (!counts) continue;
      rows[taken] = static_cast<std::uint32_t>(index);
      bags[taken++] = static_cast<std::uint32_t>(bag - slice.range.first);
    }
  }
  flush();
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

  List<Task> tasks(&call.arena);
  std::int64_t work = 0;
  for (const Slice& slice : lookups.slices()) {
    const Rows& table = tables[slice.table];
    const auto& features = batch.lookups.features;
    const bool weighted = features.empty() || features[&slice - lookups.slices().data()].weighted;
    if (!weighted || slice.pooling != Pooling::sum || table.width == 0) continue;
    KernelKey key{.width = static_cast<std::int32_t>(table.width), .formula = FormulaKind::dot};
    key.streams[dot_formula::output] = {.format = by_lookup.format, .dense = true};
    key.streams[dot_formula::left] = {table.format, Integer::uint32,
                                      table.stride == table.row_bytes, true};
    key.streams[dot_formula::right] = {gradient.format, Integer::uint32};
    key.stream_prefetch = call.prefetch.for_reads(table, table.bytes());
    const KernelRef kernel = call.kernel(key);
    const std::int64_t own_work = slice.range.lookups() * call.work_of_lookup(table);
    lookups.split(slice.range, call.team.tasks_for(own_work), [&](const BagRange& range) {
      tasks.push_back({kernel, &slice, range});
    });
    work += own_work;
  }
  if (by_lookup.bytes() != 0) std::memset(by_lookup.data, 0, by_lookup.bytes());
  call.team.run(std::ssize(tasks), call.team.tasks_for(work) > 1, [&](std::int64_t i) {
    run(tasks[i], lookups, tables[tasks[i].slice->table], gradient, by_lookup);
  });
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
  return with_call(execution, [&](Call& call) {
    return differentiate(call, tables, batch, grad_sample_weights);
  });
}

}  // namespace bagjit
