// Scoring table rows against queries, with no copy of the rows.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "bagjit/prepared.hpp"

namespace bagjit {

// For each index, the dot product of its row and its bag's query. `queries` is [B, width], and
// `scores` has one number for each index; each may be in any float format. A score is 0 at padding,
// at a skipped index, at a pruned row, at an id without a row and outside every bag.
// `lookups` must have no pooling but the default, no sample weights and no features.
BAGJIT_API Report score(const Table& table, const Lookups& lookups, const Matrix& queries,
                        const MutableVector& scores, const Execution& execution = {});

// Scores every row against every query, so `scores` is [B, rows]. For a table with `ids`, the map's
// ids() tells whose each row is.
BAGJIT_API void score_all(const Table& table, const Matrix& queries, const MutableMatrix& scores,
                          const Execution& execution = {});

// Scores on one table. Like PreparedForward, it is immutable and refers to the table's memory.
class BAGJIT_API PreparedScores {
 public:
  // Queries and scores both have the format `signature.output`.
  PreparedScores(const Table& table, const Signature& signature,
                 std::optional<std::int64_t> padding_idx = {},
                 const Execution& execution = {.threads = 1});

  // On one thread a run never locks, and only more than 4,000 Bags::lengths allocate.
  Report run(const Indices& indices, const Bags& bags, const Matrix& queries,
             const MutableVector& scores) const;
  void run_all(const Matrix& queries, const MutableMatrix& scores) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace bagjit
