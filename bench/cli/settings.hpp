// What the command line asks of one run. A sweep is a list of these.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bagjit/norm.hpp"
#include "bagjit/train.hpp"

namespace bagjit::cli {

enum class Command : std::uint8_t {
  forward,
  backward,
  train,
  quantize,
  norm,
  input_block,
  tune,
  request,
  model
};
enum class Distribution : std::uint8_t { uniform, zipf };

// Each in its enumerators' order.
inline constexpr std::array command_names{"forward",     "backward", "train",   "quantize", "norm",
                                          "input-block", "tune",     "request", "model"};
inline constexpr std::array distribution_names{"uniform", "zipf"};
inline constexpr std::array mode_names{"sum", "mean", "max", "none"};
inline constexpr std::array norm_names{"layer", "rms", "none"};

template <class Names, class Enum>
std::string name_in(const Names& names, Enum value) {
  return names.at(static_cast<std::size_t>(value));
}

inline constexpr std::array float_formats{Format::fp32, Format::bf16, Format::fp16, Format::fp64};
inline constexpr std::array packed_formats{Format::int8,     Format::int4,     Format::int2,
                                           Format::int8_tbe, Format::int4_tbe, Format::int2_tbe,
                                           Format::fp8_e4m3, Format::fp8_e5m2, Format::fp8_tbe};

struct Settings {
  Command command = Command::forward;
  std::string input;
  std::string output;
  bool json = false;
  bool check = false;
  int repeats = 20;
  int threads = 1;
  std::optional<Isa> isa;

  // What to generate, where the input does not say.
  std::optional<std::int64_t> rows;
  std::optional<std::int64_t> width;
  std::int64_t bags = 2048;
  std::optional<std::int64_t> bag_length;
  std::int64_t tokens = 4096;
  Distribution distribution = Distribution::uniform;
  bool weighted = false;
  std::uint64_t seed = 0;
  bool dlrm_v2 = false;
  std::optional<std::int64_t> tables;  // DLRM-v2's, repeated as often as it takes
  std::int64_t max_rows = 1'000'000;

  std::string model;
  std::vector<std::string> updates;
  bool huge_pages = true;
  std::int64_t memory_limit = 0;

  std::optional<Format> dtype;
  std::optional<Format> out_dtype;
  std::optional<Format> format;

  Pooling mode = Pooling::sum;
  std::optional<std::int64_t> padding_idx;
  bool skip_bad_indices = false;
  bool scale_grad_by_freq = false;
  bool sparse = false;

  Optimizer optimizer;
  std::int64_t steps = 1;

  std::optional<NormKind> norm = NormKind::layer;
  double norm_eps = Norm{}.eps;
  bool backward = false;

  // Whether the command is a forward pass over bags.
  [[nodiscard]] bool pools() const {
    return command == Command::forward || command == Command::tune || command == Command::request;
  }
};

}  // namespace bagjit::cli
