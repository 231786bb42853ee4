// Scoring: the lookups of some bags against their queries, or every row against every query.
#pragma once

#include <atomic>

#include "batch/input.hpp"
#include "plan/score_plan.hpp"

namespace bagjit {

// Checked arrays, with their kernel. Its lookups can be cut anywhere, even within a bag.
class Scoring {
 public:
  // `bags` are not lengths. `queries` has a row for each bag of `range`, and `scores` a number for
  // each of all the indices.
  Scoring(const ScorePlan& plan, const Indices& indices, const Bags& bags, const BagRange& range,
          const Rows& queries, const Rows& scores);

  [[nodiscard]] std::int64_t work() const;
  // Scores one of so many equal parts, and returns a kernel's status. It adds the raw ids that have
  // no row to `unknown`, which may be null for a table without keys.
  [[nodiscard]] std::int64_t run(std::int64_t part, std::int64_t parts,
                                 std::atomic<std::int64_t>* unknown = nullptr) const;

 private:
  std::int64_t run_lookups(KernelArgs& args, std::int64_t position, std::int64_t limit) const;
  [[nodiscard]] std::int64_t bag_at(std::int64_t position) const;

  const ScorePlan* plan_;
  Indices indices_;
  Bags bags_;
  BagRange range_;
  StreamArgs queries_;
  StreamArgs scores_;
  KernelRef kernel_;
};

// Each checks its arguments. `tables` holds the plan's table, and a `signature` may be null.
Report score_bags(const ScorePlan& plan, const CheckedTables& tables, const Signature* signature,
                  const Indices& indices, const Bags& bags, const Matrix& queries,
                  const MutableVector& scores, Arena* arena = nullptr);
void score_every_row(const ScorePlan& plan, const CheckedTables& tables, const Signature* signature,
                     const Matrix& queries, const MutableMatrix& scores);

}  // namespace bagjit
