// The fused optimizers' operators.
#include "bagjit/train.hpp"

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>
#include <tuple>
#include <type_traits>
#include <utility>

#include "bagjit/forward.hpp"
#include "batches.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

static_assert(state_version == 2, "raise STATE_VERSION in bagjit/optim/_settings.py too");

Rule rule_named(const std::string& wanted) {
  for (int code = 0; code <= static_cast<int>(Rule::ftrl); ++code) {
    if (wanted == name(static_cast<Rule>(code))) return static_cast<Rule>(code);
  }
  refuse("rule = " + wanted + ": is not an optimizer");
}

// The rule's number, and the floats in each moment.
std::tuple<std::int64_t, std::int64_t, std::int64_t> state_layout(const std::string& named,
                                                                  std::int64_t rows,
                                                                  std::int64_t width) {
  const Rule rule = rule_named(named);
  const StateSize size = state_size(rule, rows, width);
  return {static_cast<std::int64_t>(rule), size.first_moment, size.second_moment};
}

std::span<float> moment_of(const OptionalTensor& moment, const char* name) {
  return moment ? elements_of<float>(*moment, ScalarType::Float, name) : std::span<float>{};
}

std::span<std::uint16_t> halves_of(const OptionalTensor& halves) {
  if (!halves) return {};
  return elements_of<std::uint16_t>(*halves, ScalarType::Short, "low_half");
}

std::int64_t* count_of(const Tensor& count, const char* name) {
  if (count.numel() != 1) refuse(std::string(name) + ": must hold one number");
  return elements_of<std::int64_t>(count, ScalarType::Long, name).data();
}

// Removes the first `count` elements, and returns them.
template <class T>
std::span<T> take(std::span<T>& rest, std::int64_t count) {
  if (count < 0 || count > std::ssize(rest)) refuse("the arguments do not describe whole groups");
  const std::span<T> taken = rest.first(count);
  rest = rest.subspan(count);
  return taken;
}

// In the order of `Settings` in bagjit/optim/_settings.py.
Optimizer take_optimizer(std::span<const double>& all_reals,
                         std::span<const std::int64_t>& all_integers) {
  const std::span reals = take(all_reals, 15);
  const std::span integers = take(all_integers, 7);
  const auto unless_negative = [](double x) { return x < 0 ? std::nullopt : std::optional(x); };
  return {.rule = static_cast<Rule>(integers[0]),
          .lr = reals[0],
          .eps = reals[1],
          .beta1 = reals[2],
          .beta2 = reals[3],
          .eta = reals[4],
          .momentum = reals[5],
          .weight_decay = reals[6],
          .decay = integers[1] != 0 ? Decay::decoupled : Decay::l2,
          .clip = unless_negative(reals[7]),
          .grad_scale = reals[8],
          .max_row_norm = unless_negative(reals[9]),
          .rounding = integers[2] != 0 ? Rounding::stochastic : Rounding::nearest,
          .seed = static_cast<std::uint64_t>(integers[3]),
          .dampening = reals[10],
          .nesterov = integers[4] != 0,
          .maximize = integers[5] != 0,
          .eps_before_correction = integers[6] != 0,
          .initial_accumulator_value = reals[11],
          .lr_decay = reals[12],
          .l1 = reals[13],
          .l2 = reals[14]};
}

template <class Void>
BasicMatrix<Void> joined(const BasicMatrix<Void>& matrix, std::int64_t together) {
  return {matrix.data, matrix.format, matrix.rows / together, matrix.width * together,
          matrix.stride_bytes * together};
}

template <class Void>
BasicMatrix<Void> rows_from(const BasicMatrix<Void>& matrix, std::int64_t first) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return {static_cast<Byte*>(matrix.data) + first * matrix.stride_bytes, matrix.format,
          matrix.rows - first, matrix.width, matrix.stride_bytes};
}

// Tables that share their settings, and so one call of the library.
class Group {
 public:
  Group(const Optimizer& optimizer, std::span<OptionalTensor> arrays,
        std::span<const std::int64_t> layouts)
      : optimizer_(optimizer),
        arrays_(arrays.begin(), arrays.end()),
        recorded_(arrays_, Integers(layouts.begin(), layouts.end())),
        batches_(recorded_.all().begin(), recorded_.all().end()) {}

  void add_table(const Tensor& weight, TrainedTable table) {
    table.weight = writable_.emplace_back(weight).matrix();
    tables_.push_back(table);
  }

  // A dense gradient looks up each row once. Narrow rows are joined, since each has a fixed cost.
  void add_dense(std::int64_t number, const Matrix& gradient) {
    const std::int64_t together = rows_to_join(tables_[number], gradient);
    const std::int64_t body = gradient.rows - gradient.rows % together;
    if (body < gradient.rows) {
      TrainedTable& table = tables_[number];
      TrainedTable tail = table;
      tail.weight = joined(rows_from(table.weight, body), gradient.rows - body);
      const auto divide = [&](auto state) {
        if (!(table.*state).empty()) table.*state = take(tail.*state, body * gradient.width);
      };
      divide(&TrainedTable::first_moment);
      divide(&TrainedTable::second_moment);
      divide(&TrainedTable::low_halves);
      add_all_rows(std::ssize(tables_), joined(rows_from(gradient, body), gradient.rows - body));
      tables_.push_back(tail);
    }
    tables_[number].weight = joined(tables_[number].weight, together);
    add_all_rows(number, joined(gradient, together));
  }

  // Raises for a bad setting, table, state or dense gradient, by a step that looks up no row.
  void check_tables() const {
    std::vector<TrainedTable> tables = tables_;
    Integers steps(tables.size());
    for (std::size_t t = 0; t < tables.size(); ++t) {
      steps[t] = *std::exchange(tables[t].steps, &steps[t]);
    }
    const std::span dense = std::span(batches_).subspan(recorded_.all().size());
    std::vector<Batch> empty(dense.begin(), dense.end());
    for (Batch& batch : empty) batch.grad_output.rows = 0;
    train_step(tables, empty, optimizer_, execution());
  }

  // Raises for a bad index or offset, by looking them up in tables that are one number each.
  void check_lookups() const {
    static constexpr float zero = 0;
    std::vector<Table> stand_ins;
    stand_ins.reserve(tables_.size());
    for (const TrainedTable& table : tables_) {
      stand_ins.emplace_back(Matrix{&zero, Format::fp32, table.weight.rows, 1, 0});
    }
    std::vector<float> output;
    for (const Batch& batch : recorded_.all()) {
      Lookups lookups = batch.lookups;
      const std::int64_t width = std::max<std::int64_t>(1, std::ssize(lookups.features));
      std::span<const Table> tables = stand_ins;
      if (lookups.features.empty()) tables = {&stand_ins.at(std::exchange(lookups.table, 0)), 1};
      output.resize(batch.grad_output.rows * width);
      forward(tables, lookups, {output.data(), batch.grad_output.rows, width}, {}, execution());
    }
  }

  // Apart from `step`, so that its memory is found before any group changes.
  void list_dense_rows() {
    const std::span dense = std::span(batches_).subspan(recorded_.all().size());
    std::int64_t most_rows = 0;
    for (const Batch& batch : dense) most_rows = std::max(most_rows, batch.grad_output.rows);
    dense_rows_.resize(most_rows);
    std::iota(dense_rows_.begin(), dense_rows_.end(), 0);
    for (Batch& batch : dense) {
      batch.lookups.indices = {dense_rows_.data(), IndexType::int64, batch.grad_output.rows};
    }
  }

  void step() {
    train_step(tables_, batches_, optimizer_, execution());
    for (WritableTable& table : writable_) table.commit();
  }

 private:
  void add_all_rows(std::int64_t table, const Matrix& gradient) {
    batches_.push_back(
        {.lookups = {.pooling = Pooling::none, .table = table}, .grad_output = gradient});
  }

  // More than 1 only where no bit of the result depends on the row that an element is in.
  [[nodiscard]] std::int64_t rows_to_join(const TrainedTable& table, const Matrix& gradient) const {
    constexpr std::int64_t joined_width = 4096;
    const MutableMatrix& weight = table.weight;
    using enum Rule;
    constexpr std::array elementwise_rules{sgd, momentum_sgd, adagrad, adam, ftrl};
    const bool is_elementwise =
        std::ranges::count(elementwise_rules, optimizer_.rule) != 0 && !optimizer_.max_row_norm &&
        (weight.format == Format::fp32 || optimizer_.rounding == Rounding::nearest);
    const bool is_contiguous = gradient.rows == weight.rows && gradient.width == weight.width &&
                               weight.stride_bytes == row_bytes(weight.format, weight.width) &&
                               gradient.stride_bytes == row_bytes(gradient.format, gradient.width);
    if (!is_elementwise || !is_contiguous || weight.rows * weight.width == 0 ||
        std::ssize(tables_) >= max_tables) {
      return 1;
    }
    return std::clamp<std::int64_t>(joined_width / weight.width, 1, weight.rows);
  }

  Optimizer optimizer_;
  std::vector<OptionalTensor> arrays_;
  Batches recorded_;
  std::vector<Batch> batches_;  // the recorded ones, then one for each dense gradient
  Integers dense_rows_;
  std::deque<WritableTable> writable_;
  std::vector<TrainedTable> tables_;
};

// Each table has two `places`: its id and its first row. Each group has three `integers` (how many
// tables, arrays and layouts are its own), then its settings there and in `reals`. `stepped` counts
// the tables that have changed, so that a step that runs out of memory can be taken up again.
void train(const std::vector<Tensor>& weights, const std::vector<OptionalTensor>& first_moments,
           const std::vector<OptionalTensor>& second_moments,
           const std::vector<OptionalTensor>& low_halves, const std::vector<Tensor>& steps,
           std::vector<OptionalTensor>& dense_gradients, const Integers& places,
           std::vector<OptionalTensor>& arrays, const Integers& layouts, const Integers& integers,
           const std::vector<double>& reals, const Tensor& stepped) {
  std::int64_t& done = *count_of(stepped, "stepped");
  std::span rest_of_arrays(arrays);
  std::span rest_of_layouts(layouts);
  std::span rest_of_reals(reals);
  std::deque<Group> groups;
  Integers ends;
  std::int64_t first = 0;
  for (std::span rest(integers); !rest.empty();) {
    const std::span counts = take(rest, 3);
    Group& group =
        groups.emplace_back(take_optimizer(rest_of_reals, rest), take(rest_of_arrays, counts[1]),
                            take(rest_of_layouts, counts[2]));
    const std::int64_t end = ends.emplace_back(first + counts[0]);
    for (std::int64_t t = first; t < end; ++t) {
      group.add_table(weights.at(t),
                      {.first_moment = moment_of(first_moments.at(t), "first_moment"),
                       .second_moment = moment_of(second_moments.at(t), "second_moment"),
                       .steps = count_of(steps.at(t), "step"),
                       .id = places.at(2 * t),
                       .first_row = places.at(2 * t + 1),
                       .low_halves = halves_of(low_halves.at(t))});
    }
    // The library checks the first group before any table changes.
    if (groups.size() > 1) group.check_lookups();
    for (std::int64_t t = first; t < end; ++t) {
      OptionalTensor& gradient = dense_gradients.at(t);
      if (gradient) group.add_dense(t - first, matrix_of(*gradient, "grad"));
    }
    if (groups.size() > 1) group.check_tables();
    group.list_dense_rows();
    first = end;
  }
  for (std::size_t g = 0; g < groups.size(); ++g) {
    groups[g].step();
    done = ends[g];
  }
}

void add_gradients(const std::vector<Tensor>& sums, std::vector<OptionalTensor>& arrays,
                   const Integers& layouts) {
  std::vector<WritableTable> writable(sums.begin(), sums.end());
  std::vector<MutableMatrix> matrices(sums.size());
  std::ranges::transform(writable, matrices.begin(), &WritableTable::matrix);
  backward(matrices, Batches(arrays, layouts).all(), {.accumulate = true}, execution());
  for (WritableTable& sum : writable) sum.commit();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("state_layout(str rule, int rows, int width) -> (int, int, int)");
  library.def(
      "train_step(Tensor(a!)[] weights, Tensor(b!)?[] first_moments, Tensor(c!)?[] second_moments, "
      "Tensor(d!)?[] low_halves, Tensor(e!)[] steps, Tensor?[] dense_gradients, int[] places, "
      "Tensor?[] arrays, int[] layouts, int[] integers, float[] reals, Tensor(f!) stepped) -> ()");
  library.def("add_gradients(Tensor(a!)[] sums, Tensor?[] arrays, int[] layouts) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CompositeExplicitAutograd, library) {
  library.impl("state_layout", BAGJIT_BOX(&state_layout));
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("train_step", BAGJIT_BOX(&train));
  library.impl("add_gradients", BAGJIT_BOX(&add_gradients));
}

}  // namespace bagjit::python
