#include "table_group.hpp"

#include <torch/csrc/stable/ops.h>

#include <numeric>
#include <type_traits>

#include "../runtime.hpp"

namespace bagjit::python {
namespace {

// As `matrix_of`, for a tensor of any shape.
Matrix as_rows(Tensor& tensor, const char* name) {
  if (tensor.dim() == 2 && tensor.size(1) <= max_width) return matrix_of(tensor, name);
  const auto [rows, width] = rows_and_width(tensor);
  OptionalTensor flat = tensor;
  const Vector values = vector_of(flat, name);
  tensor = *flat;
  return {values.data, values.format, rows, width, row_bytes(values.format, width)};
}

template <class Void>
BasicMatrix<Void> joined(const BasicMatrix<Void>& matrix, std::int64_t together) {
  return {matrix.data, matrix.format, matrix.rows / together, matrix.width * together,
          matrix.stride_bytes * together};
}

// The rows from `first` on, as one.
template <class Void>
BasicMatrix<Void> tail_of(const BasicMatrix<Void>& matrix, std::int64_t first) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return joined<Void>({static_cast<Byte*>(matrix.data) + first * matrix.stride_bytes, matrix.format,
                       matrix.rows - first, matrix.width, matrix.stride_bytes},
                      matrix.rows - first);
}

}  // namespace

std::pair<std::int64_t, std::int64_t> rows_and_width(const Tensor& parameter) {
  const Shape sizes = parameter.sizes();
  const bool has_rows = sizes.size() > 1;
  const std::int64_t whole = std::accumulate(sizes.begin() + (has_rows ? 1 : 0), sizes.end(),
                                             std::int64_t{1}, std::multiplies{});
  std::int64_t width = std::min(whole, max_width);
  while (width != 0 && whole % width != 0) --width;
  return {(has_rows ? sizes[0] : 1) * (width == 0 ? 1 : whole / width), width};
}

void TableGroup::add(const Tensor& parameter, TrainedTable table, PyObject* parts,
                     OptionalTensor dense) {
  require_resolved(parameter, "weight");
  Tensor rows = parameter;
  const Matrix view = as_rows(rows, "weight");
  if (rows.get() != parameter.get()) copied_.emplace_back(parameter, rows);
  table.weight = {rows.mutable_data_ptr(), view.format, view.rows, view.width, view.stride_bytes};
  const std::int64_t number = std::ssize(tables_);
  tables_.push_back(table);
  const std::size_t earlier_terms = terms_.batches.size();
  if (parts != nullptr) terms_.add(parts, number);
  if (!dense) return;
  const Matrix gradient = as_rows(viewed_.emplace_back(*dense), "a gradient");
  const bool is_alone = terms_.batches.size() == earlier_terms;
  add_dense(number, gradient, is_alone ? rows_to_join(table, gradient) : 1);
}

// A dense gradient looks up each row once. Narrow rows are joined, since each has a fixed cost.
void TableGroup::add_dense(std::int64_t number, const Matrix& gradient, std::int64_t together) {
  const auto add_term = [&](const Matrix& rows, std::int64_t table) {
    dense_terms_.push_back(terms_.batches.size());
    terms_.add(batch_of_rows({}, rows), table);
  };
  add_term(joined(gradient, together), number);
  TrainedTable& table = tables_[number];
  TrainedTable tail = table;
  table.weight = joined(table.weight, together);
  const std::int64_t body = gradient.rows - gradient.rows % together;
  if (body == gradient.rows) return;
  tail.weight = tail_of(tail.weight, body);
  const auto divide = [&](auto state) {
    const auto size = std::min<std::size_t>((table.*state).size(), body * gradient.width);
    table.*state = (table.*state).first(size);
    tail.*state = (tail.*state).subspan(size);
  };
  divide(&TrainedTable::first_moment);
  divide(&TrainedTable::second_moment);
  divide(&TrainedTable::low_halves);
  add_term(tail_of(gradient, body), std::ssize(tables_));
  tables_.push_back(tail);
}

// More than 1 only where no bit of the result depends on the row that an element is in.
std::int64_t TableGroup::rows_to_join(const TrainedTable& table, const Matrix& gradient) const {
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
  train_step(tables_, terms_.batches, optimizer_, execution());
  for (auto& [parameter, rows] : copied_) torch::stable::copy_(parameter, rows);
}

}  // namespace bagjit::python
