// The one encoding of a lookup, which bagjit/_plan.py writes and describes.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "tensors.hpp"

namespace bagjit::python {

inline constexpr std::int64_t absent = -1;
inline constexpr std::int64_t one_bag = -2;  // in place of choices

struct PlanFeature {
  std::int64_t table;
  Pooling pooling;
  std::optional<std::int64_t> padding_idx;
  std::int64_t width;
  bool sparse;
  bool by_freq;
  bool translated;
  bool reads_padding;
  std::int64_t code;  // absent for a float table
  std::int64_t layout;
  std::int64_t row_map;
  std::int64_t number;
};

// Rows or columns of a matrix of indices.
struct PlanPiece {
  std::int64_t tensor;
  std::int64_t dim;
  std::int64_t start;
  std::int64_t length;  // absent drops the dimension

  bool operator==(const PlanPiece&) const = default;
};

struct PlanInput {
  struct Array {
    std::int64_t tensor;
    std::int64_t piece;  // among the plan's; absent for the whole tensor
  };

  Array indices;
  Array bags;
  std::int64_t sample_weights;
  Bags::Form form;
  bool has_columns;  // Form.COLUMNS
  std::int64_t choices = absent;
};

struct PlanBlock {
  std::optional<ScalarType> type;  // by default, the first table's
  bool keeps_winners;
  bool has_max;
  bool shares = false;
  std::vector<PlanFeature> features;
  std::vector<PlanInput> inputs;  // one for each feature, or one in the flat layout
};

struct Plan {
  explicit Plan(std::string_view text);

  std::int64_t tensors;
  bool skips;
  bool scores;
  std::vector<PlanPiece> pieces;
  std::vector<PlanBlock> blocks;
};

// Each thread decodes a text once.
std::shared_ptr<const Plan> plan_of(std::string_view text);

}  // namespace bagjit::python
