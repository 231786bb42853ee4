// The same arrays and lookups in C and in C++.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "bagjit/bagjit.h"
#include "bagjit/bagjit.hpp"

namespace bagjit::c_test {

#define ASSERT_OK(call) ASSERT_EQ(call, BAGJIT_OK) << bagjit_last_error()

constexpr std::int64_t rows = 7;
constexpr std::int64_t width = 12;
using Floats = std::vector<float>;

inline Floats wave(std::int64_t count, float phase) {
  Floats values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = std::sin(phase + static_cast<float>(i));
  return values;
}

// One array of fp32 rows, with its views for both languages.
struct Array {
  Array(std::int64_t rows, std::int64_t width, float phase)
      : rows(rows), width(width), values(wave(rows * width, phase)) {}
  MutableMatrix cpp() { return {values.data(), rows, width}; }
  bagjit_matrix in() { return {values.data(), BAGJIT_FORMAT_FP32, rows, width, BAGJIT_DENSE}; }
  bagjit_mutable_matrix out() {
    return {values.data(), BAGJIT_FORMAT_FP32, rows, width, BAGJIT_DENSE};
  }
  bagjit_vector flat_in() { return {values.data(), BAGJIT_FORMAT_FP32, rows * width}; }
  bagjit_mutable_vector flat_out() { return {values.data(), BAGJIT_FORMAT_FP32, rows * width}; }

  std::int64_t rows;
  std::int64_t width;
  Floats values;
};

// `actual` goes to the C function and `expected` to the C++ one.
struct Pair {
  Pair(std::int64_t rows, std::int64_t width, float phase)
      : actual(rows, width, phase), expected(actual), before(actual.values) {}
  [[nodiscard]] testing::AssertionResult changed_alike() const {
    if (actual.values == before) return testing::AssertionFailure() << "nothing was written";
    if (actual.values != expected.values) return testing::AssertionFailure() << "they differ";
    return testing::AssertionSuccess();
  }

  Array actual;
  Array expected;
  Floats before;
};

template <class T>
const T* address(const T& temporary) {
  return &temporary;
}

// Four weighted bags, with a padding row, a repeated row and one bad index.
class CApi : public testing::Test {
 protected:
  std::vector<std::int32_t> indices{3, 1, 3, 6, 99, 0, 2, 3};
  std::vector<std::int16_t> lengths{3, 0, 3, 2};
  Array weights{1, 8, 1};
  Array table{rows, width, 2};
  Array grad{4, width, 3};

  Lookups lookups{.indices = indices,
                  .bags = Bags::lengths(lengths),
                  .sample_weights = weights.values,
                  .padding_idx = 1,
                  .skip_bad_indices = true};
  bagjit_lookups c_lookups{
      .struct_size = sizeof c_lookups,
      .indices = {indices.data(), BAGJIT_INDEX_INT32, 8},
      .bags = {.form = BAGJIT_BAGS_LENGTHS, .values = {lengths.data(), BAGJIT_INDEX_INT16, 4}},
      .sample_weights = weights.flat_in(),
      .has_padding_idx = 1,
      .padding_idx = 1,
      .skip_bad_indices = 1};
  Batch batch{.lookups = lookups, .grad_output = grad.cpp()};
  bagjit_batch c_batch{sizeof c_batch, &c_lookups, grad.in()};
  bagjit_report report{sizeof report, -1};
};

}  // namespace bagjit::c_test
