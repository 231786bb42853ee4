// Backward and the optimizer's update in one pass, with no table-sized gradient.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bagjit/backward.hpp"

namespace bagjit {

enum class Rule : std::uint8_t {
  sgd = 0,
  adagrad = 1,
  rowwise_adagrad = 2,
  adam = 3,
  partial_rowwise_adam = 4,
  lamb = 5,
  partial_rowwise_lamb = 6,
  lars = 7,
  momentum_sgd = 8,
  ftrl = 9,  // `eps` is its beta
};

// The enumerator's own name, such as "rowwise_adagrad".
BAGJIT_API const char* name(Rule rule) noexcept;

enum class Decay : std::uint8_t { l2 = 0, decoupled = 1 };
enum class Rounding : std::uint8_t { stochastic = 0, nearest = 1 };

// Any number here may change from step to step without new code being generated, except that a
// weight_decay of 0 and a grad_scale of 1 have kernels of their own. The settings after `seed` are
// refused by a rule that has no use for them.
struct Optimizer {
  Rule rule = Rule::sgd;
  double lr = 0.01;
  double eps = 1e-8;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eta = 0.001;     // LARS
  double momentum = 0.9;  // LARS and momentum_sgd
  double weight_decay = 0;
  Decay decay = Decay::l2;               // LAMB and LARS have their own form of decay
  std::optional<double> clip{};          // clamps each element of grad_output, before any sum
  double grad_scale = 1;                 // multiplies each row's summed gradient
  std::optional<double> max_row_norm{};  // caps each updated row's 2-norm, unless lr is 0
  bool scale_grad_by_freq = false;
  Rounding rounding = Rounding::stochastic;  // of 16-bit tables
  std::uint64_t seed = 0;
  double dampening = 0;  // momentum_sgd, from the second step on
  bool nesterov = false;
  bool maximize = false;                 // negates the gradient, before any decay
  bool eps_before_correction = false;    // Adam and LAMB: as in torch.optim.SparseAdam
  double initial_accumulator_value = 0;  // Adagrad and FTRL: added to the state as it is read
  double lr_decay = 0;                   // Adagrad: step t has the rate lr / (1 + (t - 1) * this)
  double l1 = 0;                         // FTRL
  double l2 = 0;                         // FTRL
};

// The version of the state's layout and meaning. Save it beside the state. The state of an earlier
// version is valid as it is.
inline constexpr int state_version = 2;

// How many floats of state a table needs.
struct StateSize {
  std::int64_t first_moment = 0;   // m, or FTRL's z: rows * width, or 0
  std::int64_t second_moment = 0;  // v, or a sum of squares: rows * width, rows, or 0
};
BAGJIT_API StateSize state_size(Rule rule, std::int64_t rows, std::int64_t width);

// A table in fp32, bf16 or fp16 with its state: plain arrays that start as zeros.
struct TrainedTable {
  MutableMatrix weight{};
  std::span<float> first_moment{};
  std::span<float> second_moment{};
  std::int64_t* steps = nullptr;  // the steps taken so far; each successful call adds 1
  // Stochastic rounding draws on (seed, step, id, first_row + row, column), so a shard rounds as
  // the whole table would.
  std::optional<std::int64_t> id{};  // default: the table's position in the call
  std::int64_t first_row = 0;
  // Optional, for bf16: rows * width. Each is the low half of an fp32 weight whose high half is in
  // `weight`, and a step then gives the bits of an fp32 table, whatever the `rounding`.
  std::span<std::uint16_t> low_halves{};
};

// One step: sums the batches' gradients and updates each touched row once.
BAGJIT_API Report train_step(std::span<const TrainedTable> tables, std::span<const Batch> batches,
                             const Optimizer& optimizer, const Execution& execution = {});

inline Report train_step(const TrainedTable& table, const Batch& batch, const Optimizer& optimizer,
                         const Execution& execution = {}) {
  return train_step({&table, 1}, {&batch, 1}, optimizer, execution);
}

}  // namespace bagjit
