#include "runtime/team.hpp"

#include <omp.h>
#include <pthread.h>
#include <xmmintrin.h>

#include <algorithm>

#include "base/fail.hpp"

namespace bagjit {
namespace {

constexpr int max_threads = 4096;
constexpr std::int64_t least_shared_work = 16384;
constexpr std::int64_t least_task_work = 2048;
constexpr std::int64_t tasks_per_worker = 8;  // so that a slow task or worker is evened out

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
  if (work < least_shared_work) return 1;
  const std::int64_t count = workers();
  if (count == 1) return 1;
  const std::int64_t tasks = std::min(work / least_task_work, count * tasks_per_worker);
  return tasks > count ? tasks / count * count : tasks;
}

void Team::spread(std::int64_t count, Executor::Task task, void* context) const {
  Job job{task, context, _mm_getcsr()};
  if (executor_ != nullptr) return executor_->parallel_for(count, run_in_callers_mode, &job);
  const int threads = workers();
  if (threads == 1) {
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (std::int64_t i = 0; i < count; ++i) run_in_callers_mode(&job, i);
}

}  // namespace bagjit
