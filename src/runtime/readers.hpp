// Lets a writer wait for the readers that began before it. A reader never waits, and writes only a
// cache line that belongs to its core.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "kernel/layout.hpp"

namespace bagjit {

class Readers {
 public:
  Readers();
  Readers(const Readers&) = delete;
  ~Readers();

  // Counts one reader for as long as it lives.
  class Inside {
   public:
    explicit Inside(const Readers& readers);
    Inside(const Inside&) = delete;
    ~Inside() { count_.fetch_sub(1, std::memory_order_release); }

   private:
    std::atomic<std::int64_t>& count_;
  };

  // For the holder of `writer()`.
  void wait_for_earlier() const;
  [[nodiscard]] std::mutex& writer() const { return shared_.writer; }

  // For those who may not wait, readers included: note the phase once something is out of reach,
  // and use it again when that phase has drained. Phases pass only by `advance` or a writer's wait.
  [[nodiscard]] unsigned phase() const { return shared_.phase; }
  // Both counts must have been seen at zero, and the first step may have looked too early.
  [[nodiscard]] bool has_drained(unsigned earlier) const { return phase() - earlier >= 3; }
  bool advance() const;  // NOLINT(*-nodiscard): false while a reader holds it back

 private:
  struct alignas(cache_line) Core {
    std::array<std::atomic<std::int64_t>, 2> inside;  // by the phase in which they entered
  };
  // A child of fork starts this anew, since the threads that it counts are not there.
  struct Shared {
    std::array<Core, 256> cores;
    alignas(cache_line) std::atomic<unsigned> phase;
    alignas(cache_line) std::mutex writer;
  };

  static void watch_forks();

  mutable Shared shared_{};
  Readers* next_ = nullptr;   // in the list of all that exist
  Readers** link_ = nullptr;  // that points here
};

// For the writer of a Readers. While one lives, fork waits, so that no child is left with half of a
// change.
class NoFork {
 public:
  NoFork();
  NoFork(const NoFork&) = delete;
  ~NoFork();
};

}  // namespace bagjit
