// Calls the library before main, after main, and from a thread's last destructor.
#include <thread>

#include "support/mixed_work.hpp"

namespace {

using bagjit::test::large_call;
using bagjit::test::small_call;

// A failure throws, and so ends the program with its message.
void use_old_and_new_kernels(int new_width) {
  bagjit::test::Pool pool(2);  // for ThreadSanitizer, which cannot see into libgomp
  bagjit::test::Executions executions{{.threads = 2}};
  if (bagjit::test::thread_sanitized) executions = {{.executor = &pool}};
  small_call(5).check_forward();
  large_call(new_width).on(executions).check_forward();
  large_call(new_width).on(executions).check_backward();
}

// Made before anything in the library, and so destroyed after all of it.
struct Last {
  int width;
  ~Last() { use_old_and_new_kernels(width); }
};
[[gnu::init_priority(101)]] const Last last{33};

struct First {
  First() { use_old_and_new_kernels(34); }
};
[[gnu::init_priority(102)]] const First first;

}  // namespace

int main() {
  std::thread([] {
    thread_local const Last last_of_thread{35};
    use_old_and_new_kernels(36);
  }).join();
}
