// LayerNorm, RMSNorm and a language model's input block, in fp32, bf16 and fp16.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bagjit/execution.hpp"
#include "bagjit/views.hpp"

namespace bagjit {

enum class NormKind : std::uint8_t { layer = 0, rms = 1 };

// Normalizes each row.
struct Norm {
  NormKind kind = NormKind::layer;
  Vector weight{};  // optional
  Vector bias{};    // optional
  double eps = 1e-5;
};

// Where the gradients of a norm's parameters go. Each is optional.
struct NormGradients {
  MutableVector weight{};
  MutableVector bias{};
  bool accumulate = false;  // add into them
};

BAGJIT_API void norm_forward(const Matrix& input, const Norm& norm, const MutableMatrix& output,
                             const Execution& execution = {});

// Needs nothing saved from forward: it computes each row's statistics again.
BAGJIT_API void norm_backward(const Matrix& input, const Norm& norm, const Matrix& grad_output,
                              const MutableMatrix& grad_input, const NormGradients& gradients = {},
                              const Execution& execution = {});

// One term of an input block: the tokens, the positions or the segments.
struct Embedding {
  Matrix table{};
  Indices indices{};                          // one for each output row
  std::optional<std::int64_t> padding_idx{};  // read as stored, but given no gradient
};

// Output row i is the sum of each embedding's row indices[i], normalized and then rounded once.
struct InputBlock {
  std::span<const Embedding> embeddings{};  // one to three, summed in order
  std::optional<Norm> norm{};
};

struct InputBlockGradients {
  // The gradient of the sum, of the output's shape and best in fp32. Required with a norm; without
  // one it equals grad_output and may be absent. To train the tables with a fused optimizer, pass
  // it to train_step as each embedding's grad_output, with no pooling.
  MutableMatrix sum{};
  std::span<const MutableMatrix> tables{};  // optional: a dense gradient for each embedding
  bool accumulate = false;                  // add into `tables`
  NormGradients norm{};
};

BAGJIT_API void input_block_forward(const InputBlock& block, const MutableMatrix& output,
                                    const Execution& execution = {});

BAGJIT_API void input_block_backward(const InputBlock& block, const Matrix& grad_output,
                                     const InputBlockGradients& gradients,
                                     const Execution& execution = {});

}  // namespace bagjit
