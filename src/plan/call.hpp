// The layer of all that is known before the indices: checked tables and features, chosen kernels
// and their prefetch. It uses runtime/ and ids/, and batch/ carries out its plans.
//
// What every operation starts from: its threads, its memory and its choice of kernels.
#pragma once

#include <algorithm>
#include <new>
#include <optional>
#include <span>

#include "plan/checks.hpp"
#include "plan/prefetch.hpp"
#include "runtime/arena.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/host.hpp"
#include "runtime/kernel.hpp"
#include "runtime/team.hpp"

namespace bagjit {

class Call {
 public:
  // Its arena starts with `memory`.
  explicit Call(const Execution& execution, std::span<std::byte> memory = {});

  // Fills in the key's instruction set. Any fp64 array makes its arithmetic fp64.
  [[nodiscard]] KernelRef kernel(KernelKey& key) const;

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
    const Tuning& tuning = host.tuning;
    const auto past = [&](int quarters) { return host.exceeds_l2(table.bytes(), quarters); };
    const int line = past(tuning.far_quarters) ? tuning.far_line_work
                     : past(4)                 ? tuning.near_line_work
                                               : 1;
    return work_of(table.row_bytes) * line + 1 +
           (past(tuning.page_walk_quarters) ? tuning.page_walk_work : 0);
  }

  const Host& host;
  Team team;
  Arena arena;
  Isa isa;
  PrefetchPolicy prefetch;
};

// Runs a public function, so that it throws nothing but Error, or what the caller's executor threw.
template <class Body>
[[gnu::always_inline]] inline auto guarded(Body body) {
  const NoFloatTraps no_traps;
  try {
    return body();
  } catch (const ExecutorFailure& failure) {
    std::rethrow_exception(failure.cause);
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::out_of_memory, "out of memory");
  }
}

// The same with a Call, whose first working memory is on the stack.
template <std::size_t stack_bytes = 4096, class Body>
[[gnu::noinline]] auto with_call(const Execution& execution, Body body) {
  return guarded([&] {
    ArenaBuffer<stack_bytes> memory;
    Call call(execution, memory);
    return body(call);
  });
}

// Makes a view one of a kernel's streams.
inline void attach(KernelKey& key, KernelArgs& args, int stream, const Rows& view) {
  key.streams[stream].format = view.format;
  args.streams[stream] = {view.data, view.stride};
}

}  // namespace bagjit
