// All that forward knows before it sees a request: each feature's arguments, kernels and prefetch.
#pragma once

#include <array>
#include <span>

#include "bagjit/prepared.hpp"
#include "plan/call.hpp"
#include "plan/tables.hpp"

namespace bagjit {

// The kernels of features that are alike: one for each shape of bags, with prefetch and without.
struct KernelSet {
  // What sets such features apart, in one word.
  struct Kind {
    std::uint64_t width : 17;
    std::uint64_t format : 8;
    std::uint64_t pooling : 2;
    std::uint64_t padded : 1;
    std::uint64_t mapped : 1;
    std::uint64_t weighted : 1;
    std::uint64_t straddles : 1;
    std::uint64_t level : 2;
    std::uint64_t distance : 31;
  };

  Kind kind;
  std::array<std::array<KernelRef, 2>, static_cast<int>(BagShape::none)> made{};
};

struct FeaturePlan {
  TableArgs args;
  CheckedFeature feature;
  std::int64_t row_bytes;  // of its table
  TablePrefetch prefetch;
  KernelSet* kernels;  // null for a table of width 0
};

class ForwardPlan {
 public:
  // Where the features were given. A lone one may be unpooled, except in `Lookups::features`.
  enum class Source { lookups, lookups_features, prepared };

  ForwardPlan(Call& call, const CheckedTables& tables, std::span<const Feature> features,
              const Signature& signature, Source source);

  // After this, the plan never changes, and any number of threads may use it.
  void make_every_kernel();

  // Makes the kernel if it is the first to ask.
  [[nodiscard]] const Kernel* kernel(const FeaturePlan& feature, BagShape shape,
                                     bool prefetches) const {
    KernelRef& made = feature.kernels->made[static_cast<int>(shape)][prefetches ? 1 : 0];
    if (made == nullptr) [[unlikely]]
      made = make_kernel(feature, shape, prefetches);
    return made.get();
  }

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const CheckedTables& tables() const { return tables_; }
  [[nodiscard]] std::span<const FeaturePlan> features() const { return features_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  // The work of a lookup in the costliest table.
  [[nodiscard]] std::int64_t most_work() const { return most_work_; }
  // Whether some feature reads sample weights.
  [[nodiscard]] bool weighted() const { return weighted_; }
  [[nodiscard]] bool unpooled() const {
    return features_.size() == 1 && features_[0].feature.pooling == Pooling::none;
  }

 private:
  KernelSet* kernels_for(const FeaturePlan& feature, const Rows& table);
  [[nodiscard]] KernelRef make_kernel(const FeaturePlan& feature, BagShape shape,
                                      bool prefetches) const;

  const Call& call_;
  const CheckedTables& tables_;
  Signature signature_;
  List<FeaturePlan> features_;
  List<KernelSet> sets_;
  std::int64_t width_ = 0;
  std::int64_t most_work_ = 0;
  bool weighted_ = false;
};

}  // namespace bagjit
