#include "runtime/team.hpp"

#include <omp.h>
#include <pthread.h>
#include <xmmintrin.h>

#include <algorithm>
#include <new>

#include "kernel/fail.hpp"

namespace bagjit {
namespace {

constexpr int max_threads = 4096;
constexpr std::int64_t most_tasks_per_worker = 8;
constexpr std::int64_t least_work_per_worker = 8192;
// More tasks even out a slow one, but each starts with nothing prefetched.
constexpr std::int64_t least_work_per_extra_task = 49152;

// GNU libgomp waits for ever in a forked child, on threads that only the parent has. Each thread
// has its own pool there, so just the one that forked must keep away.
constinit thread_local bool forked_this_process = false;

// At load time, since the program may use OpenMP and fork before its first call here.
[[gnu::constructor(101)]] void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked_this_process = true; });
}

struct Job {
  Executor::Task task;
  void* context;
  unsigned floating_point_mode;
};

void run_in_callers_mode(void* context, std::int64_t index) noexcept {
  const Job& job = *static_cast<const Job*>(context);
  const unsigned own_mode = _mm_getcsr();
  _mm_setcsr(job.floating_point_mode);
  job.task(job.context, index);
  _mm_setcsr(own_mode);
}

}  // namespace

Executor::~Executor() = default;

Team::Team(const Execution& execution)
    : executor_(execution.executor), threads_(execution.threads) {
  if (threads_ < 0 || threads_ > max_threads) {
    fail(ErrorCode::invalid_argument, "threads = %d: must be in [0, %d]", threads_, max_threads);
  }
}

int Team::workers() const {
  if (executor_ != nullptr) return std::clamp(executor_->workers(), 1, max_threads);
  if (threads_ == 1 || forked_this_process || omp_in_parallel() != 0) return 1;
  return threads_ == 0 ? omp_get_max_threads() : threads_;
}

std::int64_t Team::tasks_for(std::int64_t work) const {
  if (work < 2 * least_work_per_worker) return 1;
  const std::int64_t count = std::min<std::int64_t>(workers(), work / least_work_per_worker);
  if (count == 1) return 1;
  return count * std::clamp<std::int64_t>(work / count / least_work_per_extra_task, 1,
                                          most_tasks_per_worker);
}

void Team::spread(std::int64_t count, Executor::Task task, void* context) const {
  Job job{task, context, _mm_getcsr()};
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
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::int64_t i = 0; i < count; ++i) run_in_callers_mode(&job, i);
}

}  // namespace bagjit
