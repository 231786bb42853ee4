// Operations that check their tables and make their kernels once, and then run many requests.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "bagjit/forward.hpp"

namespace bagjit {

// What changes from run to run. Give either the first three fields, in the flat layout of
// `Lookups`, or `by_feature`.
struct Request {
  Indices indices{};
  Bags bags{};
  Vector sample_weights{};
  std::span<const FeatureInput> by_feature{};   // one for each feature
  std::span<const std::int64_t> batch_sizes{};  // with either, as in `Lookups`
  Indices choices{};                            // in the flat layout, as in `Lookups`
};

// What all the requests of an operation share, since it shapes the kernels. A request that differs
// is refused. Its size and the form of its bags are free.
struct Signature {
  Format output = Format::fp32;  // in training, of the output's gradient
  IndexType index_type = IndexType::int64;
  std::optional<IndexType> bags_type{};    // of offsets, starts or lengths; default: index_type
  std::optional<Format> sample_weights{};  // if requests have them
  bool skip_bad_indices = false;
  bool winners = false;              // whether runs record ForwardOptions::winners
  bool weights_by_position = false;  // as in `Lookups`; `by_feature` may give each its own number
};

// Forward over a fixed list of tables. It is immutable: any number of threads may run it at once,
// and copies share its kernels. It refers to the tables' memory, which must outlive it.
class BAGJIT_API PreparedForward {
 public:
  // Without features, each table has one, summed. Either all features pool, or none does:
  // then, in a request by feature, several give Bags::fixed(B, 1) each.
  // `execution` holds for every run, and takes no workspace.
  PreparedForward(std::span<const Table> tables, std::span<const Feature> features,
                  const Signature& signature, const Execution& execution = {.threads = 1});

  // `output` is [B, output_width()]. On one thread a run never locks. Only raw ids allocate, and
  // choices among bags whose pooled rows take more than 64 KiB.
  Report run(const Request& request, const MutableMatrix& output,
             const ForwardOptions& options = {}) const;

  // Times several ways to prefetch on these requests, and returns an operation with the fastest.
  [[nodiscard]] PreparedForward tuned(std::span<const Request> sample) const;

  [[nodiscard]] std::int64_t output_width() const noexcept;

 private:
  struct State;
  explicit PreparedForward(std::shared_ptr<const State> state);
  std::shared_ptr<const State> state_;
};

}  // namespace bagjit
