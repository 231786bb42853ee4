#include "runtime/team.hpp"

#include <algorithm>
#include <atomic>
#include <new>

#include "kernel/fail.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/openmp.hpp"

namespace bagjit {
namespace {

constexpr int max_threads = 4096;

struct Job {
  Executor::Task task;
  void* context;
  unsigned floating_point_mode;
};

void run_in_callers_mode(void* context, std::int64_t index) noexcept {
  const Job& job = *static_cast<const Job*>(context);
  const unsigned own_mode = float_mode();
  set_float_mode(job.floating_point_mode);
  job.task(job.context, index);
  set_float_mode(own_mode);
}

struct Queue {
  Job* job;
  std::int64_t count;
  std::atomic<std::int64_t> next = 0;
};

void drain(void* context) {
  Queue& queue = *static_cast<Queue*>(context);
  for (std::int64_t i = queue.next++; i < queue.count; i = queue.next++)
    run_in_callers_mode(queue.job, i);
}

}  // namespace

Executor::~Executor() = default;

Team::Team(const Execution& execution, const Tuning& tuning)
    : executor_(execution.executor), threads_(execution.threads), tuning_(&tuning) {
  if (threads_ < 0 || threads_ > max_threads) {
    fail(ErrorCode::invalid_argument, "threads = %d: must be in [0, %d]", threads_, max_threads);
  }
  if (threads_ > 1 && executor_ == nullptr) openmp::require_runtime(threads_);
}

int Team::workers() const {
  if (executor_ != nullptr) return std::clamp(executor_->workers(), 1, max_threads);
  return threads_ == 1 ? 1 : openmp::team_size(threads_);
}

std::int64_t Team::tasks_for(std::int64_t work) const {
  if (work / 2 < tuning_->work_for_worker) return 1;
  const std::int64_t count = std::min<std::int64_t>(workers(), work / tuning_->work_for_worker);
  if (count == 1) return 1;
  return count * std::clamp<std::int64_t>(work / count / tuning_->work_for_extra_task, 1,
                                          tuning_->tasks_for_worker);
}

void Team::spread(std::int64_t count, Executor::Task task, void* context) const {
  Job job{task, context, float_mode()};
  if (executor_ != nullptr) {
    try {
      return executor_->parallel_for(count, run_in_callers_mode, &job);
    } catch (const std::bad_alloc&) {
      throw ExecutorFailure{std::current_exception()};
    }
  }
  const int threads = workers();
  if (threads == 1) {
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  Queue queue{&job, count};
  openmp::parallel(threads, drain, &queue);
}

}  // namespace bagjit
