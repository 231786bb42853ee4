// EmbeddingBag forward and backward in fp64. It shares no code with the library.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "bagjit/lookups.hpp"
#include "model/bounded.hpp"

namespace bagjit::model {

struct Table {
  std::int64_t width = 0;
  Grid values{};               // of a quantized table: scale * code
  std::vector<double> bias{};  // of each row of a quantized table
  std::optional<std::vector<std::int32_t>> row_map{};

  [[nodiscard]] std::int64_t rows() const;  // that an index may name
};
using Tables = std::vector<Table>;

// Every call is described as a many-table one. Without pooling each index is a bag.
struct Batch {
  std::vector<std::int64_t> indices{};
  std::vector<std::int64_t> offsets{};  // features * bags + 1
  std::vector<double> weights{};        // empty without sample weights
  std::vector<Feature> features{};
  Grid grad_output{};
};

struct Pooled {
  Grid output{};
  std::vector<std::optional<std::int32_t>> winners{};  // absent outside max pooling
  std::int64_t skipped = 0;
};

std::int64_t output_width(const Tables& tables, const std::vector<Feature>& features);

Pooled forward(const Tables& tables, const Batch& batch);

struct GradientOptions {
  bool scale_by_frequency = false;
  std::optional<double> clip{};
};

// The gradient of each row that is looked up.
using RowGradients = std::map<std::int64_t, Row>;

std::vector<RowGradients> backward(const Tables& tables, const std::vector<Batch>& batches,
                                   const GradientOptions& options);

// The batch's gradient holds the queries, so these are also the sample weights' gradients.
Row scores(const Tables& tables, const Batch& batch);

// Scales each row that is looked up, and whose p-norm is above `max_norm`.
Grid renorm(const Tables& tables, const Batch& batch, double max_norm, double p);

}  // namespace bagjit::model
