// Seeded values and indices.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "array.hpp"
#include "settings.hpp"
#include "split_mix.hpp"

namespace bagjit::cli {

// The standard distributions differ between C++ libraries, and checksums must not.
class Random {
 public:
  // Each name has a stream of its own.
  Random(std::uint64_t seed, std::string_view stream);

  // Uniform in [-1, 1), then rounded to the format.
  Array floats(Format format, const Shape& shape, const Execution& execution);
  void draw_indices(std::span<std::int64_t> indices, std::int64_t rows, Distribution distribution);

 private:
  double fraction();
  std::uint64_t zipf_rank(std::uint64_t rows);

  bench::Random bits_;
};

}  // namespace bagjit::cli
