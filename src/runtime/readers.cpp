#include "runtime/readers.hpp"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>

#include <chrono>
#include <new>
#include <thread>

namespace bagjit {
namespace {

// Most runs end within this time. Past it, the writer leaves its core to the readers.
constexpr std::chrono::microseconds longest_spin(50);

constinit pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
void lock() { pthread_mutex_lock(&changing); }
void unlock() { pthread_mutex_unlock(&changing); }

}  // namespace

Readers::Readers() {
  void* const pages =
      mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  constexpr int wipe_on_fork = 18;  // MADV_WIPEONFORK, of Linux 4.14
  madvise(pages, sizeof(Shared), wipe_on_fork);
  shared_ = new (pages) Shared{};
}

Readers::~Readers() { munmap(shared_, sizeof(Shared)); }

Readers::Inside::Inside(const Readers& readers)
    : count_(readers.shared_->cores[static_cast<std::uint8_t>(sched_getcpu())]
                 .inside[readers.shared_->phase % 2]) {
  ++count_;
}

// New readers take the other phase, so the one that is waited for drains. A reader may have read
// the phase long before it counted itself, so both are drained in turn.
void Readers::wait_for_earlier() {
  const auto start = std::chrono::steady_clock::now();
  for (int turn = 0; turn < 2; ++turn) {
    const unsigned phase = shared_->phase++ % 2;
    for (const Core& core : shared_->cores) {
      while (core.inside[phase] != 0) {
        if (std::chrono::steady_clock::now() - start > longest_spin)
          std::this_thread::sleep_for(longest_spin);
      }
    }
  }
}

NoFork::NoFork() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(lock, unlock, unlock); });
  lock();
}

NoFork::~NoFork() { unlock(); }

}  // namespace bagjit
