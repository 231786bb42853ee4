// A program with no OpenMP of its own, which is started with OMP_PROC_BIND=true.
#include <sched.h>
#include <unistd.h>

#include <thread>
#include <vector>

#include "bagjit/bagjit.hpp"
#include "support/check.hpp"

namespace {

int cores_of(pid_t process) {
  cpu_set_t cores;
  bagjit::test::require(sched_getaffinity(process, sizeof cores, &cores) == 0, "no affinity");
  return CPU_COUNT(&cores);
}

void require_unpinned(const char* when) {
  bagjit::test::require(cores_of(0) == cores_of(getppid()), "a thread is pinned ", when);
}

void call_in_parallel() {
  std::vector<float> values(1 << 18);
  std::vector<double> wide(values.size());
  for (const int threads : {0, 2, 0}) {
    bagjit::convert({values.data(), bagjit::Format::fp32, std::ssize(values)},
                    {wide.data(), bagjit::Format::fp64, std::ssize(wide)}, {.threads = threads});
    require_unpinned("after a call");
  }
}

}  // namespace

int main() {
  require_unpinned("at the start");
  call_in_parallel();
  // Each has a new team, whose worker may get to a task first. ThreadSanitizer must see no race.
  for (int thread = 0; thread < 20; ++thread) std::thread(call_in_parallel).join();
}
