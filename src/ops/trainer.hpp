// The layer of public operations, one in each file: it checks a call, plans it and runs its
// batches. It uses batch/ and what lies under that, but not the generator.
//
// Checked tables with their optimizer. `train_step` makes one for a step, and PreparedTraining
// keeps one.
#pragma once

#include <optional>
#include <span>

#include "bagjit/train.hpp"
#include "batch/row_sums.hpp"

namespace bagjit {

class Trainer {
 public:
  // Its memory is that of `owner`.
  Trainer(Call& owner, std::span<const TrainedTable> tables, const Optimizer& optimizer);

  // Checks `example`, and makes the kernels for batches like it. `kept` has an element for each
  // table, which from now on holds every kernel that the table needs.
  void keep_kernels(Call& call, const Batch& example, std::span<KeptKernels> kept);

  // `lr` replaces the optimizer's.
  Report step(Call& call, std::span<const Batch> batches, std::optional<double> lr = {});

 private:
  struct Counter {
    std::int64_t* steps;
    std::int64_t id;
    std::int64_t first_row;
    std::int64_t step = 0;  // the one being taken
  };

  void add_table(const Call& call, const TrainedTable& table, const Name& name);
  [[nodiscard]] List<Rows> written_views(Call& call, std::size_t batches) const;
  void begin(std::optional<double> lr);
  void update(Call& call, const Groups& groups) const;

  Optimizer optimizer_;
  List<Rows> weights_;
  List<Rows> written_;
  List<RowFinish> finishes_;
  List<Counter> counters_;
};

}  // namespace bagjit
