// The one backward, of any number of calls.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "bagjit/backward.hpp"
#include "call.hpp"

namespace bagjit::python {

class Backward {
 public:
  // Runs work that reads no tensor's description.
  using Runner = void (*)(const std::function<void()>&);

  // `plans` has a ";" between calls. Each takes the next of `tensors`: its own, and then its
  // winners. Each block takes the next of `grads`, and is left out if that is absent. Of a table
  // only the type and the first two sizes count, unless sample weights need a gradient.
  Backward(std::string_view plans, TensorReaders tensors, TensorReaders grads);

  // Lists one for each feature of the table at this position, with views that live as long as this.
  // Returns whether they scale by frequency.
  bool batches_of(std::int64_t position, std::vector<Batch>& batches) const;

  // By position. A table or sample weights get one if they are `needed` and a gradient reaches
  // them.
  std::vector<OptionalTensor> gradients(const std::vector<bool>& needed, Runner run);

 private:
  // One feature.
  struct Part {
    const PlanFeature* feature;
    const PlanInput* input;
    PlanCall* call;
    std::int64_t first_position;  // of its call
    std::int64_t first_lookup;    // within its input
    std::int64_t earlier;         // the part before it with the same table
    Batch batch;

    [[nodiscard]] std::int64_t table() const { return first_position + feature->table; }
  };

  void add(const PlanBlock& block, std::int64_t first_position, const Matrix& grad,
           std::span<const std::int32_t> winners);
  FeatureInput cut(const FeatureInput& flat, std::int64_t first_bag, std::int64_t bags,
                   std::int64_t start);
  void add_tables(std::span<const Part* const> parts, std::vector<OptionalTensor>& found,
                  Runner run) const;
  void add_sample_weights(const Part& part, std::int64_t position, OptionalTensor& gradient,
                          Runner run) const;

  TensorReaders tensors_;
  std::vector<Part> parts_;
  Integers last_part_of_;  // by position
  // What the parts point into.
  std::vector<std::shared_ptr<const Plan>> plans_;
  std::vector<PlanCall> calls_;
  std::vector<Integers> offsets_;
  std::vector<std::vector<std::int32_t>> winners_;
};

}  // namespace bagjit::python
