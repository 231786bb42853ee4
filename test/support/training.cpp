#include "support/training.hpp"

#include <algorithm>

#include "model/optimizers.hpp"
#include "support/check.hpp"
#include "support/requests.hpp"

namespace bagjit::test {
namespace {

model::Trained stored_numbers(const Trainee& trainee, std::size_t table) {
  return {.weight = trainee.arrays[3 * table].values(),
          .first_moment = trainee.arrays[3 * table + 1].values(),
          .second_moment = trainee.arrays[3 * table + 2].values()};
}

// Where FTRL has `stored` a negative n, the state holds the weight in place of z. This turns
// `numbers` into that form or out of it, by `convert`.
model::Trained in_other_form(model::Trained numbers, const model::Trained& stored,
                             const Optimizer& o, decltype(model::ftrl_z) convert) {
  for (std::size_t r = 0; o.rule == Rule::ftrl && r < stored.weight.size(); ++r) {
    for (std::size_t c = 0; c < stored.weight[r].size(); ++c) {
      if (!std::signbit(stored.second_moment[r][c].value)) continue;
      model::Bounded& first = numbers.first_moment[r][c];
      model::Bounded& n = numbers.second_moment[r][c];
      if (stored.weight[r][c].value != 0) first = convert(first, {std::abs(n.value), n.error}, o);
      n.value = -n.value;
    }
  }
  return numbers;
}

model::Trained numbers_of(const Trainee& trainee, std::size_t table, const Optimizer& optimizer) {
  const model::Trained stored = stored_numbers(trainee, table);
  return in_other_form(stored, stored, optimizer, model::ftrl_z);
}

void check_table(const Trainee& trainee, std::size_t table, const model::Trained& numbers,
                 const Optimizer& optimizer) {
  const model::Trained expected =
      in_other_form(numbers, stored_numbers(trainee, table), optimizer, model::ftrl_weight);
  const Array* arrays = &trainee.arrays[3 * table];
  const bool stochastic =
      optimizer.rounding == Rounding::stochastic && arrays[0].format() != Format::fp32;
  in_context(text("the weights of table ", table),
             [&] { arrays[0].check_close(expected.weight, {.spacings = stochastic ? 1 : 0.5}); });
  in_context(text("the first moment of table ", table),
             [&] { arrays[1].check_close(expected.first_moment); });
  in_context(text("the second moment of table ", table),
             [&] { arrays[2].check_close(expected.second_moment); });
}

// A prepared step takes one batch: flat or by feature, as the seed and the step choose.
void check_prepared(const Trainee& before, const Trainee& after, const Workload& work,
                    const Optimizer& optimizer, Execution execution) {
  const Batch& batch = work.batches[0];
  const Signature signature = signature_of(batch.lookups, batch.grad_output.format);
  const FeatureArrays arrays(work.model_batches[0], signature, work.spec.layout.placement,
                             work.spec.seed);
  const bool flat = (work.spec.seed + work.spec.bags + before.steps[0]) % 2 == 0;
  execution.workspace = nullptr;
  Trainee trainee = before.clone();
  in_context(flat ? "prepared, flat" : "prepared, by feature", [&] {
    PreparedTraining training(trainee.views(), features_of(batch.lookups), optimizer, signature,
                              execution);
    const Report report = training.step(flat ? flat_request(batch.lookups) : arrays.request(),
                                        batch.grad_output, {.winners = batch.winners});
    require(report.skipped == work.skipped, "the count of skipped indices is wrong");
    trainee.check_same_bits(after);
  });
}

Trainee after_step(const Trainee& before, const Workload& work, const Optimizer& optimizer,
                   const Executions& executions) {
  Trainee after = before;
  for (std::int64_t& steps : after.steps) ++steps;
  after.arrays = same_bits_on(executions, [&](const Execution& execution) {
    Trainee trainee = before.clone();
    require(trainee.step(work.batches, optimizer, execution).skipped == work.skipped,
            "the count of skipped indices is wrong");
    require(trainee.steps == after.steps, "a step count did not grow by 1");
    return trainee.arrays;
  });
  if (work.batches.size() == 1) {
    const std::size_t turn = (work.spec.seed + before.steps[0]) % executions.size();
    for (const std::size_t i : {turn, (turn + 1 + executions.size() / 2) % executions.size()})
      check_prepared(before, after, work, optimizer, executions[i]);
  }
  return after;
}

void draw_own_settings(Random& random, Optimizer& o) {
  if (o.rule == Rule::momentum_sgd) {
    o.nesterov = random.chance(0.5);
    o.dampening = o.nesterov ? 0 : 0.25;
  } else if (o.rule == Rule::adagrad || o.rule == Rule::rowwise_adagrad) {
    o.initial_accumulator_value = random.pick({0.0, 0.1});
    o.lr_decay = random.pick({0.0, 0.5});
  } else if (o.rule == Rule::ftrl) {
    o.initial_accumulator_value = random.pick({0.0, 0.1});
    o.l1 = random.pick({0.0, 0.5});
    o.l2 = random.pick({0.0, 2.0});
  } else {
    o.eps_before_correction = o.rule != Rule::sgd && o.rule != Rule::lars;
  }
}

// The low (0) or the high (1) half of each fp32 value.
Array halves_of(const Array& whole, int half, Layout layout) {
  const Array halves(Format::bf16, whole.rows(), whole.width(), layout);
  for (std::int64_t r = 0; r < whole.rows(); ++r) {
    for (std::int64_t c = 0; c < whole.width(); ++c)
      std::memcpy(&halves.row(r)[2 * c], &whole.row(r)[4 * c + 2 * half], 2);
  }
  return halves;
}

// Not as numbers, since a low half may look like a NaN.
void check_same_bytes(const Array& actual, const Array& expected, const char* part) {
  actual.check_margins();
  for (std::int64_t r = 0; r < actual.rows(); ++r)
    require(std::ranges::equal(actual.row(r), expected.row(r)), part, " of row ", r, " differ");
}

}  // namespace

Trainee::Trainee(const Arrays& tables, Rule rule, Placement placement) : steps(tables.size()) {
  for (const Array& table : tables) {
    arrays.push_back(table.clone());
    for (const std::int64_t width : {model::first_moment_width(rule, table.width()),
                                     model::second_moment_width(rule, table.width())}) {
      const Layout layout{Buffer::aligned(placement)};
      const std::span state =
          arrays.emplace_back(Format::fp32, table.rows(), width, layout).floats();
      std::fill(state.begin(), state.end(), 0.0F);
    }
  }
}

Trainee Trainee::clone() const {
  Trainee copy = *this;
  for (Array& array : copy.arrays) array = array.clone();
  return copy;
}

std::vector<TrainedTable> Trainee::views() {
  std::vector<TrainedTable> tables;
  for (std::size_t t = 0; t < steps.size(); ++t) {
    tables.push_back({.weight = arrays[3 * t].matrix(),
                      .first_moment = arrays[3 * t + 1].floats(),
                      .second_moment = arrays[3 * t + 2].floats(),
                      .steps = &steps[t]});
  }
  return tables;
}

Report Trainee::step(std::span<const Batch> batches, const Optimizer& optimizer,
                     const Execution& execution) {
  return train_step(views(), batches, optimizer, execution);
}

void Trainee::check_same_bits(const Trainee& other) const {
  require(steps == other.steps, "the step counts differ");
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i].check_same_bits(other.arrays[i]);
}

std::string describe(const Optimizer& o) {
  return text(name(o.rule), ", lr ", o.lr, ", eps ", o.eps, ", decay ", o.weight_decay,
              o.decay == Decay::l2 ? " (L2)" : " (decoupled)", ", clip ", o.clip.value_or(INFINITY),
              ", scale ", o.grad_scale, ", row norm ", o.max_row_norm.value_or(INFINITY),
              o.scale_grad_by_freq ? ", by frequency" : "",
              o.rounding == Rounding::nearest ? ", nearest" : ", stochastic", ", dampening ",
              o.dampening, o.nesterov ? ", Nesterov" : "", o.maximize ? ", maximizing" : "",
              o.eps_before_correction ? ", eps before correction" : "", ", initial sum ",
              o.initial_accumulator_value, ", lr decay ", o.lr_decay, ", l1 ", o.l1, ", l2 ", o.l2);
}

Optimizer random_optimizer(std::uint64_t seed, Rule rule) {
  Random random(seed + 2'000'000);
  Optimizer optimizer{.rule = rule,
                      .lr = random.pick({0.01, 0.1, 0.3}),
                      .eps = random.pick({1e-8, 1e-3, 0.1}),
                      .beta1 = random.pick({0.9, 0.5, 0.0}),
                      .beta2 = random.pick({0.999, 0.8}),
                      .eta = random.pick({0.001, 0.2}),
                      .momentum = random.pick({0.9, 0.3, 0.0}),
                      .weight_decay = random.pick({0.0, 0.05}),
                      .decay = random.pick({Decay::l2, Decay::decoupled}),
                      .grad_scale = random.pick({1.0, 1.0, 0.3}),
                      .scale_grad_by_freq = random.chance(0.2),
                      .rounding = random.pick({Rounding::stochastic, Rounding::nearest}),
                      .seed = random.next()};
  if (random.chance(0.3)) optimizer.clip = 0.4;
  if (random.chance(0.3)) optimizer.max_row_norm = random.pick({0.5, 3.0});
  optimizer.maximize = random.chance(0.25);
  if (rule == Rule::ftrl) optimizer.decay = Decay::l2;
  if (random.chance(0.5)) draw_own_settings(random, optimizer);
  return optimizer;
}

void check_training(Workload& workload, const Optimizer& optimizer, int steps,
                    const Executions& executions) {
  Trainee trainee(workload.arrays, optimizer.rule, workload.spec.layout.placement);
  std::vector<model::Trained> unaided;
  for (std::size_t t = 0; t < workload.arrays.size(); ++t) {
    unaided.push_back(numbers_of(trainee, t, optimizer));
  }
  for (int step = 1; step <= steps; ++step) {
    if (step > 1) workload.draw_batches();
    const std::vector<model::RowGradients> gradients = model::backward(
        workload.model_tables, workload.model_batches,
        {.scale_by_frequency = optimizer.scale_grad_by_freq, .clip = optimizer.clip});
    in_context(text("step ", step), [&] {
      const Trainee after = after_step(trainee, workload, optimizer, executions);
      for (std::size_t t = 0; t < unaided.size(); ++t) {
        model::Trained expected = numbers_of(trainee, t, optimizer);
        model::update(expected, gradients[t], optimizer, step);
        check_table(after, t, expected, optimizer);
        if (step == 1) unaided[t] = expected;
        if (step == 1 || workload.arrays[t].format() != Format::fp32) continue;
        model::update(unaided[t], gradients[t], optimizer, step);
        in_context("the unaided model", [&] { check_table(after, t, unaided[t], optimizer); });
      }
      trainee = after;
    });
  }
}

void check_split_training(const WorkloadSpec& spec, const Optimizer& optimizer, int steps,
                          const Executions& executions) {
  const Layout dense_layout{Buffer::aligned(spec.layout.placement)};
  for (const Execution& execution : executions) {
    Workload work(spec);
    Trainee whole(work.arrays, optimizer.rule);
    Trainee split({halves_of(work.arrays[0], 1, spec.layout)}, optimizer.rule);
    const Array low = halves_of(work.arrays[0], 0, dense_layout);
    TrainedTable table = split.views()[0];
    table.low_halves = {static_cast<std::uint16_t*>(low.vector().data),
                        static_cast<std::size_t>(low.vector().size)};
    for (int step = 0; step < steps; ++step, work.draw_batches()) {
      whole.step(work.batches, optimizer, executions[0]);
      train_step({&table, 1}, work.batches, optimizer, execution);
    }
    in_context(text(describe(optimizer), ", ", describe(spec), ", ", describe(execution)), [&] {
      check_same_bytes(split.arrays[0], halves_of(whole.arrays[0], 1, {}), "the high halves");
      check_same_bytes(low, halves_of(whole.arrays[0], 0, {}), "the low halves");
      for (const int moment : {1, 2}) split.arrays[moment].check_same_bits(whole.arrays[moment]);
    });
  }
}

}  // namespace bagjit::test
