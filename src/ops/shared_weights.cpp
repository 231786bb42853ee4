#include "ops/shared_weights.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "batch/side_by_side.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// Adds each sample's products to the weights that they came from, in order, and rounds once.
template <class Real>
void sum_over_samples(Call& call, std::span<const Matrix> tables, const CheckedLookups& part,
                      Batch repeated, const MutableVector& result, const Execution& execution) {
  Lookups& lookups = repeated.lookups;
  lookups.indices = part.indices();
  lookups.bags = part.bags();
  lookups.sample_weights = part.weights();
  lookups.batch_sizes = {};
  lookups.weights_by_position = false;
  lookups.choices = {};
  const std::span products(call.arena.array<Real>(lookups.indices.size), lookups.indices.size);
  sample_weights_backward(tables, repeated, products, execution);

  Real* const sums = call.arena.array<Real>(result.size);
  std::fill_n(sums, result.size, Real{0});
  const std::int64_t positions = result.size / std::ssize(part.slices());
  for (std::int64_t first = 0; const Slice& slice : part.slices()) {
    for (std::int64_t bag = slice.range.first; bag < slice.range.last; ++bag) {
      if (part.given().weights_by_position && !slice.weighted) break;
      Real* const own = sums + (part.given().weights_by_position ? first : part.origins()[bag]);
      const std::int64_t start = part.start(bag);
      std::int64_t length = part.start(bag + 1) - start;
      if (part.given().weights_by_position) length = std::min(length, positions);
      for (std::int64_t place = 0; place < length; ++place) own[place] += products[start + place];
    }
    first += positions;
  }
  for (std::int64_t i = 0; i < result.size; ++i)
    portable::store(result.format, result.data, i, 1, sums + i);
}

Report differentiate_parts(Call& call, std::span<const Matrix> tables, const Batch& batch,
                           const MutableVector& result, const Execution& execution) {
  const Lookups& given = batch.lookups;
  const Rows output = checked({"grad_sample_weights"}, result, Accepts::floats);
  const Rows gradient =
      checked({"grad_output"}, batch.grad_output, Accepts::floats, max_joined_width);
  require_apart(output, gradient);
  bool fp64 = output.format == Format::fp64 || gradient.format == Format::fp64;
  List<TableShape> shapes = call.list<TableShape>(tables.size());
  for (const Matrix& table : tables) {
    const Name name = one_of("table", "tables", std::ssize(shapes), tables.size());
    require_apart(output, checked(name, table, Accepts::floats));
    shapes.push_back({table.rows, table.width});
    fp64 |= table.format == Format::fp64;
  }
  if (given.pooling != Pooling::sum) {
    fail(ErrorCode::invalid_argument, "pooling: must be sum for sample weights to have a gradient");
  }
  require_at_most("features", std::ssize(given.by_feature), max_tables);
  List<CheckedLookups> parts = call.list<CheckedLookups>(side_by_side_count(given));
  add_side_by_side(call, given, shapes, {""}, gradient.rows, parts);

  const auto size_of = [&](const CheckedLookups& part) {
    const Lookups& own = part.given();
    return part.given().weights_by_position ? own.sample_weights.size : own.indices.size;
  };
  Report report;
  std::int64_t size = 0;
  std::int64_t width = 0;
  for (const CheckedLookups& part : parts) {
    for (const Rows& input : part.arrays()) require_apart(output, input);
    report.skipped += part.scan();
    size += size_of(part);
    width += part.output_width();
  }
  require_shape(gradient, parts[0].output_rows(), width);
  require_size(output, size, "one for each index, or for each sample weight that goes by position");

  size = width = 0;
  for (const CheckedLookups& part : parts) {
    const MutableVector own{output.at(0, size), output.format, size_of(part)};
    const Batch plain{part.given(),
                      {gradient.at(0, width), gradient.format, gradient.rows, part.output_width(),
                       gradient.stride}};
    size += own.size;
    width += part.output_width();
    if (own.size == 0) continue;
    const bool left_out = !given.by_feature.empty() && !given.features.empty() &&
                          !given.features[&part - parts.data()].weighted;
    if (left_out || plain.lookups.pooling != Pooling::sum) {
      std::memset(own.data, 0, layout(own.format).bytes(own.size));
    } else if (!part.shared()) {
      sample_weights_backward(tables, plain, own, execution);
    } else if (fp64) {
      sum_over_samples<double>(call, tables, part, plain, own, execution);
    } else {
      sum_over_samples<float>(call, tables, part, plain, own, execution);
    }
  }
  return report;
}

}  // namespace

Report sample_weights_by_parts(std::span<const Matrix> tables, const Batch& batch,
                               const MutableVector& result, const Execution& execution) {
  Execution inner = execution;
  inner.workspace = nullptr;  // it serves one call at a time
  return with_call(execution, [&](Call& call) {
    return differentiate_parts(call, tables, batch, result, inner);
  });
}

}  // namespace bagjit
