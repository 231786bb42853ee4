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

// Where bags go, one after another. The strides are in bytes.
struct Target {
  void* rows;
  std::int64_t stride;
  void* winners;  // may be null
  std::int64_t winners_stride;

  [[nodiscard]] Target after(std::int64_t bags) const {
    return {advance(rows, bags * stride), stride,
            winners == nullptr ? nullptr : advance(winners, bags * winners_stride), winners_stride};
  }
};

// A piece that has a call of its own, with all decided. Any thread may pool it.
struct SettledPiece : Piece {
  const Kernel* kernel;
  std::int64_t length;  // of each bag, if they have one
  Target target;
  Vector weights;
};

// Makes the kernel.
SettledPiece settle(const ForwardPlan& plan, const Piece& piece, const Target& target,
                    const Vector& weights);

// Both return the kernels' statuses, or'ed together. The first takes whole features of one batch
// size, with a weight for each lookup if any.
std::int64_t pool(const ForwardPlan& plan, std::span<const Piece> pieces, const Rows& output);
std::int64_t pool(const ForwardPlan& plan, std::span<const SettledPiece> pieces);

// Drops from every cache the rows that a piece looks up.
void evict_rows(const Piece& piece);

}  // namespace bagjit
