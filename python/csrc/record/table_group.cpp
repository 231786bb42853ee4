#include "table_group.hpp"

#include <torch/csrc/stable/ops.h>

#include <numeric>

#include "../runtime.hpp"

namespace bagjit::python {
namespace {

// A sweep goes through memory in rows of one width, whatever the parameter's own, since narrow rows
// each have a fixed cost.
struct Sweep {
  std::int64_t width;
  Prefetch prefetch;
};

// Intel's cores gain from fetching the next row. On AMD's, that burst stalls the row at hand.
Sweep sweep() {
  if (__builtin_cpu_is("amd")) return {2048, {}};
  return {512, {.distance = 1, .level = CacheLevel::l1}};
}

// For a tensor of any shape.
Matrix as_rows(TensorReader& tensor, const char* name) {
  if (tensor.dims() == 2 && tensor.sizes()[1] <= max_width) return tensor.matrix(name);
  const auto [rows, width] = rows_and_width(tensor.sizes());
  const Vector values = tensor.vector(name);
  return {values.data, values.format, rows, width, row_bytes(values.format, width)};
}

}  // namespace

bool can_sweep(const Optimizer& optimizer, const Tensor& parameter) {
  using enum Rule;
  constexpr std::array elementwise_rules{sgd, momentum_sgd, adagrad, adam, ftrl};
  return std::ranges::count(elementwise_rules, optimizer.rule) != 0 && !optimizer.max_row_norm &&
         (parameter.scalar_type() == ScalarType::Float ||
          optimizer.rounding == Rounding::nearest) &&
         parameter.is_contiguous();
}

std::pair<std::int64_t, std::int64_t> rows_and_width(Shape sizes) {
  const bool has_rows = sizes.size() > 1;
  const std::int64_t whole = product(sizes.slice(has_rows ? 1 : 0));
  std::int64_t width = std::min(whole, max_width);
  while (width != 0 && whole % width != 0) --width;
  return {(has_rows ? sizes[0] : 1) * (width == 0 ? 1 : whole / width), width};
}

void TableGroup::add(const Handle& parameter, TrainedTable table, PyObject* parts,
                     OptionalTensor dense) {
  TensorReader rows(Values{require_resolved(parameter.get(), "weight")});
  const Matrix view = as_rows(rows, "weight");
  const OptionalTensor& copy = rows.held();
  if (copy) copied_.emplace_back(tensor_of(parameter.object()), *copy);
  table.weight = {writable_data(copy ? copy->get() : parameter.get()), view.format, view.rows,
                  view.width, view.stride_bytes};
  if (!sweeps_) tables_.push_back(table);
  if (parts != nullptr) terms_.add(parts, std::ssize(tables_) - 1);
  if (!dense) return;
  TensorReader& gradient = viewed_.emplace_back(*std::move(dense), "a gradient");
  if (gradient.count() != rows.count()) refuse("a gradient: must have its parameter's shape");
  if (sweeps_) return add_swept(table, gradient.vector("a gradient"));
  add_dense(as_rows(gradient, "a gradient"));
}

// As a table of whole rows, and another for what is left. They share the count of steps.
void TableGroup::add_swept(TrainedTable rest, const Vector& gradient) {
  const auto add_rows = [&](std::int64_t first, std::int64_t rows, std::int64_t width) {
    TrainedTable& table = tables_.emplace_back(rest);
    const Format format = rest.weight.format;
    table.weight = {static_cast<std::byte*>(rest.weight.data) + first * row_bytes(format, 1),
                    format, rows, width, row_bytes(format, width)};
    // The last piece takes all, so that the library sees a state that is too long.
    const auto divide = [&](auto state) {
      if (first + rows * width == gradient.size) return;
      table.*state = (rest.*state).first(std::min<std::size_t>((rest.*state).size(), rows * width));
      rest.*state = (rest.*state).subspan((table.*state).size());
    };
    divide(&TrainedTable::first_moment);
    divide(&TrainedTable::second_moment);
    divide(&TrainedTable::low_halves);
    add_dense({static_cast<const std::byte*>(gradient.data) + first * row_bytes(gradient.format, 1),
               gradient.format, rows, width, row_bytes(gradient.format, width)});
  };
  const std::int64_t swept_width = sweep().width;
  const std::int64_t rows = gradient.size / swept_width;
  const std::int64_t left = gradient.size % swept_width;
  if (rows != 0 || left == 0) add_rows(0, rows, swept_width);
  if (left != 0) add_rows(rows * swept_width, 1, left);
}

// Of the last table. It looks up each row once.
void TableGroup::add_dense(const Matrix& gradient) {
  dense_terms_.push_back(terms_.batches.size());
  terms_.add(batch_of_rows({}, gradient), std::ssize(tables_) - 1);
}

std::int64_t TableGroup::lookups() const {
  std::int64_t count = 0;
  for (const Batch& batch : terms_.batches) count += batch.lookups.indices.size;
  return count;
}

void TableGroup::list_dense_rows() {
  std::int64_t most_rows = 0;
  for (const std::size_t term : dense_terms_)
    most_rows = std::max(most_rows, terms_.batches[term].grad_output.rows);
  dense_rows_.resize(most_rows);
  std::iota(dense_rows_.begin(), dense_rows_.end(), 0);
  for (const std::size_t term : dense_terms_) {
    Batch& batch = terms_.batches[term];
    batch.lookups.indices = std::span(dense_rows_).first(batch.grad_output.rows);
  }
}

void TableGroup::check() const {
  // The indices and offsets, by looking them up in tables that are one number each.
  static constexpr float zero = 0;
  std::vector<float> output;
  std::vector<Batch> empty;
  for (std::size_t term = 0; term < terms_.batches.size(); ++term) {
    Batch batch = terms_.batches[term];
    if (std::ranges::binary_search(dense_terms_, term)) {
      batch.lookups.indices.size = batch.grad_output.rows = 0;
      empty.push_back(batch);
      continue;
    }
    const std::int64_t rows = tables_[std::exchange(batch.lookups.table, 0)].weight.rows;
    const Table stand_in = Matrix{&zero, Format::fp32, rows, 1, 0};
    output.resize(batch.grad_output.rows);
    forward({&stand_in, 1}, batch.lookups, {output.data(), batch.grad_output.rows, 1}, {},
            execution());
  }
  // The settings, tables, state and dense gradients, by a step that looks up no row.
  std::vector<TrainedTable> tables = tables_;
  Integers steps(tables.size());
  for (std::size_t t = 0; t < tables.size(); ++t) {
    steps[t] = *std::exchange(tables[t].steps, &steps[t]);
  }
  train_step(tables, empty, optimizer_, execution());
}

void TableGroup::step() {
  Execution how = execution();
  if (sweeps_) how.prefetch = sweep().prefetch;
  train_step(tables_, terms_.batches, optimizer_, how);
  for (auto& [parameter, rows] : copied_) torch::stable::copy_(parameter, rows);
}

}  // namespace bagjit::python
