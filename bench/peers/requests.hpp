// Serving requests over many tables. They were fixed before the kernels were tuned: do not change
// them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bagjit/prepared.hpp"
#include "split_mix.hpp"

namespace bench::peers {

inline constexpr std::int64_t mixed_widths = 0;  // 16, 32, 64 and 128 in turn

struct RequestCell {
  int id = 0;  // its position in the suite
  bagjit::Format format = bagjit::Format::fp32;
  std::int64_t width = 64;
  int tables = 26;
  bool one_hot = true;  // or else DLRM-v2's lengths
  std::int64_t batch = 1;

  [[nodiscard]] const char* lengths() const { return one_hot ? "one-hot" : "dlrm"; }
};

std::vector<RequestCell> request_cells();

// Such as "int8 w64 26 tables one-hot b16".
std::string label(const RequestCell& cell);

// A table with its one feature.
struct FeatureShape {
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t length = 0;  // of every bag

  auto operator<=>(const FeatureShape&) const = default;
};

std::vector<FeatureShape> shapes_of(const RequestCell& cell);

// One request's arrays, which are filled again for each run as a server's would be.
class RequestArrays {
 public:
  RequestArrays(const RequestCell& cell, std::uint64_t seed);
  RequestArrays(const RequestArrays&) = delete;
  RequestArrays& operator=(const RequestArrays&) = delete;

  // Draws new skewed indices and writes the offsets again, which leaves both in the cache.
  void refresh();

  [[nodiscard]] bagjit::Request flat() const {
    return {.indices = indices, .bags = bagjit::Bags::offsets(offsets)};
  }
  [[nodiscard]] bagjit::Request fixed_lengths() const { return {.by_feature = by_feature_}; }

  std::vector<std::int32_t> indices;
  std::vector<std::int32_t> offsets;

 private:
  std::vector<FeatureShape> shapes_;
  std::int64_t batch_;
  std::vector<bagjit::FeatureInput> by_feature_;
  Random random_;
};

}  // namespace bench::peers
