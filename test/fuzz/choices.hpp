// Turns a fuzzer's bytes into views. Most are right and a few are bent, but none lies: every view
// either has the memory that it describes, or breaks a limit and has none.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <limits>
#include <random>

#include "buffers.hpp"

namespace fuzz {

class Choices {
 public:
  Choices(const std::uint8_t* data, std::size_t size) : bytes_(data, size) {}

  Buffers buffers;

  std::int64_t below(std::int64_t bound) {
    return bytes_.ConsumeIntegralInRange<std::int64_t>(0, std::max<std::int64_t>(bound, 1) - 1);
  }
  std::int32_t flag() { return static_cast<std::int32_t>(below(2)); }
  bool rarely() { return below(256) == 200; }
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(std::ssize(values))];
  }

  // Usually `size`; else its neighbour, or a size that no array may have.
  std::int64_t bend(std::int64_t size) {
    constexpr auto most = std::numeric_limits<std::int64_t>::max();
    return rarely() ? one_of<std::int64_t>({size + 1, size - 1, 0, -1, most, most / 2 + 2, ~most})
                    : size;
  }
  std::int32_t enumerator(std::int32_t count, std::int32_t first = 0) {
    if (rarely()) return one_of({-1, 3, 4, 8, 10, 13, 255, 256, 1 << 30});
    return first + static_cast<std::int32_t>(below(count));
  }
  double number(double usual) {
    using Limits = std::numeric_limits<double>;
    if (below(16) != 15) return usual;
    return one_of({0.0, -1.0, 1.0, 3.0, 1e-300, 1e300, Limits::infinity(), Limits::quiet_NaN()});
  }
  std::int64_t width() {
    if (below(16) == 15) return one_of({513, 1100});
    return flag() != 0 ? 4 * below(40) : one_of({1, 3, 7, 17, 33, 0});
  }
  bagjit_format float_format() { return enumerator(below(8) == 7 ? 4 : 3); }

  template <class View>
  View matrix(bagjit_format format, std::int64_t rows, std::int64_t width, Role role) {
    View view{nullptr, format, bend(rows), bend(width), BAGJIT_DENSE};
    std::int64_t row = 0;
    if (!backed(view.rows) || bagjit_row_bytes(format, view.width, &row) != BAGJIT_OK) {
      view.data = buffers.add(0, role);
      return view;
    }
    std::int64_t stride = row;
    if (below(4) == 3) view.stride_bytes = stride = row + below(9);
    if (rarely()) {
      view.stride_bytes = one_of<std::int64_t>({BAGJIT_BROADCAST, 0, -3, row - 1, INT64_MAX});
      // Two rows that far apart would overflow nothing, and so would be a lie.
      if (view.stride_bytes == INT64_MAX && view.rows == 2) view.stride_bytes = -4;
      stride = view.stride_bytes == BAGJIT_BROADCAST ? 0 : row;
    }
    const std::int64_t bytes = view.rows == 0 ? 0 : (view.rows - 1) * stride + row;
    view.data = array(bytes, role, {format, view.rows, view.width, stride});
    return view;
  }

  template <class View>
  View vector(bagjit_format format, std::int64_t size, Role role) {
    size = bend(size);
    Floats floats{format, 1, backed(size) ? size : 0, 0};
    return {array(floats.width * floats.size(), role, floats), format, size};
  }

  // value(i) gives each integer.
  template <class Value>
  bagjit_indices integers(bagjit_index_type type, std::int64_t size, Value value,
                          Role role = Role::input) {
    size = bend(size);
    const int each = type >= 0 && type <= BAGJIT_INDEX_INT64 ? 2 << type : 0;
    const std::int64_t count = backed(size) ? size : 0;
    std::uint8_t* data = buffers.add(count * each, role);
    const std::int64_t spoiled = below(16) == 15 ? below(count) : -1;
    for (std::int64_t i = 0; i < count; ++i) {
      std::int64_t integer = value(i);
      if (i == spoiled) {
        integer = one_of<std::int64_t>(
            {integer + 1, -1, -2, 99, INT32_MAX, (1LL << 32) + 1, INT64_MAX, INT64_MIN});
      }
      std::memcpy(data + i * each, &integer, each);
    }
    return {rarely() ? nullptr : data, type, size};
  }

  std::uint64_t random() {
    state_ = state_ * 6364136223846793005 + 1442695040888963407;
    return state_ ^ (state_ >> 32);
  }
  std::int64_t random_below(std::int64_t bound) {
    return bound <= 0 ? 0 : static_cast<std::int64_t>(random() % bound);
  }

 private:
  static bool backed(std::int64_t size) { return size >= 0 && size <= BAGJIT_MAX_LOOKUPS; }

  // Floats are near 1, or else any bits at all.
  void* array(std::int64_t bytes, Role role, const Floats& floats) {
    std::uint8_t* data = buffers.add(bytes, role, floats);
    static const std::vector<std::uint8_t> noise = [] {
      std::vector<std::uint8_t> made(2 * Buffers::capacity);
      std::ranges::generate(made, std::mt19937());
      return made;
    }();
    std::memcpy(data, noise.data() + random_below(Buffers::capacity), bytes);
    if (below(4) != 3) {
      const std::uint64_t exponent = floats.infinity();
      floats.transform(data, [=](std::uint64_t bits) {
        return (bits & ~exponent) | (exponent & exponent >> 1);
      });
    }
    return rarely() ? nullptr : data;
  }

  FuzzedDataProvider bytes_;
  std::uint64_t state_ = below(256);
};

}  // namespace fuzz
