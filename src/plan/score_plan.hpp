// All that scoring knows of a table before it sees a request: its arguments and its kernels.
#pragma once

#include <optional>
#include <vector>

#include "plan/call.hpp"
#include "plan/served_features.hpp"
#include "plan/tables.hpp"

namespace bagjit {

// What tells one table's kernels apart.
struct ScoreKind {
  Format queries = Format::fp32;
  Format scores = Format::fp32;
  Integer indices = Integer::absent;  // as the caller gives them; absent for every row
  Integer offsets = Integer::absent;
  bool prefetches = true;

  bool operator==(const ScoreKind&) const = default;
};

class ScorePlan {
 public:
  // For indices. It reads only the feature's padding_idx and `translated`. Both kinds of plan refer
  // to `call` and `table`.
  ScorePlan(const Call& call, const Rows& table, const TableShape& shape, const Feature& feature,
            bool skips_bad);
  // For every row in turn.
  ScorePlan(const Call& call, const Rows& table, const TableShape& shape);
  ScorePlan(const ScorePlan&) = delete;

  // For a served model, which counts by feature in place of its maps.
  void count_in(FeatureTallies::Tally& tally) { tally_ = &tally; }
  [[nodiscard]] FeatureTallies::Tally* tally() const { return tally_; }

  // Makes a kernel now, and holds it.
  void keep(const ScoreKind& kind);
  // Null for a table of width 0.
  [[nodiscard]] KernelRef kernel(const ScoreKind& kind) const;
  [[nodiscard]] TableArgs args() const;

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const Rows& table() const { return table_; }
  [[nodiscard]] const TableShape& shape() const { return shape_; }
  [[nodiscard]] const CheckedFeature& feature() const { return feature_; }
  // As it was given, so a raw id where the table takes those.
  [[nodiscard]] std::optional<std::int64_t> padding() const { return padding_; }
  [[nodiscard]] bool skips_bad() const { return skips_bad_; }
  // Whether indices must be translated before a kernel sees them.
  [[nodiscard]] bool has_keys() const { return shape_.keys != nullptr; }

 private:
  const Call& call_;
  const Rows& table_;
  TableShape shape_;
  Keys keys_of_rows_;
  CheckedFeature feature_;
  std::optional<std::int64_t> padding_;
  bool skips_bad_ = false;
  FeatureTallies::Tally* tally_ = nullptr;
  std::vector<std::pair<ScoreKind, KernelRef>> kept_;
};

}  // namespace bagjit
