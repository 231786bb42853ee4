// A plan with its tensors, as the library's tables, features and inputs.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <vector>

#include "bagjit/prepared.hpp"
#include "plan.hpp"
#include "reader.hpp"

namespace bagjit::python {

// Its views live as long as it does, and as the readers.
class PlanCall {
 public:
  PlanCall(const Plan& plan, TensorReaders tensors);

  Table table(const PlanFeature& feature);
  // For the block's `number`-th input. Without pooling, each index is a bag.
  FeatureInput input(const PlanBlock& block, std::size_t number);
  [[nodiscard]] Shape shape_of(const PlanInput::Array& array) const;

 private:
  struct Piece {
    Indices values;  // contiguous, once the call is built
    std::array<std::int64_t, 2> sizes;
    std::array<std::int64_t, 2> strides;
    std::size_t dims;
  };

  static Piece piece_of(TensorReader& matrix, const PlanPiece& wanted);
  void close_gaps();
  FeatureInput own_bags(const PlanInput& own, std::span<const PlanFeature> features);
  Indices values_of(const PlanInput::Array& array, const char* name);
  TensorReader& at(std::int64_t position);

  TensorReaders tensors_;
  TensorReader absent_;
  std::vector<Piece> pieces_;
  std::unique_ptr<std::int64_t[]> copies_;  // NOLINT(*-avoid-c-arrays): of the pieces with gaps
};

// For when no sample takes any of its bags.
FeatureInput without_samples(FeatureInput input);
// The rows of the output, for a block's inputs.
std::int64_t samples_of(std::span<const FeatureInput> inputs, std::size_t features);
// As forward takes it, with no table.
Feature feature_of(const PlanFeature& feature);
// The lookups of one feature.
Lookups lookups_of(const Feature& feature, const FeatureInput& input);

}  // namespace bagjit::python
