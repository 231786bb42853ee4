// A stride that counts values, as FBGEMM's does, would make rows overlap. No operation takes one.
#include <gtest/gtest.h>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

class Strides : public testing::Test {
 protected:
  static constexpr std::int64_t rows = 4;
  static constexpr std::int64_t width = 8;
  using Floats = std::array<float, rows * width>;

  [[nodiscard]] Matrix input(std::int64_t stride) const {
    return {values.data(), rows, width, stride};
  }

  Floats values{3, 1, 4, 1, 5, 9, 2, 6};
  Floats results{};
  MutableMatrix output{results.data(), rows, width};
  Ints indices{3, 2, 1, 0};
  Lookups lookups{indices, Bags::fixed(rows, 1)};
};

TEST_F(Strides, NoInputMayHaveRowsThatOverlap) {
  std::int64_t steps = 0;
  for (const std::int64_t stride : {1, 8, 31}) {
    const auto refused = [&](const std::function<void()>& call) {
      check_refused(invalid, {text("stride_bytes = ", stride), "32", "counts bytes"}, call);
      EXPECT_EQ(results, Floats{});
    };
    const Matrix overlapping = input(stride);
    refused([&] { forward(overlapping, lookups, output); });
    refused([&] { backward(output, {lookups, overlapping}); });
    refused([&] { train_step({.weight = output, .steps = &steps}, {lookups, overlapping}, {}); });
    refused([&] { norm_forward(overlapping, {}, output); });
  }
}

TEST_F(Strides, AStrideOfZeroRepeatsOneRow) {
  forward(input(0), lookups, output);
  for (std::int64_t i = 0; i < rows * width; ++i) EXPECT_EQ(results[i], values[i % width]);
}

}  // namespace
}  // namespace bagjit::test
