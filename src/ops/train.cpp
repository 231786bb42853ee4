#include "bagjit/train.hpp"

#include <algorithm>
#include <limits>

#include "formulas/formulas.hpp"
#include "formulas/rules.hpp"
#include "ops/ftrl_forms.hpp"
#include "ops/optimizer.hpp"
#include "ops/trainer.hpp"

namespace bagjit {
namespace {

namespace formula = train_formula;

std::int64_t floats_per_row(Moment moment, std::int64_t width) {
  if (moment == Moment::none) return 0;
  return moment == Moment::per_row ? 1 : width;
}

void require_no_fp64(std::span<const Batch> batches) {
  const auto has_fp64 = [](const auto& arrays) {
    return arrays.sample_weights.data != nullptr && arrays.sample_weights.format == Format::fp64;
  };
  for (const Batch& batch : batches) {
    require_at_most("features", std::ssize(batch.lookups.by_feature), max_tables);
    if (batch.grad_output.format == Format::fp64 || has_fp64(batch.lookups) ||
        std::ranges::any_of(batch.lookups.by_feature, has_fp64)) {
      fail(ErrorCode::invalid_argument,
           "grad_output or sample_weights is fp64: training takes fp32, bf16 or fp16");
    }
  }
}

}  // namespace

Trainer::Trainer(Call& owner, std::span<const TrainedTable> tables, const Optimizer& optimizer)
    : optimizer_(optimizer),
      weights_(owner.list<Rows>(tables.size())),
      written_(owner.list<Rows>(4 * tables.size())),
      finishes_(owner.list<RowFinish>(tables.size())),
      counters_(owner.list<Counter>(tables.size())) {
  check(optimizer);
  for (const TrainedTable& table : tables)
    add_table(owner, table, one_of("table", "tables", std::ssize(weights_), tables.size()));
}

void Trainer::add_table(const Call& call, const TrainedTable& table, const Name& name) {
  const Rows& weight =
      weights_.emplace_back(checked(name.field(".weight"), table.weight, Accepts::fp32_or_16_bits));
  written_.push_back(weight);
  if (table.steps == nullptr) {
    fail(ErrorCode::invalid_argument, "%s is null: must point to the count of steps taken",
         name.field(".steps").text().data());
  }
  require_range(name, "first_row", table.first_row, max_rows - weight.rows);
  counters_.push_back({table.steps, table.id.value_or(std::ssize(counters_)), table.first_row});

  RowFinish& finish = finishes_.emplace_back();
  finish.key.formula = FormulaKind::train;
  finish.key.variant = static_cast<std::uint8_t>(optimizer_.rule);
  finish.key.options = options_of(optimizer_, table);
  finish.key.gather.clipped = optimizer_.clip.has_value();
  finish.scatter(formula::weight, weight);

  std::array<Rows, 4> touched{weight};
  const auto add_state = [&](int stream, Rows state, Format format, std::int64_t per_row) {
    require_size(
        state, weight.rows * per_row,
        stream == formula::low_halves ? "one for each weight" : "as state_size says for this rule");
    written_.push_back(state);
    state.format = format;
    state.stride = state.row_bytes = layout(format).bytes(per_row);
    state.rows = weight.rows;
    if (per_row == 0) return;
    finish.scatter(stream, state);
    touched[stream] = state;
  };
  const RuleState state = rule_state(optimizer_.rule);
  add_state(formula::first_moment, checked(name.field(".first_moment"), table.first_moment),
            Format::fp32, floats_per_row(state.first, weight.width));
  add_state(formula::second_moment, checked(name.field(".second_moment"), table.second_moment),
            Format::fp32, floats_per_row(state.second, weight.width));
  if (!table.low_halves.empty()) {
    if (weight.format != Format::bf16) {
      fail(ErrorCode::invalid_argument, "%s: must not be given for %s, only for bf16",
           name.field(".low_halves").text().data(), bagjit::name(weight.format));
    }
    add_state(formula::low_halves, checked(name.field(".low_halves"), table.low_halves),
              Format::bf16, weight.width);
  }

  finish.key.stream_prefetch = call.prefetch.for_update(touched);
}

void Trainer::keep_kernels(Call& call, const Batch& example, std::span<KeptKernels> kept) {
  require_no_fp64({&example, 1});
  List<Rows> views = written_views(call, 1);
  Groups groups(call, weights_);
  groups.sort({&example, 1}, views);
  for (std::size_t t = 0; const TableGroups& table : groups.tables()) {
    finishes_[t].kept = &kept[t];
    if (!table.sources.empty() && table.width != 0) kept[t].find(call, table, finishes_[t]);
    ++t;
  }
}

Report Trainer::step(Call& call, std::span<const Batch> batches, std::optional<double> lr) {
  begin(lr);
  require_no_fp64(batches);
  List<Rows> views = written_views(call, batches.size());
  const bool has_state = optimizer_.rule != Rule::sgd;
  Groups groups(call, weights_, has_state ? Groups::Order::paged : Groups::Order::any);
  const Report report = groups.sort(batches, views);
  update(call, groups);
  return report;
}

List<Rows> Trainer::written_views(Call& call, std::size_t batches) const {
  List<Rows> views = call.list<Rows>(written_.size() + Groups::views_per_batch * batches);
  views.assign(written_.begin(), written_.end());
  return views;
}

void Trainer::begin(std::optional<double> lr) {
  Optimizer now = optimizer_;
  now.lr = lr.value_or(now.lr);
  require_not_negative("lr", now.lr);
  for (std::int64_t t = 0; Counter & counter : counters_) {
    const auto taken = read<std::int64_t>(counter.steps, 0);
    require_range(one_of("table", "tables", t, counters_.size()), "steps", taken,
                  std::numeric_limits<std::int64_t>::max() - 1);
    counter.step = taken + 1;
    set_scalars(finishes_[t++].args, now, counter.step, counter.id, counter.first_row);
  }
}

void Trainer::update(Call& call, const Groups& groups) const {
  const RowSums sums(call, groups, finishes_);
  const bool is_ftrl = optimizer_.rule == Rule::ftrl;
  if (is_ftrl) follow_ftrl_settings(call, finishes_, weights_);
  sums.run();
  if (is_ftrl) note_ftrl_states(finishes_, weights_, groups);
  // Assigned, not incremented, so that tables may share a count.
  for (const Counter& counter : counters_) write(counter.steps, 0, counter.step);
}

StateSize state_size(Rule rule, std::int64_t rows, std::int64_t width) {
  require_rule(rule);
  require_range({"table"}, "rows", rows, max_rows);
  require_range({"table"}, "width", width, max_width);
  const RuleState state = rule_state(rule);
  return {rows * floats_per_row(state.first, width), rows * floats_per_row(state.second, width)};
}

Report train_step(std::span<const TrainedTable> tables, std::span<const Batch> batches,
                  const Optimizer& optimizer, const Execution& execution) {
  require_at_most("tables", std::ssize(tables), max_tables);
  return with_call(
      execution, [&](Call& call) { return Trainer(call, tables, optimizer).step(call, batches); });
}

}  // namespace bagjit
