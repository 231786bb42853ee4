// A matrix in guarded memory, and the two ways to judge one: by the model and by its bits.
#pragma once

#include <cstdint>
#include <vector>

#include "bagjit/views.hpp"
#include "model/bounded.hpp"
#include "support/buffer.hpp"
#include "support/random.hpp"

namespace bagjit::test {

struct Layout {
  Placement placement = Placement::before_guard;
  std::int64_t gap = 0;  // bytes between rows

  static Layout random(Random& random);
};

struct Tolerance {
  bool fp64 = false;      // the call computes in fp64
  double spacings = 0.5;  // of the array's format, on top of the model's bound
};

// Copies share their memory; clone() does not.
class Array {
 public:
  Array() = default;
  Array(Format format, std::int64_t rows, std::int64_t width, Layout layout = {});
  // Rounds each value to the format.
  Array(Format format, const model::Grid& values, std::int64_t width, Layout layout = {});

  [[nodiscard]] Array clone() const;
  // Makes the memory read-only.
  const Array& seal() const;  // NOLINT(modernize-use-nodiscard)

  [[nodiscard]] Format format() const { return view_.format; }
  [[nodiscard]] std::int64_t rows() const { return view_.rows; }
  [[nodiscard]] std::int64_t width() const { return view_.width; }
  [[nodiscard]] MutableMatrix matrix() const { return view_; }
  [[nodiscard]] MutableVector vector() const;  // all the rows, which must have no gap
  [[nodiscard]] std::span<float> floats() const { return buffer_.as<float>(); }
  [[nodiscard]] std::span<std::byte> row(std::int64_t row) const;

  [[nodiscard]] double at(std::int64_t row, std::int64_t column) const;
  [[nodiscard]] model::Grid values() const;

  // Nothing was written between the rows or around them.
  void check_margins() const;
  // Any NaN equals any other.
  void check_same_bits(const Array& other) const;
  // Checks as many rows as `expected` has. A value with no error must keep its sign, even at zero.
  void check_close(const model::Grid& expected, Tolerance tolerance = {}) const;

 private:
  Layout layout_;
  Buffer buffer_;
  MutableMatrix view_;
};

// Uniform in [-1, 1]. Special values are NaN, infinities, zeros, subnormals and ties.
model::Grid random_values(Random& random, std::int64_t rows, std::int64_t width,
                          bool special_values = false);

}  // namespace bagjit::test
