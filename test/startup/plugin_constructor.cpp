// A plugin's constructor calls bagjit under the loader's lock, while another thread makes the
// process's first call. Both must finish.
#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "bagjit/bagjit.hpp"

namespace {
std::atomic<bool> loading = false;
}  // namespace

extern "C" void in_plugin_constructor() {
  loading = true;
  loading.notify_one();
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // lets the other thread go first
  bagjit::default_isa();
}

int main(int /*argc*/, char** argv) {
  const std::jthread other([] {
    loading.wait(false);
    bagjit::default_isa();
  });
  return dlopen(argv[1], RTLD_NOW) != nullptr && loading ? 0 : 1;
}
