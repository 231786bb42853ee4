// Decodes the plan of `bagjit::pool_many`, which bagjit/_compile/plan.py encodes and describes.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "../tensors.hpp"

namespace bagjit::python {

struct LookupPlan {
  static constexpr std::int64_t absent = -1;

  struct Array {
    std::int64_t tensor;
    std::int64_t dim;  // absent for the whole tensor
    std::int64_t start;
    std::int64_t length;  // absent drops the dimension
  };

  struct Lookup {
    std::int64_t number;
    std::int64_t table;
    std::int64_t row_map;
    std::int64_t layout;  // absent in version 1, whose `format` is a whole Packing
    std::int64_t format;  // the layout's code; absent for a float table, whose own width counts
    std::int64_t width;
    std::int64_t indices;  // an array, like `bags`
    std::int64_t bags;
    std::int64_t sample_weights;
    std::int64_t form;
    std::int64_t pooling;
    std::int64_t padding_idx;
  };

  struct Block {
    ScalarType type;
    bool keeps_winners;
    std::vector<Lookup> lookups;
  };

  explicit LookupPlan(std::string_view text);

  std::vector<Array> arrays;
  std::vector<Block> blocks;
};

}  // namespace bagjit::python
