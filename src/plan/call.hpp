// What every operation starts from: its threads, its memory and its choice of kernels.
#pragma once

#include <algorithm>
#include <new>
#include <optional>
#include <span>

#include "plan/checks.hpp"
#include "runtime/arena.hpp"
#include "runtime/host.hpp"
#include "runtime/kernel.hpp"
#include "runtime/team.hpp"

namespace bagjit {

class Call {
 public:
  explicit Call(const Execution& execution);

  // Fills in the key's instruction set. Any fp64 array makes its arithmetic fp64.
  [[nodiscard]] KernelRef kernel(KernelKey& key) const;

  // How to fetch rows that a kernel reads from anywhere in this table.
  [[nodiscard]] PrefetchKey prefetch(const Rows& table) const;
  // The same, with `bytes` in all competing for the caches.
  [[nodiscard]] PrefetchKey prefetch(const Rows& table, std::int64_t bytes) const;
  // How to fetch the rows that a formula writes, in each of these views.
  [[nodiscard]] PrefetchKey prefetch_for_update(std::span<const Rows> views) const;

  // Whether reading or writing this view from end to end is worth prefetching.
  [[nodiscard]] bool streams(const Rows& view) const;

  template <class T>
  List<T> list(std::size_t capacity) {
    List<T> made(&arena);
    made.reserve(capacity);
    return made;
  }

  // Runs body(first, last) over [0, rows), shared among the threads if there is enough work.
  template <class Body>
  void for_rows(std::int64_t rows, std::int64_t bytes_per_row, Body body) const {
    const std::int64_t tasks = std::min(rows, team.tasks_for(rows * work_of(bytes_per_row)));
    team.run(tasks, [&](std::int64_t i) { body(rows * i / tasks, rows * (i + 1) / tasks); });
  }

  // Runs a kernel that gathers nothing over the rows [0, rows).
  void run_rows(const Kernel& kernel, const KernelArgs& args, std::int64_t rows,
                std::int64_t bytes_per_row) const;

  // The work of touching one row, in the team's unit.
  static std::int64_t work_of(std::int64_t row_bytes) { return 1 + row_bytes / cache_line; }

  // The same for a row from anywhere in a table, which may have to come from memory.
  [[nodiscard]] std::int64_t work_of_lookup(const Rows& table) const {
    const std::int64_t page_walk = table.bytes() > 256 * host_.l2_bytes ? 20 : 0;
    return work_of(table.row_bytes) * (table.bytes() > host_.l2_bytes ? 6 : 1) + 1 + page_walk;
  }

  Team team;
  Arena arena;

 private:
  const Host& host_;
  Isa isa_;
  std::optional<Prefetch> prefetch_;
};

// Runs a public call, so that it throws nothing but Error, or what the caller's executor threw.
template <class Body>
auto with_call(const Execution& execution, Body body) {
  try {
    Call call(execution);
    return body(call);
  } catch (const ExecutorFailure& failure) {
    std::rethrow_exception(failure.cause);
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::out_of_memory, "out of memory");
  }
}

// Makes a view one of a kernel's streams.
inline void attach(KernelKey& key, KernelArgs& args, int stream, const Rows& view) {
  key.streams[stream].format = view.format;
  args.streams[stream] = {view.data, view.stride};
}

}  // namespace bagjit
