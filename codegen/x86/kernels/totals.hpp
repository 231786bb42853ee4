// The registers in which a segment's rows are reduced, for one tile of columns.
#pragma once

#include <vector>

#include "x86/emit/codecs.hpp"
#include "x86/kernels/cursor.hpp"

namespace bagjit::codegen {

class Totals {
 public:
  // Emits their starting values, unless the first `take_row` is sure to run and can set them.
  Totals(Emitter& e, const KernelKey& key, const Tile& tile, bool starts_with_a_row = false);

  // Emit the work of one lookup. `count` holds how many came before it, and `position` where its
  // weight is.
  void take_row(const RowAddress& row, const Operand& weights, HeldGp position, const Gp& count);
  void take_zeros(const Gp& count);
  void note_index(const Gp& index);

  // Emits what follows the last lookup.
  void finish(const Cursor& cursor, const Gp& count);
  // The first `paired()` vectors hold even and odd columns in turn, until they are put in order.
  void put_in_order();
  [[nodiscard]] int paired() const { return paired_; }
  [[nodiscard]] const Vec& operator[](int vector) const { return totals_[vector]; }
  std::vector<HeldVec>& handles() { return totals_; }

 private:
  // What is the same for all the columns of one lookup.
  struct Lookup {
    HeldVec factor;  // the weight, the scale, or their product
    HeldVec bias;
    HeldVec weight;  // only in a sum of values, whose factor is the scale alone
    HeldVec divisor;
    HeldVec winner_key;
    HeldGp winner_row;
  };

  Lookup describe(const RowAddress& row, const Operand& weights, const Gp& position);
  void read_header(Lookup& lookup, const RowAddress& row);
  HeldVec target_for(int vector);
  HeldVec sum_so_far(int vector);
  void take_vector(int vector, const Vec& x, const Lookup& lookup);
  void prepare_gradient(int vector, const Vec& x, const Lookup& lookup);
  void start_winners(const Gp& count);
  void keep_larger(int vector, const Vec& x);
  void store_winners(const Gp& segment);

  Emitter& e_;
  const GatherKey& key_;
  const Layout& layout_;
  int width_;
  Tile tile_;
  bool unset_;  // until the first row is loaded straight into them
  int paired_ = 0;
  std::vector<HeldVec> totals_;
  std::vector<HeldVec> winners_;
  HeldVec index_;   // of the current lookup, for the winners
  HeldVec biases_;  // their sum, in lane 1
};

}  // namespace bagjit::codegen
