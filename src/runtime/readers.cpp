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

// New readers take the current phase's count, so the other one drains.
bool Readers::advance() const {
  unsigned now = phase();
  for (const Core& core : shared_.cores) {
    if (core.inside[(now + 1) % 2] != 0) return false;
  }
  shared_.phase.compare_exchange_strong(now, now + 1);
  return true;
}

void Readers::wait_for_earlier() const {
  const auto start = std::chrono::steady_clock::now();
  for (const unsigned earlier = phase(); !has_drained(earlier);) {
    if (!advance() && std::chrono::steady_clock::now() - start > longest_spin)
      std::this_thread::sleep_for(longest_spin);
  }
}

NoFork::NoFork() { pthread_mutex_lock(&changing); }
NoFork::~NoFork() { pthread_mutex_unlock(&changing); }

}  // namespace bagjit
