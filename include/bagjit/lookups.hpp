// What a batch looks up. Forward, backward and training all take the same description.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bagjit/views.hpp"

namespace bagjit {

enum class Pooling : std::uint8_t {
  sum = 0,
  mean = 1,
  max = 2,
  none = 3,  // one output row for each index; `bags` is not read
};

// How the indices divide into B bags. Indices past the last bag belong to none and are not read.
struct Bags {
  enum class Form : std::uint8_t { offsets = 0, starts = 1, lengths = 2, fixed = 3 };

  Form form = Form::fixed;
  Indices values{};         // for every form but `fixed`
  std::int64_t count = 0;   // for `fixed`
  std::int64_t length = 0;  // for `fixed`

  // B + 1 positions, from 0.
  static Bags offsets(Indices values) { return {.form = Form::offsets, .values = values}; }
  // B positions, from 0. The last bag runs to the end of the indices.
  static Bags starts(Indices values) { return {.form = Form::starts, .values = values}; }
  static Bags lengths(Indices values) { return {.form = Form::lengths, .values = values}; }
  static Bags fixed(std::int64_t count, std::int64_t length) {
    return {.form = Form::fixed, .count = count, .length = length};
  }
};

// What `translated` indices hold besides rows. IdMap and `hash_ids` write them.
inline constexpr std::int64_t no_row = -1;  // reads as zeros, counts in a mean, gets no gradient
inline constexpr std::int64_t padding_row = -2;  // is left out of its bag, or reads as zeros

// One feature of a many-table call. Features may share a table.
struct Feature {
  std::int64_t table = 0;          // its position in the call's tables
  Pooling pooling = Pooling::sum;  // none only in a prepared operation, or `by_feature`
  std::optional<std::int64_t> padding_idx{};
  bool weighted = true;     // false leaves the call's sample weights out of this feature
  bool translated = false;  // its indices may be `no_row` or `padding_row`; it has no padding_idx
  // In forward, an int8 sum adds each row's dequantized values, and not its codes and its bias
  // apart. A bag of one row then has the bits of no pooling.
  bool whole_values = false;
  // Optional, in forward: the i-th lookup of every bag takes the i-th of these, in place of any
  // sample weights. No bag may be longer. A prepared operation refers to their memory.
  std::span<const float> position_weights{};
};

// One feature's own arrays. It has one bag for each sample, unless the samples share its bags:
// each bag is then pooled once, and all results have the bits that repeating the bags would give.
struct FeatureInput {
  Indices indices{};
  Bags bags{};
  Vector sample_weights{};
  bool shared = false;  // it has one bag, which every sample takes
  Indices choices{};    // or it has any number, and this is the one that each sample takes
};

struct Lookups {
  Indices indices{};
  Bags bags{};
  Pooling pooling = Pooling::sum;
  Vector sample_weights{};  // optional: one for each index, in any float format; sum only
  std::optional<std::int64_t> padding_idx{};
  bool skip_bad_indices = false;  // treat an index outside its table like padding

  // With F features the call has TorchRec's layout: F * B bags, feature after feature, and an
  // output of B rows with the features side by side. Each feature has its own pooling and padding,
  // so the two fields above must keep their defaults. Without features, the lookups use `table`.
  std::span<const Feature> features{};
  std::int64_t table = 0;

  // Optional: how many bags each feature has. The output is then one row, which holds each
  // feature's dense [bags, width] block in turn, and so are its gradient and the winners.
  std::span<const std::int64_t> batch_sizes{};
  // `sample_weights` then holds equally many weights for each feature, feature after feature, and
  // the i-th lookup of every bag takes its feature's i-th. No weighted bag may be longer.
  bool weights_by_position = false;
  bool translated = false;  // as in Feature, for a call without features

  // In place of indices, bags, sample_weights and choices: each feature's own.
  std::span<const FeatureInput> by_feature{};
  // Optional, as TorchRec's `inverse_indices`: for each feature in turn, the bag that each of N
  // samples takes. The output then has N rows, with or without `batch_sizes`.
  Indices choices{};
};

// What a call reports besides its outputs.
struct Report {
  std::int64_t skipped = 0;   // the bad indices that `skip_bad_indices` passed over
  std::int64_t unknown = 0;   // in forward, the raw ids that have no row
  std::uint64_t version = 0;  // of the model that answered, in a run of a PreparedModel
};

}  // namespace bagjit
