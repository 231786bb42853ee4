// The threads of one call: the caller's executor, or OpenMP.
#pragma once

#include <cstdint>
#include <exception>

#include "bagjit/execution.hpp"
#include "kernel/tuning.hpp"

namespace bagjit {

// Carries an executor's own exception past the code that reports bagjit's failed allocations.
// Those promise that nothing changed, and an abandoned step cannot.
struct ExecutorFailure {
  std::exception_ptr cause;
};

class Team {
 public:
  Team(const Execution& execution, const Tuning& tuning);

  // How many tasks to cut this much work into. A unit of work is about one cache line read; a
  // call that is too small to repay waking other threads gets 1.
  [[nodiscard]] std::int64_t tasks_for(std::int64_t work) const;

  // Runs body(i) for each i in [0, count), in the caller's floating-point mode. One task stays on
  // the calling thread. The body must not throw.
  template <class Body>
  void run(std::int64_t count, Body body) const {
    if (count == 1) return body(0);
    if (count == 0) return;
    spread(
        count, [](void* context, std::int64_t i) noexcept { (*static_cast<Body*>(context))(i); },
        &body);
  }

  // As `run`, for work that `tasks_for` may have found too small to share.
  template <class Body>
  void run(std::int64_t count, bool shared, Body body) const {
    if (shared) return run(count, body);
    for (std::int64_t i = 0; i < count; ++i) body(i);
  }

 private:
  [[nodiscard]] int workers() const;
  void spread(std::int64_t count, Executor::Task task, void* context) const;

  Executor* executor_;
  int threads_;
  const Tuning* tuning_;
};

}  // namespace bagjit
