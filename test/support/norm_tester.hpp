// Checks the norms and the input block against the model, forward and backward.
#pragma once

#include <cstdint>
#include <optional>

#include "bagjit/norm.hpp"
#include "support/executions.hpp"

namespace bagjit::test {

struct NormCase {
  std::uint64_t seed = 0;
  NormKind kind = NormKind::layer;
  std::int64_t rows = 3;
  std::int64_t width = 19;
  Format input = Format::fp32;   // and its gradient
  Format output = Format::fp32;  // and its gradient
  std::optional<Format> weight = Format::fp32;
  std::optional<Format> bias = Format::fp32;
  double eps = 1e-5;
  double centre = 0;  // the inputs are uniform within `spread` of it
  double spread = 1;
  bool accumulate = false;
  Layout layout{};

  static NormCase random(std::uint64_t seed);
};

void check_norm(const NormCase& spec, const Executions& executions);

// `spec.input` is the format of the tables.
void check_input_block(const NormCase& spec, int embeddings, bool normalized,
                       const Executions& executions);

}  // namespace bagjit::test
