// All that forward knows before it sees a request: each feature's arguments, kernels and prefetch.
#pragma once

#include <array>
#include <span>

#include "bagjit/prepared.hpp"
#include "plan/call.hpp"
#include "plan/served_features.hpp"
#include "plan/tables.hpp"

namespace bagjit {

// The kernels of features that are alike, one for each shape of bags.
struct KernelSet {
  std::uint64_t kind;  // all that sets such features apart
  std::array<KernelRef, static_cast<int>(BagShape::none)> made{};
};

struct FeaturePlan {
  TableArgs args;
  // Without prefetch, and with it once that is asked for. Null for a table of width 0.
  mutable std::array<KernelSet*, 2> kernels;
  std::int32_t row_bytes;  // of its table
  UpFront prefetch;
  std::int32_t dealt_sixteenths;  // as PrefetchPolicy says
  CheckedFeature feature;

  // Whether its kernels may meet `no_row` and `padding_row`.
  [[nodiscard]] bool is_translated() const { return args.padding == padding_row; }
};

// Suits a table's arguments to indices that have been translated. `keys` may be null.
void take_translated(TableArgs& args, const Keys* keys);

class ForwardPlan {
 public:
  // Where the features were given. They may all be unpooled, except in the features of flat
  // `Lookups`.
  enum class Source { lookups, lookups_features, prepared };

  // It refers to its first three arguments.
  ForwardPlan(Call& call, const CheckedTables& tables, std::span<const Feature> features,
              const Signature& signature, Source source);

  void serve(const ServedFeatures& served) { served_ = served; }
  [[nodiscard]] const ServedFeatures& served() const { return served_; }
  // After this, the plan never changes, and any number of threads may use it.
  void make_every_kernel();

  // Makes the kernel if it is the first to ask.
  [[nodiscard]] const Kernel* kernel(const FeaturePlan& feature, BagShape shape,
                                     bool prefetches) const {
    const KernelSet* set = feature.kernels[prefetches ? 1 : 0];
    const Kernel* made = set != nullptr ? set->made[static_cast<int>(shape)].get() : nullptr;
    return made != nullptr ? made : make_kernel(feature, shape, prefetches);
  }

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const CheckedTables& tables() const { return tables_; }
  [[nodiscard]] std::span<const FeaturePlan> features() const { return features_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }
  // That the kernels read. If any table has keys, all the indices are copied first.
  [[nodiscard]] IndexType index_type() const {
    return tables_.have_keys() ? IndexType::int64 : signature_.index_type;
  }
  // As it was given, so a raw id where the table takes those.
  [[nodiscard]] std::optional<std::int64_t> padding_of(const FeaturePlan& feature) const {
    return given_[&feature - features_.data()].padding_idx;
  }
  [[nodiscard]] std::span<const float> own_weights_of(const FeaturePlan& feature) const {
    return given_[&feature - features_.data()].position_weights;
  }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  [[nodiscard]] std::int64_t width_of(const FeaturePlan& feature) const {
    return tables_.shapes()[feature.feature.table].width;
  }
  // The work of a lookup in the costliest table.
  [[nodiscard]] std::int64_t most_work() const { return most_work_; }
  // Whether some feature reads a request's sample weights.
  [[nodiscard]] bool weighted() const { return weighted_; }
  // Whether some feature has weights by position.
  [[nodiscard]] bool by_position() const { return by_position_; }
  [[nodiscard]] bool unpooled() const {
    return !features_.empty() && features_[0].feature.pooling == Pooling::none;
  }

 private:
  KernelSet* kernels_for(const FeaturePlan& planned, const PrefetchKey& ahead) const;
  const Kernel* make_kernel(const FeaturePlan& planned, BagShape shape, bool prefetches) const;
  [[nodiscard]] KernelKey key_of(const FeaturePlan& planned, BagShape shape) const;
  // How many bytes compete for the caches with a table's.
  [[nodiscard]] std::int64_t pressure_on(const Rows& table) const;

  const Call& call_;
  const CheckedTables& tables_;
  Signature signature_;
  std::span<const Feature> given_;
  std::span<FeaturePlan> features_;
  mutable List<KernelSet> sets_;  // never outgrows its first memory
  std::int64_t width_ = 0;
  std::int64_t most_work_ = 0;
  bool weighted_ = false;
  bool by_position_ = false;
  ServedFeatures served_;
};

}  // namespace bagjit
