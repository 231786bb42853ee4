#include "support/executions.hpp"

#include <pthread.h>
#include <xmmintrin.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <latch>
#include <thread>

#include "bagjit/runtime.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

constexpr int max_workers = 8;

struct Share {
  Executor::Task task;
  void* context;
  std::int64_t last;
  std::int64_t stride;
  pthread_t thread;
};

void* run_share(void* argument) {
  constexpr unsigned default_mode = 0x1f80;
  constexpr unsigned status_bits = 0x3f;
  const Share& share = *static_cast<const Share*>(argument);
  _mm_setcsr(default_mode);
  for (std::int64_t i = share.last; i >= 0; i -= share.stride) share.task(share.context, i);
  if ((_mm_getcsr() & ~status_bits) != default_mode) {
    std::fputs("a task left its worker in another floating-point mode\n", stderr);
    std::abort();
  }
  return nullptr;
}

Pool& shared_pool(int workers) {
  static std::array<Pool, max_workers> pools{Pool(1), Pool(2), Pool(3), Pool(4),
                                             Pool(5), Pool(6), Pool(7), Pool(8)};
  return pools.at(workers - 1);
}

}  // namespace

// std::thread would allocate, and some tests count or fail every allocation.
void Pool::parallel_for(std::int64_t count, Task task, void* context) {
  std::array<Share, max_workers> shares{};
  for (int w = 0; w < workers_; ++w) {
    shares.at(w) = {task, context, count - 1 - w, workers_, {}};
    if (pthread_create(&shares[w].thread, nullptr, run_share, &shares[w]) != 0) std::abort();
  }
  for (int w = 0; w < workers_; ++w) pthread_join(shares[w].thread, nullptr);
  tasks_run_ += count;
}

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = [] {
    std::vector<Isa> found;
    for (const Isa isa : {Isa::portable, Isa::avx2, Isa::avx512}) {
      if (supports(isa)) {
        found.push_back(isa);
      } else {
        std::printf("Skipping %s: the host lacks it, or BAGJIT_ISA rules it out.\n", name(isa));
      }
    }
    return found;
  }();
  return isas;
}

Execution on_threads(int threads, std::optional<Isa> isa) {
  if (thread_sanitized && threads > 1) return {.executor = &shared_pool(threads), .isa = isa};
  return {.threads = threads, .isa = isa};
}

Executions every_isa() {
  Executions executions;
  for (const Isa isa : supported_isas()) executions.push_back(on_threads(1, isa));
  return executions;
}

Executions every_execution() {
  Executions executions;
  for (const Isa isa : supported_isas()) {
    const auto add = [&](Execution execution, std::optional<Prefetch> prefetch) {
      execution.prefetch = prefetch;
      executions.push_back(execution);
    };
    add(on_threads(1, isa), {});
    add(on_threads(2, isa), Prefetch{.distance = 0});
    add(on_threads(3, isa), Prefetch{.distance = 3, .level = CacheLevel::l1});
    add(on_threads(8, isa), Prefetch{.distance = 32, .level = CacheLevel::l2});
    add({.executor = &shared_pool(5), .isa = isa}, Prefetch{.distance = 1024});
  }
  return executions;
}

std::string describe(const Execution& execution) {
  const bool pooled = execution.executor != nullptr;
  return text(name(execution.isa.value_or(default_isa())), " on ",
              pooled ? execution.executor->workers() : execution.threads,
              pooled ? " workers" : " threads", ", prefetch ",
              execution.prefetch ? text(execution.prefetch->distance) : "default");
}

Arrays same_bits_on(const Executions& executions,
                    const std::function<Arrays(const Execution&)>& call) {
  Arrays first;
  for (const Execution& execution : executions) {
    in_context(describe(execution), [&] {
      const Arrays arrays = call(execution);
      if (first.empty()) first = arrays;
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        in_context(text("result ", i), [&] {
          arrays[i].check_margins();
          arrays[i].check_same_bits(first[i]);
        });
      }
    });
  }
  return first;
}

void run_together(int threads, const std::function<void(int)>& body) {
  std::vector<std::exception_ptr> failures(threads);
  std::latch start(threads);
  std::vector<std::thread> running;
  running.reserve(threads);
  for (int t = 0; t < threads; ++t) {
    running.emplace_back([&, t] {
      start.arrive_and_wait();
      try {
        body(t);
      } catch (...) {
        failures[t] = std::current_exception();
      }
    });
  }
  for (std::thread& thread : running) thread.join();
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace bagjit::test
