// Decodes the lookups and batches that bagjit/_operations/_lookups.py encodes.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "bagjit/backward.hpp"
#include "tensors.hpp"

namespace bagjit::python {

// In place of a padding_idx: the indices come from raw ids, and may be `no_row` or `padding_row`.
inline constexpr std::int64_t translated_code = -(std::int64_t{1} << 40);

// One feature, as four integers.
struct FeatureCode {
  std::int64_t table;  // -1 leaves the feature out of a backward call
  std::int64_t pooling;
  std::int64_t padding_idx;  // negative for none, or `translated_code`
  std::int64_t width;
  bool whole_values = false;  // not one of the integers: its table's layout tells
};

// Those of a lookup in one table. PyTorch spends about 100 ns on each argument, so they share one.
struct Settings {
  std::int64_t form;
  std::int64_t pooling;
  std::int64_t padding_idx;

  static Settings unpacked(std::int64_t word) { return {word & 3, (word >> 2) & 3, word >> 4}; }
  [[nodiscard]] std::int64_t packed() const { return (padding_idx * 4 + pooling) * 4 + form; }
};

std::int64_t element(const Indices& values, std::int64_t position);
std::optional<std::int64_t> padding_of(std::int64_t padding_idx);
std::vector<FeatureCode> feature_codes(std::span<const std::int64_t> integers);

// Without `bags`, each row of `indices` is a bag.
Lookups lookups_of(Tensor& indices, OptionalTensor& bags, OptionalTensor& sample_weights,
                   std::int64_t form);
std::int64_t bag_count(const Bags& bags);
Tensor allocate_output(Shape indices, const Lookups& lookups, std::int64_t width, ScalarType type);

void set_feature(Lookups& lookups, const FeatureCode& code);
// `lookups` points into the result.
[[nodiscard]] std::vector<Feature> set_features(Lookups& lookups,
                                                std::span<const FeatureCode> codes);

// Each batch is five of `arrays` (indices, bags, sample weights, winners and grad_output) and a run
// of `layouts` (the form of the bags, the number of features, and their codes).
class Batches {
 public:
  // `apart` makes each feature a batch of its own.
  enum class Features : std::uint8_t { together, apart };

  Batches(std::vector<OptionalTensor>& arrays, const Integers& layouts,
          Features features = Features::together);
  [[nodiscard]] std::span<const Batch> all() const { return batches_; }

 private:
  void add(std::span<OptionalTensor> arrays, std::int64_t form, std::span<const FeatureCode> codes,
           Features features);
  void add_features_apart(const Batch& whole, std::span<const FeatureCode> codes);
  Bags lengths_of(const Bags& bags, std::int64_t first, std::int64_t count);
  std::span<const std::int32_t> winners_of(const Batch& whole, std::int64_t column,
                                           std::int64_t width);

  std::vector<Batch> batches_;
  // What the batches point into.
  std::deque<std::vector<Feature>> features_;
  std::deque<Integers> lengths_;
  std::deque<std::vector<std::int32_t>> winners_;
};

}  // namespace bagjit::python
