// The ways to run a call, all of which must give the same bits.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "bagjit/execution.hpp"
#include "support/array.hpp"

namespace bagjit::test {

// Set by the build, from its flags.
inline constexpr bool sanitized = BAGJIT_TEST_SANITIZED;
inline constexpr bool thread_sanitized = BAGJIT_TEST_THREAD_SANITIZED;

// A caller's pool at its least convenient: tasks run backwards, never on the calling thread, and
// on threads in the default floating-point mode. Any number of calls may share it.
class Pool : public Executor {
 public:
  explicit Pool(int workers) : workers_(workers) {}

  [[nodiscard]] int workers() const override { return workers_; }
  void parallel_for(std::int64_t count, Task task, void* context) override;

  [[nodiscard]] std::int64_t tasks_run() const { return tasks_run_; }

 private:
  int workers_;
  std::atomic<std::int64_t> tasks_run_ = 0;
};

using Executions = std::vector<Execution>;

// Those that the host has, the portable one first. The first call names the others.
const std::vector<Isa>& supported_isas();

// On OpenMP, or on a Pool under ThreadSanitizer, which cannot see into libgomp.
Execution on_threads(int threads, std::optional<Isa> isa = {});

// Each instruction set on the calling thread.
Executions every_isa();
// Each instruction set on 1, 2, 3 and 8 threads and on a Pool, with several prefetch settings.
Executions every_execution();

std::string describe(const Execution& execution);

// Returns the first execution's arrays, once every other has given the same bits.
using Arrays = std::vector<Array>;
Arrays same_bits_on(const Executions& executions,
                    const std::function<Arrays(const Execution&)>& call);

// Starts `body(0)` to `body(threads - 1)` at the same moment, and rethrows a failure.
void run_together(int threads, const std::function<void(int)>& body);

// A sanitizer makes each case many times slower, so it gets fewer.
constexpr int case_count(int cases) { return sanitized ? cases / 8 + 1 : cases; }

}  // namespace bagjit::test
