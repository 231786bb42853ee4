// Tables with their optimizer state in guarded memory, and the check of a run of steps.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bagjit/prepared_training.hpp"
#include "support/executions.hpp"
#include "support/workload.hpp"

namespace bagjit::test {

inline constexpr std::array rules{Rule::sgd,
                                  Rule::adagrad,
                                  Rule::rowwise_adagrad,
                                  Rule::adam,
                                  Rule::partial_rowwise_adam,
                                  Rule::lamb,
                                  Rule::partial_rowwise_lamb,
                                  Rule::lars,
                                  Rule::momentum_sgd,
                                  Rule::ftrl};

class Trainee {
 public:
  // Copies the tables. The state starts as zeros.
  Trainee(const Arrays& tables, Rule rule, Placement placement = Placement::before_guard);

  [[nodiscard]] Trainee clone() const;
  std::vector<TrainedTable> views();
  Report step(std::span<const Batch> batches, const Optimizer& optimizer,
              const Execution& execution);
  // Tables, state and step counts.
  void check_same_bits(const Trainee& other) const;

  Arrays arrays;  // for each table: its weights, first moment and second moment
  std::vector<std::int64_t> steps;
};

std::string describe(const Optimizer& optimizer);

// Every setting but the rule is drawn.
Optimizer random_optimizer(std::uint64_t seed, Rule rule);

// Each step must match the model's step from the same state. An fp32 table must also stay near a
// model that runs by itself from the start.
void check_training(Workload& workload, const Optimizer& optimizer, int steps,
                    const Executions& executions);

// Splits the workload's one fp32 table into bf16 and low halves. After the steps, the two together
// must hold the bits of the fp32 table.
void check_split_training(const WorkloadSpec& spec, const Optimizer& optimizer, int steps,
                          const Executions& executions);

}  // namespace bagjit::test
