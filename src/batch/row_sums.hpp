// Sums each touched row's gradient and hands it to a finishing formula. Every row has one owner,
// so there are no atomics.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "batch/groups.hpp"

namespace bagjit {

class KeptKernels;

// What becomes of one table's sums: the formula and the streams of a key and of its arguments.
struct RowFinish {
  KernelKey key;
  KernelArgs args;
  std::int64_t bytes_per_row = 0;  // that the formula touches
  KeptKernels* kept = nullptr;     // without it, kernels come from the cache

  // A stream that is read or written at the table's row.
  void scatter(int stream, const Rows& view) {
    attach(key, args, stream, view);
    key.streams[stream] = {view.format, Integer::uint32, view.stride == view.row_bytes, true};
    bytes_per_row += view.row_bytes;
  }
};

struct RowKernels {
  KernelRef lone;    // finishes the rows that have one lookup, if those are set apart
  KernelRef cold;    // sums a row and finishes it
  KernelRef runs;    // stores the sums of a hot row's runs
  KernelRef joined;  // adds those up and finishes the row
};

// One table's kernels, held across calls. The size of a gradient chooses among a few prefetches.
class KeptKernels {
 public:
  // All of them at once, so that a row which turns hot later needs nothing new.
  const RowKernels& find(const Call& call, const TableGroups& table, const RowFinish& finish);

 private:
  std::vector<std::pair<KernelKey, RowKernels>> made_;
};

class RowSums {
 public:
  // Makes every kernel and allocation that `run` needs. Without any scattered stream, a formula
  // writes its table's rows one after another.
  RowSums(Call& call, const Groups& groups, std::span<const RowFinish> finishes);

  void run() const;

 private:
  // Some segments of a part, or some runs of one hot segment.
  struct Task {
    const Part* part;
    std::int64_t rows_before;  // in the table's earlier parts
    std::int64_t first;
    std::int64_t last;
    std::int64_t position;
    std::int64_t limit;
    bool lone = false;
    void* run_sums = nullptr;
    std::int64_t work = 0;
  };

  void plan(const Part& part, std::int64_t rows_before, std::int64_t grain);
  void plan_cold(const Task& whole, std::int64_t grain);
  void plan_hot(Task whole, std::int64_t grain);
  void make_kernels(const Part& part);
  [[nodiscard]] std::int64_t work(const Part& part, std::int64_t lookups, std::int64_t rows) const;
  [[nodiscard]] KernelArgs arguments(const Task& task) const;
  void sum(const Task& task) const;
  void join(const Task& task) const;

  Call& call_;
  std::span<const RowFinish> finishes_;
  List<RowKernels> kernels_;
  List<Task> sums_;
  List<Task> joins_;
  bool shared_ = false;
};

}  // namespace bagjit
