// Parameters that share their settings, and so one call of the library.
#pragma once

#include "bagjit/train.hpp"
#include "terms.hpp"

namespace bagjit::python {

class TableGroup {
 public:
  // One that `sweeps` takes only parameters that `can_sweep`, each with a dense gradient alone.
  TableGroup(const Optimizer& optimizer, bool sweeps) : optimizer_(optimizer), sweeps_(sweeps) {}

  void reserve(std::size_t parameters) {
    tables_.reserve(parameters);
    terms_.batches.reserve(parameters);
  }
  // Its gradient is the sum of `parts`, which may be null, and `dense`.
  void add(const Handle& parameter, TrainedTable table, PyObject* parts, OptionalTensor dense);

  // These three do not need the interpreter's lock. The first finds its memory, so that none is
  // missed after another group has changed. The second raises what the third would.
  void list_dense_rows();
  void check() const;
  void step();

  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] bool sweeps() const { return sweeps_; }
  [[nodiscard]] std::int64_t lookups() const;

 private:
  void add_swept(TrainedTable rest, const Vector& gradient);
  void add_dense(const Matrix& gradient);

  Optimizer optimizer_;
  bool sweeps_;
  std::vector<TrainedTable> tables_;
  Terms terms_;
  std::vector<std::size_t> dense_terms_;  // their positions
  Integers dense_rows_;
  std::vector<TensorReader> viewed_;
  std::vector<std::pair<Tensor, Tensor>> copied_;  // each parameter whose rows are a copy, and that
};

// Whether no bit of the result depends on the row that an element is in.
bool can_sweep(const Optimizer& optimizer, const Tensor& parameter);

// The first dimension counts the rows, and a vector is one. Too wide a row is cut evenly.
std::pair<std::int64_t, std::int64_t> rows_and_width(Shape sizes);

}  // namespace bagjit::python
