// bagjit links no OpenMP runtime. One on its link line would come before the program's own, and a
// program whose calls are split between two runtimes computes wrong results. GCC's, LLVM's and
// Intel's all have the three functions used here.
#include "runtime/openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <utility>

#include "kernel/fail.hpp"

// Null unless the program has a runtime.
#pragma GCC visibility push(default)
extern "C" {
// NOLINTNEXTLINE(readability-identifier-naming)
[[gnu::weak]] void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
[[gnu::weak]] int omp_get_max_threads();
[[gnu::weak]] int omp_in_parallel();
// Null unless it runs under ThreadSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
}
#pragma GCC visibility pop

namespace bagjit::openmp {
namespace {

struct Runtime {
  decltype(&GOMP_parallel) parallel = nullptr;
  decltype(&omp_get_max_threads) max_threads = nullptr;
  decltype(&omp_in_parallel) in_parallel = nullptr;

  [[nodiscard]] bool found() const {
    return parallel != nullptr && max_threads != nullptr && in_parallel != nullptr;
  }
};

constinit Runtime runtime;

// GNU libgomp waits for ever in a forked child, on threads that only the parent has. Each thread
// has its own pool there, so just the one that forked must keep away: the child's first.
constinit bool runtime_saw_a_fork = false;

// Under OMP_PROC_BIND, a runtime pins the thread that loads it, and any other at its first use.
// A program that has no OpenMP of its own did not ask for that, so its threads get their cores
// back.
constinit bool runtime_is_private = false;

template <class Body>
void keeping_cores(Body body) {
  std::array<cpu_set_t, 8> before{};  // Linux has up to 8,192 cores
  std::array<cpu_set_t, 8> after{};
  const bool known = sched_getaffinity(0, sizeof before, before.data()) == 0;
  body();
  if (known && sched_getaffinity(0, sizeof after, after.data()) == 0 &&
      !CPU_EQUAL_S(sizeof before, before.data(), after.data()))
    sched_setaffinity(0, sizeof before, before.data());
}

// Each place that calls this has its own flag, since each has its own type of `body`.
template <class Body>
void in_runtime(Body body) {
  static thread_local bool was_here = false;
  runtime_is_private && !std::exchange(was_here, true) ? keeping_cores(body) : body();
}

// Privately, so that it takes no call of a runtime that the program loads later.
bool open_runtime(int flags) {
  for (const char* name : {"libgomp.so.1", "libomp.so.5", "libomp.so"}) {
    void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL | flags);
    if (library == nullptr) continue;
    const auto find = [&]<class Function>(Function& function, const char* symbol) {
      function = reinterpret_cast<Function>(dlsym(library, symbol));
    };
    find(runtime.parallel, "GOMP_parallel");
    find(runtime.max_threads, "omp_get_max_threads");
    find(runtime.in_parallel, "omp_in_parallel");
    if (runtime.found()) return true;
  }
  return false;
}

// ThreadSanitizer cannot see how libgomp starts and joins a team, and would report false races.
struct AnnotatedRegion {
  void (*body)(void*);
  void* context;
  char end = 0;  // only its address counts

  void run(int threads) {
    __tsan_release(this);
    runtime.parallel(run_member, this, threads, 0);
    __tsan_acquire(&end);
  }

  static void run_member(void* self) {
    __tsan_acquire(self);
    auto& region = *static_cast<AnnotatedRegion*>(self);
    region.body(region.context);
    __tsan_release(&region.end);
  }
};

// Linux's PF_FORKNOEXEC, among the flags in the ninth field. The second is a name in brackets.
bool forked_without_exec() {
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (file == nullptr) return false;
  std::array<char, 256> line{};
  const bool read = std::fread(line.data(), 1, line.size() - 1, file) > 0;
  std::fclose(file);
  const char* fields = std::strrchr(line.data(), ')');
  unsigned flags = 0;
  return read && fields != nullptr &&
         std::sscanf(fields, ") %*s %*s %*s %*s %*s %*s %u", &flags) == 1 && (flags & 0x40) != 0;
}

// At load time, since the program may use OpenMP and fork before its first call here, and since a
// runtime takes its cores from the thread that loads it.
[[gnu::constructor(101)]] void find_runtime() {
  runtime = {GOMP_parallel, omp_get_max_threads, omp_in_parallel};
  if (runtime.found() || open_runtime(RTLD_NOLOAD)) {
    runtime_saw_a_fork = forked_without_exec();
  } else {
    keeping_cores([] { runtime_is_private = open_runtime(0); });
  }
  dlerror();  // the program's next look must not find our failed attempts
  pthread_atfork(nullptr, nullptr, [] { runtime_saw_a_fork = true; });
}

}  // namespace

void require_runtime(int threads) {
  if (runtime.found()) return;
  fail(ErrorCode::unsupported, "threads = %d: needs libgomp.so.1, libomp.so or an executor",
       threads);
}

int team_size(int wanted) {
  if (!runtime.found()) return 1;
  // glibc 2.28 has no gettid().
  if ((runtime_saw_a_fork && syscall(SYS_gettid) == getpid()) || runtime.in_parallel() != 0)
    return 1;
  if (wanted == 0) in_runtime([&] { wanted = runtime.max_threads(); });
  return wanted;
}

void parallel(int threads, void (*body)(void*), void* context) {
  in_runtime([&] {
    if (__tsan_acquire != nullptr) return AnnotatedRegion{body, context}.run(threads);
    runtime.parallel(body, context, threads, 0);
  });
}

}  // namespace bagjit::openmp
