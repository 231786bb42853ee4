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

// A piece for another thread, where no kernel may be made.
struct SettledPiece : Piece {
  std::int64_t sample;  // the output row of its first bag
  const Kernel* kernel;
  std::int64_t length;  // of each bag, if they have one
};

SettledPiece settle(const ForwardPlan& plan, const Piece& piece, std::int64_t sample);

// `winners` is null, or dense and of the output's shape. Both return the kernels' statuses, or'ed
// together. The first takes whole features.
std::int64_t pool(const ForwardPlan& plan, std::span<const Piece> pieces, const Rows& output,
                  void* winners);
std::int64_t pool(const ForwardPlan& plan, std::span<const SettledPiece> pieces, const Rows& output,
                  void* winners);

// Drops from every cache the rows that a piece looks up.
void evict_rows(const Piece& piece);

}  // namespace bagjit
