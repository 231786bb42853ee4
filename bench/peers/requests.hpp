// Serving requests over many tables. They were fixed before the kernels were tuned: do not change
// them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "bagjit/prepared.hpp"
#include "split_mix.hpp"

namespace bench::peers {

inline constexpr std::int64_t mixed_widths = 0;  // 16, 32, 64 and 128 in turn

enum class Lengths { one_hot, dlrm, ragged };

inline constexpr std::array all_lengths{Lengths::one_hot, Lengths::dlrm, Lengths::ragged};

const char* name(Lengths lengths);

struct RequestCell {
  int id = 0;  // its position in the suite
  bagjit::Format format = bagjit::Format::fp32;
  std::int64_t width = 64;
  int tables = 26;
  Lengths lengths = Lengths::one_hot;
  std::int64_t batch = 1;
};

std::vector<RequestCell> request_cells();

// Such as "int8 w64 26 tables one-hot b16".
std::string label(const RequestCell& cell);

// A table with its one feature.
struct FeatureShape {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t length = 0;  // of every bag, unless they are ragged
  double mean_length = 0;   // of ragged bags, which are geometric

  auto operator<=>(const FeatureShape&) const = default;
};

std::vector<FeatureShape> shapes_of(const RequestCell& cell);

void draw_skewed(std::int64_t rows, std::span<std::int32_t> indices, Random& random);

// One request's arrays, which are filled again for each run as a server's would be.
class RequestArrays {
 public:
  RequestArrays(const RequestCell& cell, std::uint64_t seed);
  RequestArrays(const RequestArrays&) = delete;
  RequestArrays& operator=(const RequestArrays&) = delete;

  // Draws new skewed indices and ragged lengths, and writes the offsets again, which leaves both
  // arrays in the cache.
  void refresh();

  // Both follow each refresh. Ragged bags have no fixed lengths.
  [[nodiscard]] const bagjit::Request& flat() const { return flat_; }
  [[nodiscard]] const bagjit::Request& fixed_lengths() const { return fixed_lengths_; }

  std::vector<std::int32_t> indices;  // with room to spare for ragged bags
  std::vector<std::int32_t> offsets;

 private:
  std::vector<FeatureShape> shapes_;
  std::int64_t batch_;
  std::vector<bagjit::FeatureInput> by_feature_;
  bagjit::Request flat_;
  bagjit::Request fixed_lengths_;
  Random random_;
};

}  // namespace bench::peers
