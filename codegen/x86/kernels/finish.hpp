// Compiles a formula: the step that finishes each segment.
#pragma once

#include <array>
#include <vector>

#include "kernel/formula.hpp"
#include "x86/kernels/gather.hpp"

namespace bagjit::codegen {

class Finish {
 public:
  Finish(Emitter& e, const KernelKey& key, const Formula& formula, const Cursor& cursor);

  // Prefetches the rows of a later segment, in the streams whose rows are scattered. Of a wide row
  // that follows a gather it asks only for the first line, and the last sweep for the rest.
  void prefetch_streams();

  // For each pass in turn: compute its row values, begin it, sweep each tile, and end it.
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

  HeldGp row_number(int stream, const Gp& segment);
  HeldGp row_start(int stream, const Gp& segment);
  void locate_streams(const Pass& pass);
  [[nodiscard]] Mem address(int stream, const Chunk& chunk) const;
  [[nodiscard]] Narrowing narrowing(const Node& store) const;
  [[nodiscard]] bool stores_pairs(const Pass& pass) const;

  [[nodiscard]] bool is_scattered(int stream) const;
  [[nodiscard]] bool prefetches_in_groups() const;
  void prefetch_first_line(int stream, const Gp& segment);
  void prefetch_first_lines();
  void prefetch_later_tile(const Tile& tile);
  void prefetch_ahead(const Chunk& chunk);
  void count_column_uses(const Pass& pass);
  void compute_chunk(const Pass& pass, const Chunk& chunk, bool with_stores);
  void compute_row_node(NodeId id);
  void compute_column_node(NodeId id, const Chunk& chunk);
  void compute_arithmetic(NodeId id);
  void emit_arithmetic(const Node& node, const Vec& target, const std::vector<HeldVec>& in);
  HeldVec use(NodeId id, bool from_column);

  Emitter& e_;
  const KernelKey& key_;
  const Formula& formula_;
  const Cursor& cursor_;
  std::vector<HeldVec> values_;
  std::vector<int> uses_left_;
  std::vector<std::vector<HeldVec>> lanes_;  // of each reduction or generator in progress
  std::array<HeldGp, max_streams> rows_;
};

}  // namespace bagjit::codegen
