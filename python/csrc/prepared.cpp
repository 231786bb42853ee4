#include "prepared.hpp"

#include <algorithm>
#include <bit>
#include <unordered_map>
#include <vector>

#include "runtime.hpp"
#include "tensors.hpp"

namespace bagjit::python {
namespace {

// Past this many tables and features, a thread forgets its operations and starts again.
constexpr std::size_t most_kept = 8192;

using Key = std::vector<std::int64_t>;

struct KeyHash {
  std::size_t operator()(const Key& key) const noexcept {
    std::uint64_t hash = 0;
    for (const std::int64_t word : key) hash = std::rotl(hash, 7) + word;
    return hash;
  }
};

void describe(Key& key, std::span<const Table> tables, std::span<const Feature> features,
              const Signature& signature) {
  const auto word = [](auto value) { return static_cast<std::int64_t>(value); };
  key.resize(7 + 8 * tables.size() + 6 * features.size());
  auto next = key.begin();
  const auto add = [&](auto... values) { ((*next++ = word(values)), ...); };
  add(tables.size(), signature.output, signature.index_type,
      signature.bags_type.value_or(signature.index_type),
      signature.sample_weights ? word(*signature.sample_weights) : -1, signature.skip_bad_indices,
      signature.winners);
  for (const Table& table : tables) {
    const Matrix& weight = table.weight;
    const auto& map = table.row_map;
    add(std::bit_cast<std::int64_t>(weight.data), weight.format, weight.rows, weight.width,
        weight.stride_bytes, std::bit_cast<std::int64_t>(map ? map->data() : nullptr),
        map ? std::ssize(*map) : -1, std::bit_cast<std::int32_t>(table.scale));
  }
  for (const Feature& feature : features) {
    add(feature.table, feature.pooling, feature.padding_idx.value_or(-1), feature.weighted,
        feature.translated, feature.whole_values);
  }
}

class Operations {
 public:
  // Null for tables that repeat one row, which only the one-call forward takes.
  const PreparedForward* find(std::span<const Table> tables, std::span<const Feature> features,
                              const Signature& signature) {
    describe(key_, tables, features, signature);
    if (const auto found = by_key_.find(key_); found != by_key_.end()) return &found->second;
    if (std::ranges::any_of(tables, repeats_a_row)) return nullptr;
    const PreparedForward made(tables, features, signature, {.executor = execution().executor});
    if (kept_ > most_kept) {
      by_key_.clear();
      kept_ = 0;
    }
    kept_ += tables.size() + features.size();
    return &by_key_.emplace(key_, made).first->second;
  }

 private:
  static bool repeats_a_row(const Table& table) {
    return table.weight.stride_bytes < row_bytes(table.weight.format, table.weight.width);
  }

  Key key_;
  std::unordered_map<Key, PreparedForward, KeyHash> by_key_;
  std::size_t kept_ = 0;
};

void add_to(Signature& signature, const auto& arrays) {
  signature.index_type = arrays.indices.type;
  if (arrays.bags.form != Bags::Form::fixed) signature.bags_type = arrays.bags.values.type;
  if (arrays.sample_weights.data != nullptr)
    signature.sample_weights = arrays.sample_weights.format;
}

}  // namespace

Report run_prepared(std::span<const Table> tables, std::span<const Feature> features,
                    const Request& request, bool skip_bad_indices, const MutableMatrix& output,
                    const ForwardOptions& options) {
  Signature signature{.output = output.format,
                      .skip_bad_indices = skip_bad_indices,
                      .winners = !options.winners.empty()};
  add_to(signature, request);
  for (const FeatureInput& input : request.by_feature) add_to(signature, input);

  thread_local Operations operations;
  if (const PreparedForward* operation = operations.find(tables, features, signature)) {
    return operation->run(request, output, options);
  }
  Lookups lookups{.indices = request.indices,
                  .bags = request.bags,
                  .sample_weights = request.sample_weights,
                  .skip_bad_indices = skip_bad_indices,
                  .by_feature = request.by_feature,
                  .choices = request.choices};
  if (features[0].pooling == Pooling::none && request.by_feature.empty()) {
    lookups.pooling = Pooling::none;
    lookups.padding_idx = features[0].padding_idx;
    lookups.translated = features[0].translated;
  } else {
    lookups.features = features;
  }
  return forward(tables, lookups, output, options, execution());
}

}  // namespace bagjit::python
