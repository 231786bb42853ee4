// What a call would take on more workers than the machine has.
#pragma once

#include <functional>

#include "bagjit/execution.hpp"

namespace bench::peers {

struct Replay {
  double work = 0;      // seconds of all tasks and serial parts
  double serial = 0;    // seconds outside any task
  double makespan = 0;  // seconds from start to end on the simulated workers
};

// Repeats `call` on an executor that claims `workers` workers but times each task on this thread.
// Each task, at its median time, then goes in order to the simulated worker that is free first.
// Memory bandwidth and the cost of waking a worker are ignored.
Replay simulate(int workers, int repeats, const std::function<void(bagjit::Executor&)>& call);

}  // namespace bench::peers
