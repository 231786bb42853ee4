// The kernel cache. Each thread reaches a kernel through a ticket of its own, so a hit takes no
// lock and counts no reference that another thread counts too. The cache owns the tickets, and a
// thread remembers them weakly: an idle one keeps no code alive.
#include <pthread.h>

#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "bagjit/runtime.hpp"
#include "kernel/fail.hpp"
#include "kernel/layout.hpp"
#include "runtime/kernel.hpp"

namespace bagjit {
namespace {

// Aligned, so that it and its reference count have their cache lines to themselves.
struct alignas(cache_line) Ticket {
  KernelRef kernel;
  std::atomic<bool> used{false};  // since eviction last passed it
};

struct Entry {
  KernelRef kernel;
  std::vector<std::shared_ptr<Ticket>> tickets{};

  // Whether any thread used it since the last time that this was asked.
  [[nodiscard]] bool take_use() const {
    bool used = false;
    for (const auto& ticket : tickets)
      used |= ticket->used.exchange(false, std::memory_order_relaxed);
    return used;
  }
};

// Only its own thread writes here, and changes `tickets` only under the lock.
struct alignas(cache_line) Recent {
  std::unordered_map<KernelKey, std::weak_ptr<Ticket>, KernelKeyHash> tickets;
  std::atomic<std::int64_t> hits{0};

  void forget_evicted() {
    std::erase_if(tickets, [](const auto& each) { return each.second.expired(); });
  }
};

struct Cache {
  std::unordered_map<KernelKey, Entry*, KernelKeyHash> by_key;
  std::list<Entry> queue;  // the oldest first
  std::list<Recent> threads;
  CacheStats stats{.limit = std::int64_t{64} << 20};
  pthread_key_t thread_end{};

  Entry& find_or_make(const KernelKey& key) {
    if (const auto found = by_key.find(key); found != by_key.end()) {
      ++stats.hits;
      return *found->second;
    }
    // Whatever can throw comes before the cache changes.
    std::list<Entry> made{{std::make_shared<Kernel>(key)}};
    Entry& entry = made.front();
    by_key.emplace(key, &entry);
    queue.splice(queue.end(), made);
    ++stats.misses;
    stats.fallbacks += entry.kernel->refusal() != 0 ? 1 : 0;
    stats.bytes += entry.kernel->bytes();
    return entry;
  }

  // An entry that was used gets a second round, but only one: threads may be marking them anew.
  void trim() {
    for (std::size_t mercy = queue.size(); stats.bytes > stats.limit;) {
      const Entry& oldest = queue.front();
      if (mercy > 0 && oldest.take_use()) {
        queue.splice(queue.end(), queue, queue.begin());
        --mercy;
        continue;
      }
      stats.bytes -= oldest.kernel->bytes();
      ++stats.evictions;
      by_key.erase(oldest.kernel->key());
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
  const Recent& thread = *static_cast<Recent*>(ended);
  for (const auto& [key, ticket] : thread.tickets) {
    const auto found = the_cache->by_key.find(key);
    if (found != the_cache->by_key.end()) std::erase(found->second->tickets, ticket.lock());
  }
  the_cache->stats.hits += thread.hits;
  the_cache->threads.remove_if([&](const Recent& each) { return &each == ended; });
  recent = nullptr;
}

std::shared_ptr<Ticket> issue_ticket(const KernelKey& key) {
  const Locked locked;
  Cache& cache = *locked;
  if (recent == nullptr) {
    recent = &cache.threads.emplace_back();
    pthread_setspecific(cache.thread_end, recent);
  }
  if (recent->tickets.size() > 2 * cache.queue.size()) recent->forget_evicted();
  auto ticket = std::make_shared<Ticket>();
  Entry& entry = cache.find_or_make(key);
  ticket->kernel = entry.kernel;
  entry.tickets.reserve(entry.tickets.size() + 1);
  recent->tickets[key] = ticket;
  entry.tickets.push_back(ticket);
  cache.trim();
  return ticket;
}

std::shared_ptr<Ticket> own_ticket(const KernelKey& key) {
  if (recent == nullptr) return nullptr;
  const auto found = recent->tickets.find(key);
  return found != recent->tickets.end() ? found->second.lock() : nullptr;
}

[[noreturn]] void fail_for_memory() { fail(ErrorCode::out_of_memory, "no memory for the cache"); }

}  // namespace

KernelRef find_kernel(const KernelKey& key) {
  std::shared_ptr<Ticket> ticket = own_ticket(key);
  if (ticket != nullptr) {
    recent->hits.store(recent->hits.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    ticket->used.store(true, std::memory_order_relaxed);
  } else {
    ticket = issue_ticket(key);
  }
  const Kernel* kernel = ticket->kernel.get();
  return {std::move(ticket), kernel};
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
  if (recent != nullptr) recent->forget_evicted();
} catch (const std::bad_alloc&) {
  fail_for_memory();
}

}  // namespace bagjit
