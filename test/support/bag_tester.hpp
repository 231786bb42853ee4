// Describes a call in a line or two, and checks it against the model on every execution:
//
//   BagTester().table({.width = 17, .format = Format::bf16}).pooling(Pooling::max).check_forward();
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "bagjit/bagjit.hpp"
#include "support/executions.hpp"
#include "support/workload.hpp"

namespace bagjit::test {

// What a random case may draw, besides the options that every operation has.
struct Variety {
  bool many_tables = false;
  bool quantized = false;
  bool pruned = false;
  bool fp64 = false;
  bool special_values = false;
  bool several_batches = false;
  double large_share = 0.1;  // of the cases, that are large enough to be split among threads
  bool fp8 = false;          // in place of the other quantized formats
};

// The ways into forward. A prepared operation takes its batch flat, and then by feature.
enum class Routes : std::uint8_t { all, one_call };

class BagTester {
 public:
  explicit BagTester(std::uint64_t seed = 0) { spec_.seed = seed; }
  static BagTester random(std::uint64_t seed, const Variety& variety);
  // As a server gets it: 1 to 300 features, few samples, and mostly short bags.
  static BagTester random_request(std::uint64_t seed);

  BagTester& table(TableSpec table) { return tables({table}); }
  BagTester& tables(std::vector<TableSpec> tables) { return set(spec_.tables, std::move(tables)); }
  BagTester& features(std::vector<Feature> all) { return set(spec_.features, std::move(all)); }
  BagTester& pooling(Pooling pooling) { return set(spec_.pooling, pooling); }
  BagTester& padding(std::optional<std::int64_t> row) { return set(spec_.padding_idx, row); }
  BagTester& bags(std::int64_t count, std::int64_t longest) {
    return set(spec_.bags, count).set(spec_.longest_bag, longest);
  }
  BagTester& lengths(Lengths lengths) { return set(spec_.lengths, lengths); }
  BagTester& form(Bags::Form form) { return set(spec_.form, form); }
  BagTester& indices(IndexType type) { return set(spec_.index_type, type); }
  BagTester& weights(std::optional<Format> format) { return set(spec_.sample_weights, format); }
  BagTester& output(Format format) { return set(spec_.output, format); }
  BagTester& batches(int count) { return set(spec_.batches, count); }
  BagTester& hot_share(double share) { return set(spec_.hot_share, share); }
  BagTester& bad_indices(bool wanted = true) { return set(spec_.bad_indices, wanted); }
  BagTester& translated() { return set(spec_.translated, true); }
  BagTester& layout(Layout layout) { return set(spec_.layout, layout); }
  BagTester& on(Executions executions) { return set(executions_, std::move(executions)); }

  [[nodiscard]] const WorkloadSpec& spec() const { return spec_; }

  void check_forward(Routes routes = Routes::all) const;
  void check_renorm(const RenormOptions& options) const;
  // A table's gradient has the table's format.
  void check_backward(const BackwardOptions& options = {}) const;
  void check_sparse_backward(const BackwardOptions& options = {}) const;
  void check_sample_weights_backward() const;
  // Of the lookups and of every row, in one call and prepared. It needs a sum without weights.
  void check_scores() const;
  // Each step has fresh batches.
  void check_training(const Optimizer& optimizer, int steps) const;

 private:
  template <class Field>
  BagTester& set(Field& field, Field value) {
    field = std::move(value);
    return *this;
  }
  void check(const std::string& operation,
             const std::function<void(Workload&, const Executions&)>& body) const;

  WorkloadSpec spec_;
  Executions executions_;  // every one, unless set
};

// For threads that share one workload.
void check_forward(const Workload& workload, const Executions& executions,
                   Routes routes = Routes::all);
void check_backward(const Workload& workload, const BackwardOptions& options,
                    const Executions& executions);

}  // namespace bagjit::test
