#include "runtime/readers.hpp"

#include <pthread.h>
#include <sched.h>

#include <chrono>
#include <memory>
#include <thread>
#include <utility>

namespace bagjit {
namespace {

// Most runs end within this time. Past it, the writer leaves its core to the readers.
constexpr std::chrono::microseconds longest_spin(50);

constinit pthread_mutex_t changing = PTHREAD_MUTEX_INITIALIZER;
constinit std::mutex listing;
constinit Readers* first_readers = nullptr;

void lock_for_fork() {
  pthread_mutex_lock(&changing);
  listing.lock();
}

void unlock_after_fork() {
  listing.unlock();
  pthread_mutex_unlock(&changing);
}

}  // namespace

// Not by MADV_WIPEONFORK, which some sandboxes refuse.
void Readers::watch_forks() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    pthread_atfork(lock_for_fork, unlock_after_fork, [] {
      for (Readers* each = first_readers; each != nullptr; each = each->next_)
        std::construct_at(&each->shared_);
      unlock_after_fork();
    });
  });
}

Readers::Readers() {
  watch_forks();
  const std::scoped_lock lock(listing);
  next_ = std::exchange(first_readers, this);
  if (next_ != nullptr) next_->link_ = &next_;
  link_ = &first_readers;
}

Readers::~Readers() {
  const std::scoped_lock lock(listing);
  *link_ = next_;
  if (next_ != nullptr) next_->link_ = link_;
}

Readers::Inside::Inside(const Readers& readers)
    : count_(readers.shared_.cores[static_cast<std::uint8_t>(sched_getcpu())]
                 .inside[readers.shared_.phase % 2]) {
  ++count_;
}

// New readers take the other phase, so the one that is waited for drains. A reader may have read
// the phase long before it counted itself, so both are drained in turn.
void Readers::wait_for_earlier() {
  const auto start = std::chrono::steady_clock::now();
  for (int turn = 0; turn < 2; ++turn) {
    const unsigned phase = shared_.phase++ % 2;
    for (const Core& core : shared_.cores) {
      while (core.inside[phase] != 0) {
        if (std::chrono::steady_clock::now() - start > longest_spin)
          std::this_thread::sleep_for(longest_spin);
      }
    }
  }
}

NoFork::NoFork() { pthread_mutex_lock(&changing); }
NoFork::~NoFork() { pthread_mutex_unlock(&changing); }

}  // namespace bagjit
