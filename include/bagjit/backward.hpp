// Gradients of tables and of sample weights.
#pragma once

#include <cstdint>
#include <span>

#include "bagjit/execution.hpp"
#include "bagjit/lookups.hpp"
#include "bagjit/views.hpp"

namespace bagjit {

// One forward call and the gradient of its output. A ready sparse gradient is one too: its rows
// are the indices, the pooling is `none` and its values are `grad_output`.
// Where a call takes several, they sum in order, and those of one table must share a format.
struct Batch {
  Lookups lookups{};
  Matrix grad_output{};
  std::span<const std::int32_t> winners{};  // for max pooling, from forward
};

struct BackwardOptions {
  bool accumulate = false;  // add into the gradient, and leave rows that no index names untouched
  bool scale_grad_by_freq = false;
};

// Dense gradients, each of its table's shape, in any float format.
BAGJIT_API Report backward(std::span<const MutableMatrix> grad_tables,
                           std::span<const Batch> batches, const BackwardOptions& options = {},
                           const Execution& execution = {});

inline Report backward(const MutableMatrix& grad_table, const Batch& batch,
                       const BackwardOptions& options = {}, const Execution& execution = {}) {
  return backward({&grad_table, 1}, {&batch, 1}, options, execution);
}

// Room for min(lookups, table_rows) rows always suffices.
struct SparseGradient {
  std::int64_t table_rows = 0;
  std::span<std::int64_t> rows{};  // receives the distinct rows, in ascending order
  MutableMatrix values{};          // [rows.size(), width]: receives their gradients
  std::int64_t count = 0;          // receives how many there are
};

// `options.accumulate` must be false.
BAGJIT_API Report sparse_backward(std::span<SparseGradient> gradients,
                                  std::span<const Batch> batches,
                                  const BackwardOptions& options = {},
                                  const Execution& execution = {});

inline Report sparse_backward(SparseGradient& gradient, const Batch& batch,
                              const BackwardOptions& options = {},
                              const Execution& execution = {}) {
  return sparse_backward({&gradient, 1}, {&batch, 1}, options, execution);
}

// For each index, the dot product of its row and its bag's gradient. It is 0 at padding, at a
// skipped index, outside every bag and in a feature that is not a weighted sum. With
// `weights_by_position` it has the size of the sample weights, and sums those products by position.
// By feature, it holds each feature's in turn. A shared bag's sums those of its samples, in order.
BAGJIT_API Report sample_weights_backward(std::span<const Matrix> tables, const Batch& batch,
                                          const MutableVector& grad_sample_weights,
                                          const Execution& execution = {});

inline Report sample_weights_backward(const Matrix& table, const Batch& batch,
                                      const MutableVector& grad_sample_weights,
                                      const Execution& execution = {}) {
  return sample_weights_backward({&table, 1}, batch, grad_sample_weights, execution);
}

}  // namespace bagjit
