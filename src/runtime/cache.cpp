// The kernel cache. Each thread remembers its recent kernels weakly, so a hit takes no lock and
// an idle thread keeps no code alive.
#include <pthread.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>

#include "bagjit/runtime.hpp"
#include "kernel/fail.hpp"
#include "runtime/kernel.hpp"

namespace bagjit {
namespace {

struct Entry {
  explicit Entry(const KernelKey& key) : kernel(key) {}
  Kernel kernel;
  std::atomic<bool> used{false};  // since eviction last passed it
};

struct Recent {
  std::array<std::weak_ptr<Entry>, 256> entries;
  std::atomic<std::int64_t> hits{0};  // only its own thread writes
};

struct Cache {
  std::unordered_map<KernelKey, std::weak_ptr<Entry>, KernelKeyHash> by_key;
  std::list<std::shared_ptr<Entry>> queue;  // the oldest first
  std::list<Recent> threads;
  CacheStats stats{.limit = std::int64_t{64} << 20};
  pthread_key_t thread_end{};

  // An entry that was used gets a second round, but only one: threads may be marking them anew.
  void trim() {
    for (std::size_t mercy = queue.size(); stats.bytes > stats.limit;) {
      Entry& oldest = *queue.front();
      if (mercy > 0 && oldest.used.exchange(false, std::memory_order_relaxed)) {
        queue.splice(queue.end(), queue, queue.begin());
        --mercy;
        continue;
      }
      stats.bytes -= oldest.kernel.bytes();
      ++stats.evictions;
      by_key.erase(oldest.kernel.key());
      queue.pop_front();
    }
  }
};

// Nothing here has a destructor that runs at exit, so global destructors may still call.
constinit pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
constinit Cache* the_cache = nullptr;
constinit thread_local Recent* recent = nullptr;

void forget_thread(void* ended);

// Generation happens under this lock, and fork() waits for it: a child never finds it held.
class Locked {
 public:
  Locked() {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] { pthread_atfork(lock, unlock, unlock); });
    lock();
  }
  Locked(const Locked&) = delete;
  ~Locked() { unlock(); }

  Cache& operator*() const {
    if (the_cache == nullptr) {
      auto made = std::make_unique<Cache>();
      if (pthread_key_create(&made->thread_end, forget_thread) != 0) throw std::bad_alloc();
      the_cache = made.release();
    }
    return *the_cache;
  }

 private:
  static void lock() { pthread_mutex_lock(&mutex); }
  static void unlock() { pthread_mutex_unlock(&mutex); }
};

void forget_thread(void* ended) {
  const Locked locked;
  the_cache->stats.hits += static_cast<Recent*>(ended)->hits;
  the_cache->threads.remove_if([&](const Recent& thread) { return &thread == ended; });
  recent = nullptr;
}

std::shared_ptr<Entry> find_or_make(const KernelKey& key) {
  const Locked locked;
  Cache& cache = *locked;
  if (recent == nullptr) {
    recent = &cache.threads.emplace_back();
    pthread_setspecific(cache.thread_end, recent);
  }
  if (const auto found = cache.by_key.find(key); found != cache.by_key.end()) {
    ++cache.stats.hits;
    return found->second.lock();
  }
  // Whatever can throw comes before the cache changes.
  std::list<std::shared_ptr<Entry>> made{std::make_shared<Entry>(key)};
  std::shared_ptr<Entry> entry = made.front();
  cache.by_key.emplace(key, entry);
  cache.queue.splice(cache.queue.end(), made);
  ++cache.stats.misses;
  cache.stats.fallbacks += entry->kernel.refusal() != 0 ? 1 : 0;
  cache.stats.bytes += entry->kernel.bytes();
  cache.trim();
  return entry;
}

[[noreturn]] void fail_for_memory() { fail(ErrorCode::out_of_memory, "no memory for the cache"); }

}  // namespace

KernelRef find_kernel(const KernelKey& key) {
  const std::size_t slot = KernelKeyHash()(key) % std::tuple_size_v<decltype(Recent::entries)>;
  std::shared_ptr<Entry> entry = recent != nullptr ? recent->entries[slot].lock() : nullptr;
  if (entry != nullptr && entry->kernel.key() == key) {
    recent->hits.store(recent->hits.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    if (!entry->used.load(std::memory_order_relaxed)) {
      entry->used.store(true, std::memory_order_relaxed);
    }
  } else {
    entry = find_or_make(key);
    recent->entries[slot] = entry;
  }
  const Kernel* kernel = &entry->kernel;
  return {std::move(entry), kernel};
}

CacheStats cache_stats() try {
  const Locked locked;
  const Cache& cache = *locked;
  CacheStats stats = cache.stats;
  stats.kernels = std::ssize(cache.queue);
  for (const Recent& thread : cache.threads) stats.hits += thread.hits;
  return stats;
} catch (const std::bad_alloc&) {
  fail_for_memory();
}

void set_cache_limit(std::int64_t bytes) try {
  if (bytes < 0) fail(ErrorCode::invalid_argument, "bytes = %ld: must not be negative", bytes);
  const Locked locked;
  Cache& cache = *locked;
  cache.stats.limit = bytes;
  cache.trim();
} catch (const std::bad_alloc&) {
  fail_for_memory();
}

}  // namespace bagjit
