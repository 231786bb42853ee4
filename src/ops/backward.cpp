#include "ops/backward.hpp"

#include <cstring>

#include "batch/row_sums.hpp"
#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

RowFinish storing(const BackwardOptions& options) {
  RowFinish finish;
  finish.key.options = (options.scale_grad_by_freq ? pool_formula::divides_by_count : 0) |
                       (options.accumulate ? pool_formula::adds : 0);
  return finish;
}

void fill_with_zeros(const Call& call, const Rows& view) {
  if (view.bytes() == 0) return;
  call.for_rows(view.rows, view.row_bytes, [&](std::int64_t first, std::int64_t last) {
    const std::int64_t together = view.stride == view.row_bytes ? last - first : 1;
    for (std::int64_t row = first; row < last; row += together) {
      std::memset(view.at(row), 0, together * view.row_bytes);
    }
  });
}

// Copies out the distinct rows, once it is clear that they fit.
void list_rows(Call& call, const Groups& groups, std::span<SparseGradient> gradients) {
  List<std::int64_t> counts(gradients.size(), &call.arena);
  List<std::int64_t> firsts = call.list<std::int64_t>(groups.parts().size());
  std::int64_t total = 0;
  for (const Part& part : groups.parts()) {
    firsts.push_back(
        std::exchange(counts[part.table_number], counts[part.table_number] + part.segments));
    total += part.segments;
  }
  for (std::int64_t t = 0; t < std::ssize(gradients); ++t) {
    if (counts[t] <= std::ssize(gradients[t].rows)) continue;
    fail(ErrorCode::invalid_argument, "%s = %zu: must be at least %ld, the distinct rows",
         one_of("gradient", "gradients", t, gradients.size(), ".rows.size").text().data(),
         gradients[t].rows.size(), counts[t]);
  }
  for (std::size_t t = 0; t < gradients.size(); ++t) gradients[t].count = counts[t];
  call.team.run(std::ssize(firsts), call.team.tasks_for(total) > 1, [&](std::int64_t i) {
    const Part part = groups.parts()[i];
    void* rows = gradients[part.table_number].rows.data() + firsts[i];
    for (std::int64_t s = 0; s < part.segments; ++s) write(rows, s, part.row(s));
  });
}

Report sparse_backward(Call& call, std::span<SparseGradient> gradients,
                       std::span<const Batch> batches, const BackwardOptions& options) {
  if (options.accumulate) {
    fail(ErrorCode::invalid_argument, "accumulate = true: only a dense gradient can be added into");
  }
  require_at_most("tables", std::ssize(gradients), max_tables);
  List<Rows> targets = call.list<Rows>(gradients.size());
  List<Rows> views =
      call.list<Rows>(2 * gradients.size() + Groups::views_per_batch * batches.size());
  List<RowFinish> finishes = call.list<RowFinish>(gradients.size());
  for (const SparseGradient& gradient : gradients) {
    const auto name = [&](const char* field) {
      return one_of("gradient", "gradients", std::ssize(targets), gradients.size(), field);
    };
    const Rows values = checked(name(".values"), gradient.values, Accepts::floats);
    require_shape(values, std::ssize(gradient.rows), values.width);
    views.insert(views.end(), {values, checked(name(".rows"), gradient.rows)});
    RowFinish& finish = finishes.emplace_back(storing(options));
    attach(finish.key, finish.args, pool_formula::output, values);

    finish.bytes_per_row = values.row_bytes / 4;  // written in order, so cheap
    require_range(name(""), "table_rows", gradient.table_rows, max_rows);
    targets.emplace_back(values).rows = gradient.table_rows;
  }
  Groups groups(call, targets, Groups::Order::ascending);
  const Report report = groups.sort(batches, views);
  const RowSums sums(call, groups, finishes);
  list_rows(call, groups, gradients);
  sums.run();
  return report;
}

}  // namespace

Report dense_backward(Call& call, std::span<const MutableMatrix> grad_tables,
                      std::span<const Batch> batches, const BackwardOptions& options) {
  require_at_most("tables", std::ssize(grad_tables), max_tables);
  List<Rows> targets = call.list<Rows>(grad_tables.size());
  List<RowFinish> finishes = call.list<RowFinish>(grad_tables.size());
  for (const MutableMatrix& given : grad_tables) {
    const Name name = one_of("grad_table", "grad_tables", std::ssize(targets), grad_tables.size());
    const Rows& target = targets.emplace_back(checked(name, given, Accepts::floats));
    RowFinish& finish = finishes.emplace_back(storing(options));
    finish.scatter(pool_formula::output, target);
    finish.key.stream_prefetch = call.prefetch.for_update({&target, 1});
  }
  List<Rows> views = call.list<Rows>(targets.size() + Groups::views_per_batch * batches.size());
  views.assign(targets.begin(), targets.end());
  Groups groups(call, targets);
  const Report report = groups.sort(batches, views);
  const RowSums sums(call, groups, finishes);
  if (!options.accumulate) {
    for (const Rows& target : targets) fill_with_zeros(call, target);
  }
  sums.run();
  return report;
}

Report backward(std::span<const MutableMatrix> grad_tables, std::span<const Batch> batches,
                const BackwardOptions& options, const Execution& execution) {
  return with_call(execution,
                   [&](Call& call) { return dense_backward(call, grad_tables, batches, options); });
}

Report sparse_backward(std::span<SparseGradient> gradients, std::span<const Batch> batches,
                       const BackwardOptions& options, const Execution& execution) {
  return with_call(execution,
                   [&](Call& call) { return sparse_backward(call, gradients, batches, options); });
}

}  // namespace bagjit
