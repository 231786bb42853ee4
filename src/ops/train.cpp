#include "bagjit/train.hpp"

#include <bit>
#include <cmath>
#include <limits>

#include "formulas/formulas.hpp"
#include "formulas/rules.hpp"
#include "ops/trainer.hpp"

namespace bagjit {
namespace {

namespace formula = train_formula;

void require_rule(Rule rule) {
  if (!known(rule))
    fail(ErrorCode::invalid_argument, "rule = %d: must be a Rule", static_cast<int>(rule));
}

void check(const Optimizer& optimizer) {
  require_rule(optimizer.rule);
  if (optimizer.decay > Decay::decoupled || optimizer.rounding > Rounding::nearest) {
    fail(ErrorCode::invalid_argument, "decay = %d, rounding = %d: must be a Decay and a Rounding",
         static_cast<int>(optimizer.decay), static_cast<int>(optimizer.rounding));
  }
  require_not_negative("lr", optimizer.lr);
  require_not_negative("eps", optimizer.eps);
  require_not_negative("eta", optimizer.eta);
  require_not_negative("momentum", optimizer.momentum);
  require_not_negative("weight_decay", optimizer.weight_decay);
  require_not_negative("grad_scale", optimizer.grad_scale);
  require_not_negative("clip", optimizer.clip.value_or(0));
  require_not_negative("max_row_norm", optimizer.max_row_norm.value_or(0));
  for (const auto& [name, beta] :
       {std::pair("beta1", optimizer.beta1), {"beta2", optimizer.beta2}}) {
    if (beta >= 0 && beta < 1) continue;
    fail(ErrorCode::invalid_argument, "%s = %g: must be in [0, 1)", name, beta);
  }
}

std::int64_t floats_per_row(Moment moment, std::int64_t width) {
  if (moment == Moment::none) return 0;
  return moment == Moment::per_row ? 1 : width;
}

// The finalizer of SplitMix64.
std::uint64_t scramble(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

std::uint8_t options_of(const Optimizer& optimizer, Format format) {
  const auto when = [](bool wanted, formula::Option option) { return wanted ? option : 0; };
  const bool decays = optimizer.weight_decay != 0;
  return when(optimizer.scale_grad_by_freq, formula::divides_by_count) |
         when(optimizer.grad_scale != 1, formula::scales) |
         when(decays && optimizer.decay == Decay::l2, formula::l2_decay) |
         when(decays && optimizer.decay == Decay::decoupled, formula::decoupled_decay) |
         when(optimizer.max_row_norm.has_value(), formula::caps_norm) |
         when(optimizer.rounding == Rounding::stochastic && format != Format::fp32,
              formula::stochastic);
}

void set_scalars(KernelArgs& args, const Optimizer& o, std::int64_t step, std::int64_t id,
                 std::int64_t first_row) {
  const auto set = [&](formula::Scalar slot, double value) {
    args.scalars[slot] = static_cast<float>(value);
  };
  set(formula::minus_lr, -o.lr);
  set(formula::eps, o.eps);
  set(formula::beta1, o.beta1);
  set(formula::one_minus_beta1, 1 - o.beta1);
  set(formula::beta2, o.beta2);
  set(formula::one_minus_beta2, 1 - o.beta2);
  set(formula::inverse_c1, 1 / (1 - std::pow(o.beta1, step)));
  set(formula::inverse_c2, 1 / (1 - std::pow(o.beta2, step)));
  set(formula::lr_eta, o.lr * o.eta);
  set(formula::momentum, o.momentum);
  set(formula::weight_decay, o.weight_decay);
  set(formula::minus_lr_decay, -o.lr * o.weight_decay);
  set(formula::grad_scale, o.grad_scale);
  // A step at a rate of 0, with which PyTorch makes an optimizer's state, must move no row.
  set(formula::max_norm, o.lr == 0 ? HUGE_VAL : o.max_row_norm.value_or(0));
  const auto clip = static_cast<float>(o.clip.value_or(0));
  args.clip = {-clip, clip};

  const std::uint64_t random = scramble(scramble(scramble(o.seed) ^ step) ^ id);
  args.scalars[formula::random_offset] =
      std::bit_cast<float>(static_cast<std::uint32_t>(random + first_row));
  args.scalars[formula::random_key] =
      std::bit_cast<float>(static_cast<std::uint32_t>(random >> 32));
  for (int lane = 0; lane < reduction_lanes; ++lane) {
    args.lane_multipliers[lane] = static_cast<std::uint32_t>(scramble(random + lane)) | 1;
  }
}

void require_no_fp64(std::span<const Batch> batches) {
  for (const Batch& batch : batches) {
    const Vector& weights = batch.lookups.sample_weights;
    if (batch.grad_output.format == Format::fp64 ||
        (weights.data != nullptr && weights.format == Format::fp64)) {
      fail(ErrorCode::invalid_argument,
           "grad_output or sample_weights is fp64: training takes fp32, bf16 or fp16");
    }
  }
}

}  // namespace

Trainer::Trainer(Call& owner, std::span<const TrainedTable> tables, const Optimizer& optimizer)
    : optimizer_(optimizer),
      weights_(owner.list<Rows>(tables.size())),
      written_(owner.list<Rows>(3 * tables.size())),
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
  finish.key.options = options_of(optimizer_, weight.format);
  finish.key.gather.clipped = optimizer_.clip.has_value();
  finish.scatter(formula::weight, weight);

  std::array<Rows, 3> touched{weight};
  const auto add_state = [&](int stream, const char* field, std::span<float> given, Moment moment) {
    Rows state = written_.emplace_back(checked(name.field(field), given));
    const std::int64_t floats = floats_per_row(moment, weight.width);
    require_size(state, weight.rows * floats, "as state_size says for this rule");
    state.stride = state.row_bytes = floats * 4;
    state.rows = weight.rows;
    if (moment == Moment::none) return;
    finish.scatter(stream, state);
    touched[stream] = state;
  };
  const RuleState state = rule_state(optimizer_.rule);
  add_state(formula::first_moment, ".first_moment", table.first_moment, state.first);
  add_state(formula::second_moment, ".second_moment", table.second_moment, state.second);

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
  Groups groups(call, weights_);
  const Report report = groups.sort(batches, views);
  update(call, groups);
  return report;
}

Report Trainer::step(Call& call, const SplitBatch& batch, std::optional<double> lr) {
  begin(lr);
  List<Rows> views = written_views(call, batch.features.size());
  Groups groups(call, weights_);
  const Report report = groups.sort(batch, views);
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
  RowSums(call, groups, finishes_).run();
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
