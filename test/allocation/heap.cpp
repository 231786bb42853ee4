#include "allocation/heap.hpp"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::int64_t> asked = 0;
std::atomic<std::int64_t> live = 0;
std::atomic<std::int64_t> failing_from = 0;
std::atomic<std::int64_t> failing_until = 0;

void* try_allocate(std::size_t bytes, std::align_val_t alignment = std::align_val_t{16}) noexcept {
  const std::int64_t number = asked++;
  if (number >= failing_from && number < failing_until) return nullptr;
  void* memory = nullptr;
  if (posix_memalign(&memory, static_cast<std::size_t>(alignment), bytes) != 0) return nullptr;
  ++live;
  return memory;
}

void* or_throw(void* memory) {
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) --live;
  std::free(memory);
}

}  // namespace

// A sanitizer replaces every form, so none can be left to its default.
using std::align_val_t, std::nothrow_t, std::size_t;
void* operator new(size_t n) { return or_throw(try_allocate(n)); }
void* operator new[](size_t n) { return or_throw(try_allocate(n)); }
void* operator new(size_t n, align_val_t a) { return or_throw(try_allocate(n, a)); }
void* operator new[](size_t n, align_val_t a) { return or_throw(try_allocate(n, a)); }
void* operator new(size_t n, const nothrow_t&) noexcept { return try_allocate(n); }
void* operator new[](size_t n, const nothrow_t&) noexcept { return try_allocate(n); }
void* operator new(size_t n, align_val_t a, const nothrow_t&) noexcept {
  return try_allocate(n, a);
}
void operator delete(void* p) noexcept { release(p); }
void operator delete[](void* p) noexcept { release(p); }
void operator delete(void* p, size_t) noexcept { release(p); }
void operator delete[](void* p, size_t) noexcept { release(p); }
void operator delete(void* p, align_val_t) noexcept { release(p); }
void operator delete[](void* p, align_val_t) noexcept { release(p); }
void operator delete(void* p, size_t, align_val_t) noexcept { release(p); }

namespace bagjit::test {

HeapUse watch_heap(const std::function<void()>& call, std::int64_t first_failure,
                   std::int64_t failures) {
  const HeapUse before{asked, live};
  failing_from = before.allocations + first_failure;
  failing_until = failing_from + failures;
  try {
    call();
  } catch (...) {
    failing_until = 0;
    throw;
  }
  failing_until = 0;
  return {asked - before.allocations, live - before.kept};
}

}  // namespace bagjit::test
