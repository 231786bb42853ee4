// Compiles a formula: the step that finishes each segment.
#pragma once

#include <array>
#include <bitset>
#include <vector>

#include "kernel/formula.hpp"
#include "x86/kernels/gather.hpp"
#include "x86/kernels/streams.hpp"

namespace bagjit::codegen {

class Finish {
 public:
  Finish(Emitter& e, const KernelKey& key, const Formula& formula, Streams& streams, bool one_tile);

  // Computes those of a pass's row values that read no stream. Every row value that is then alive
  // keeps its register, so that later segments can use it again.
  void compute_shared_values(const Pass& pass);

  // For each pass in turn: compute its row values, begin it, sweep each tile, and end it. A row
  // value is computed in one lane, and spread only if the columns read it.
  void compute_row_values(const Pass& pass);
  void begin(const Pass& pass);
  void sweep(const Pass& pass, const Tile& tile, Gathered* gathered);
  void end(const Pass& pass);

  // The handles of the row values that a pass's sweep reads.
  std::vector<HeldVec*> row_values(const Pass& pass);

 private:
  // One vector of columns.
  struct Chunk {
    const Tile& tile;
    int vector;
    const Gathered* gathered;
  };

  [[nodiscard]] bool starts_with_a_square(const Node& node, int vector) const;
  void locate_streams(const Pass& pass);
  [[nodiscard]] Mem address(int stream, const Chunk& chunk) const;
  [[nodiscard]] Narrowing narrowing(const Node& store) const;
  [[nodiscard]] bool stores_pairs(const Pass& pass) const;

  void prefetch_ahead(const Chunk& chunk);
  void count_column_uses(const Pass& pass);
  void compute_chunk(const Pass& pass, const Chunk& chunk, bool with_stores);
  void compute_row_node(NodeId id);
  void compute_column_node(NodeId id, const Chunk& chunk);
  void accumulate_chunk(NodeId id, const Chunk& chunk);
  void compute_arithmetic(NodeId id);
  void emit_arithmetic(const Node& node, const Vec& target, const std::vector<HeldVec>& in);
  HeldVec use(NodeId id, bool from_column);

  Emitter& e_;
  const KernelKey& key_;
  const Formula& formula_;
  Streams& streams_;
  bool one_tile_;
  std::vector<HeldVec> values_;
  std::vector<int> uses_left_;
  std::bitset<max_nodes> computed_;  // row values
  std::bitset<max_nodes> spread_;
  std::vector<std::vector<HeldVec>> lanes_;  // of each reduction or generator in progress
  std::array<HeldGp, max_streams> rows_;
};

}  // namespace bagjit::codegen
