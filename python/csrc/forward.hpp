// The one forward, whichever way its tensors arrive.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory_resource>
#include <vector>

#include "call.hpp"

namespace bagjit::python {

class Forward {
 public:
  // Gives a block its output, as `allocate` would, once the block's views are taken.
  using Outputs = std::function<Tensor(Shape, ScalarType)>;

  // Takes every view and allocates the results. A call that `trains` keeps max's winners.
  Forward(const Plan& plan, TensorReaders tensors, bool trains, const Outputs& outputs = allocate);

  // Reads no tensor's description, so Python may run meanwhile. The results are each block's
  // output, then the winners that are kept, and then any count of skipped indices.
  std::vector<Tensor> run();

 private:
  struct Block {
    const PlanBlock* planned;
    std::span<const Table> tables;
    std::span<const Feature> features;
    std::span<const FeatureInput> inputs;
    MutableMatrix output;
    ForwardOptions options;
  };

  struct Scores {
    Table table;
    Matrix queries;
    std::optional<Lookups> lookups = std::nullopt;  // absent for every row
  };

  void add(const PlanBlock& block, TensorReaders tensors, const Outputs& outputs);
  void add_scores(PlanBlock block, TensorReaders tensors);
  static void name_the_fault(const Block& block);

  const Plan* plan_;
  PlanCall call_;
  std::array<std::byte, 8192> room_;  // enough for a few dozen features, with no allocation
  std::pmr::monotonic_buffer_resource memory_{room_.data(), room_.size()};
  std::pmr::vector<Table> tables_{&memory_};
  std::pmr::vector<Feature> features_{&memory_};
  std::pmr::vector<FeatureInput> inputs_{&memory_};
  std::pmr::vector<Block> blocks_{&memory_};
  std::optional<Scores> scores_;  // in place of the blocks
  std::vector<Tensor> results_;
};

}  // namespace bagjit::python
