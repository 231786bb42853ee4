// Parameters that share their settings, and so one call of the library.
#pragma once

#include "bagjit/train.hpp"
#include "terms.hpp"

namespace bagjit::python {

class TableGroup {
 public:
  explicit TableGroup(const Optimizer& optimizer) : optimizer_(optimizer) {}

  // Its gradient is the sum of `parts`, which may be null, and `dense`.
  void add(const Tensor& parameter, TrainedTable table, PyObject* parts, OptionalTensor dense);

  // These three do not need the interpreter's lock. The first finds its memory, so that none is
  // missed after another group has changed. The second raises what the third would.
  void list_dense_rows();
  void check() const;
  void step();

  [[nodiscard]] const Optimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] std::int64_t lookups() const;

 private:
  void add_dense(std::int64_t number, const Matrix& gradient, std::int64_t together);
  [[nodiscard]] std::int64_t rows_to_join(const TrainedTable& table, const Matrix& gradient) const;

  Optimizer optimizer_;
  std::vector<TrainedTable> tables_;
  Terms terms_;
  std::vector<std::size_t> dense_terms_;  // their positions
  Integers dense_rows_;
  std::vector<Tensor> viewed_;
  std::vector<std::pair<Tensor, Tensor>> copied_;  // each parameter whose rows are a copy, and that
};

// The first dimension counts the rows, and a vector is one. Too wide a row is cut evenly.
std::pair<std::int64_t, std::int64_t> rows_and_width(const Tensor& parameter);

}  // namespace bagjit::python
