// Pools a request's features in order on one thread, with the prefetch running across them.
//
// A short feature cannot hide its own misses. So its rows are asked for early, and it is pooled
// once enough later rows are on their way too. Neighbours that share a kernel are pooled by one
// call of it: a small request over like tables is one call in all.
#pragma once

#include <span>

#include "batch/input.hpp"
#include "plan/forward_plan.hpp"

namespace bagjit {

// Some bags of one feature, which has columns.
struct Piece {
  const FeaturePlan* feature;
  const FeatureInput* arrays;
  BagRange range;
};

// A piece that has a call of its own, with all decided. Any thread may pool it.
struct SettledPiece : Piece {
  const Kernel* kernel;
  std::int64_t length;  // of each bag, if they have one
  // In elements of the output, or of the winners: where its first bag goes, and the step to the
  // next.
  std::int64_t start;
  std::int64_t stride;
  Vector weights;
};

// Makes the kernel. `start`, `stride` and `weights` are as above.
SettledPiece settle(const ForwardPlan& plan, const Piece& piece, std::int64_t start,
                    std::int64_t stride, const Vector& weights);

// Both return the kernels' statuses, or'ed together. The first takes whole features of one batch
// size, with a weight for each lookup if any. `winners` is null, or dense and of the output's
// shape.
std::int64_t pool(const ForwardPlan& plan, std::span<const Piece> pieces, const Rows& output);
std::int64_t pool(const ForwardPlan& plan, std::span<const SettledPiece> pieces, const Rows& output,
                  void* winners);

// Drops from every cache the rows that a piece looks up.
void evict_rows(const Piece& piece);

}  // namespace bagjit
