// Training that checks its tables and makes its kernels once, and then takes many steps.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bagjit/prepared.hpp"
#include "bagjit/train.hpp"

namespace bagjit {

struct StepOptions {
  std::optional<double> lr{};               // for this step alone; default: the optimizer's
  std::span<const std::int32_t> winners{};  // for max pooling, from forward
};

// `train_step` over a fixed list of tables, with working memory of its own. It refers to the
// tables, their state and their counts of steps, which must outlive it and may change between
// steps.
class BAGJIT_API PreparedTraining {
 public:
  // Without features, each table has one, summed. Among several, a feature without pooling
  // needs requests by feature.
  // `execution` holds for every step, and takes no workspace.
  PreparedTraining(std::span<const TrainedTable> tables, std::span<const Feature> features,
                   const Optimizer& optimizer, const Signature& signature,
                   const Execution& execution = {});
  PreparedTraining(PreparedTraining&& other) noexcept;
  PreparedTraining& operator=(PreparedTraining&& other) noexcept;
  ~PreparedTraining();

  // `grad_output` has the shape of forward's output. A call made during another step is refused.
  Report step(const Request& request, const Matrix& grad_output, const StepOptions& options = {});

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace bagjit
