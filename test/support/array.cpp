#include "support/array.hpp"

#include "model/numbers.hpp"
#include "model/quantized.hpp"
#include "support/check.hpp"
#include "support/emulator.hpp"

namespace bagjit::test {
namespace {

std::int64_t extent(Format format, std::int64_t rows, std::int64_t width, std::int64_t gap) {
  return rows == 0 ? 0 : rows * (model::packed_bytes(format, width) + gap) - gap;
}

bool is_close(Format format, double actual, model::Bounded expected, Tolerance tolerance) {
  if (std::isnan(expected.value)) return std::isnan(actual);
  if (std::isinf(expected.value) || expected.error == 0) {
    const double exact = model::round_to(format, expected.value);
    return actual == exact && std::signbit(actual) == std::signbit(exact);
  }
  // fp64 has 29 more bits, and one of them goes to the model's own roundings.
  const double error = tolerance.fp64 ? expected.error * 0x1p-28 : expected.error;
  const double largest = std::abs(expected.value) + error;
  if (std::isinf(actual)) {
    return actual == model::round_to(format, std::copysign(largest, expected.value));
  }
  return std::abs(actual - expected.value) <=
         error + tolerance.spacings * model::spacing(format, largest);
}

// The odd neighbour, away from zero, of an even fp16 value, on a host that rounds ties to it.
bool is_misrounded_tie(Format format, double actual, double expected) {
  if (format != Format::fp16 || !host_misrounds_fp16_ties()) return false;
  const double unit = std::copysign(model::spacing(format, std::abs(expected)), expected);
  return actual == expected + unit && std::fmod(expected, 2 * unit) == 0;
}

}  // namespace

Layout Layout::random(Random& random) {
  return {.placement = random.pick({Placement::before_guard, Placement::before_guard,
                                    Placement::after_guard, Placement::odd_address}),
          .gap = random.pick({0, 0, 0, 1, 8, 20})};
}

Array::Array(Format format, std::int64_t rows, std::int64_t width, Layout layout)
    : layout_(layout),
      buffer_(extent(format, rows, width, layout.gap), layout.placement),
      view_(buffer_.data(), format, rows, width,
            layout.gap == 0 ? dense : model::packed_bytes(format, width) + layout.gap) {}

Array::Array(Format format, const model::Grid& values, std::int64_t width, Layout layout)
    : Array(format, std::ssize(values), width, layout) {
  const std::int64_t size = model::element_bytes(format);
  for (std::int64_t r = 0; r < rows(); ++r) {
    std::byte* start = row(r).data();
    for (std::int64_t c = 0; c < width; ++c) {
      model::store(format, start + c * size, values[r][c].value);
    }
  }
}

Array Array::clone() const {
  Array copy(format(), rows(), width(), layout_);
  std::memcpy(copy.buffer_.data(), buffer_.data(), buffer_.size());
  return copy;
}

const Array& Array::seal() const {
  buffer_.seal();
  return *this;
}

MutableVector Array::vector() const { return {view_.data, format(), rows() * width()}; }

std::span<std::byte> Array::row(std::int64_t row) const {
  const std::int64_t bytes = model::packed_bytes(format(), width());
  return {buffer_.data() + row * (bytes + layout_.gap), static_cast<std::size_t>(bytes)};
}

double Array::at(std::int64_t row, std::int64_t column) const {
  return model::load(format(), this->row(row).data() + column * model::element_bytes(format()));
}

model::Grid Array::values() const {
  model::Grid grid = model::zeros(rows(), width());
  for (std::int64_t r = 0; r < rows(); ++r) {
    for (std::int64_t c = 0; c < width(); ++c) grid[r][c] = at(r, c);
  }
  return grid;
}

void Array::check_margins() const {
  buffer_.check_margins();
  for (std::int64_t r = 1; r < rows() && layout_.gap > 0; ++r) {
    require(is_untouched({row(r).data() - layout_.gap, row(r).data()}), "the gap before row ", r,
            " was written");
  }
}

void Array::check_same_bits(const Array& other) const {
  require(format() == other.format() && rows() == other.rows() && width() == other.width(),
          "the arrays differ in shape or format");
  for (std::int64_t r = 0; r < rows(); ++r) {
    if (std::memcmp(row(r).data(), other.row(r).data(), row(r).size()) == 0) continue;
    require(model::is_float(format()), "the bytes of row ", r, " differ");
    for (std::int64_t c = 0; c < width(); ++c) {
      if (is_misrounded_tie(format(), at(r, c), other.at(r, c))) continue;
      require(is_close(format(), at(r, c), other.at(r, c), {}), "the bits differ at [", r, ", ", c,
              "]: ", at(r, c), " against ", other.at(r, c));
    }
  }
}

void Array::check_close(const model::Grid& expected, Tolerance tolerance) const {
  require(std::ssize(expected) <= rows(), "the array has too few rows");
  for (std::int64_t r = 0; r < std::ssize(expected); ++r) {
    for (std::int64_t c = 0; c < width(); ++c) {
      const model::Bounded right = expected[r][c];
      const double actual = at(r, c);
      if (is_close(format(), actual, right, tolerance)) continue;
      throw Mismatch(text(name(format()), " element [", r, ", ", c, "] is ", actual,
                          "; the model gives ", right.value, " within ", right.error));
    }
  }
}

model::Grid random_values(Random& random, std::int64_t rows, std::int64_t width,
                          bool special_values) {
  model::Grid grid = model::zeros(rows, width);
  for (model::Row& row : grid) {
    for (model::Bounded& x : row) {
      x = random.uniform();
      if (!special_values || !random.chance(0.2)) continue;
      x = random.chance(0.1) ? random.pick<double>({NAN, INFINITY, -INFINITY})
                             : random.pick({0.0, -0.0, 1.0, 0x1p-130, -0x1p-20, 60000.0});
    }
  }
  return grid;
}

}  // namespace bagjit::test
