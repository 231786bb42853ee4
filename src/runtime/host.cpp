#include "runtime/host.hpp"

#include <cpuid.h>
#include <cpuinfo.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "bagjit/runtime.hpp"
#include "kernel/fail.hpp"
#include "runtime/retune.hpp"
#include "x86/generate.hpp"

#ifdef BAGJIT_CPUINFO_BUILT_IN
// The names that third_party/cpuinfo.cmake gives to the copy inside the library.
extern "C" {
decltype(cpuinfo_initialize) bagjit_own_cpuinfo_initialize;
decltype(cpuinfo_get_l1d_cache) bagjit_own_cpuinfo_get_l1d_cache;
decltype(cpuinfo_get_l2_cache) bagjit_own_cpuinfo_get_l2_cache;
decltype(cpuinfo_get_package) bagjit_own_cpuinfo_get_package;
}
#endif

namespace bagjit {
namespace {

struct BadSetting {
  const char* variable = nullptr;
  const char* value = nullptr;
  const char* rule = nullptr;
};

constinit Host the_host;
constinit BadSetting bad_setting;

// Calls `parse` on a variable that is set and not empty.
template <class Parse>
void read_setting(const char* variable, const char* rule, Parse parse) {
  const char* value = secure_getenv(variable);
  if (value != nullptr && *value != 0 && !parse(std::string_view(value))) {
    bad_setting = {variable, value, rule};
  }
}

void read_switch(const char* variable, bool& setting) {
  read_setting(variable, "0 or 1", [&](std::string_view value) {
    setting = value == "1";
    return setting || value == "0";
  });
}

bool parse_prefetch(std::string_view value) {
  Prefetch& prefetch = the_host.prefetch.emplace();
  if (value == "off") return true;
  if (!value.starts_with("l1:") && !value.starts_with("l2:")) return false;
  prefetch.level = value[1] == '1' ? CacheLevel::l1 : CacheLevel::l2;
  const auto [end, error] = std::from_chars(value.begin() + 3, value.end(), prefetch.distance);
  return error == std::errc() && end == value.end() && prefetch.distance >= 0 &&
         prefetch.distance <= max_prefetch_distance;
}

void read_environment() {
  read_setting("BAGJIT_ISA", "portable, avx2 or avx512", [](std::string_view value) {
    for (const Isa isa : {Isa::portable, Isa::avx2, Isa::avx512}) {
      if (value == name(isa)) the_host.isa_cap = isa;
    }
    return the_host.isa_cap.has_value();
  });
  read_setting("BAGJIT_PREFETCH", "off, l1:N or l2:N, with N up to 1024", parse_prefetch);
  read_setting("BAGJIT_DUMP", "a shorter path", [](std::string_view value) {
    auto& path = the_host.dump_directory;
    return value.copy(path.data(), path.size() - 1) == value.size();
  });
  read_switch("BAGJIT_VERBOSE", the_host.verbose);
  read_switch("BAGJIT_PERF_MAP", the_host.perf_map);
}

// cpuinfo is loaded privately, or built in under other names. libtorch exports a copy whose
// cpuinfo_isa has another layout, and whichever came first in the global scope would serve both.
// Where the process already has a copy, that one is asked. Only its functions, and their results'
// first fields, are the same in every version.
struct Cpuinfo {
  decltype(&cpuinfo_initialize) initialize = nullptr;
  decltype(&cpuinfo_get_l1d_cache) get_l1 = nullptr;
  decltype(&cpuinfo_get_l2_cache) get_l2 = nullptr;
  decltype(&cpuinfo_get_package) get_package = nullptr;
};

// Of the thread that makes the first call.
constinit thread_local Cpuinfo cpuinfo;

void find_cpuinfo() {
  void* library = RTLD_DEFAULT;
  if (dlsym(library, "cpuinfo_initialize") == nullptr) {
#ifdef BAGJIT_CPUINFO_BUILT_IN
    cpuinfo = {bagjit_own_cpuinfo_initialize, bagjit_own_cpuinfo_get_l1d_cache,
               bagjit_own_cpuinfo_get_l2_cache, bagjit_own_cpuinfo_get_package};
    return;
#else
    library = dlopen("libcpuinfo.so.0", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) library = dlopen(BAGJIT_CPUINFO_FILE, RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) return;
#endif
  }
  const auto find = [&]<class Function>(Function& function, const char* symbol) {
    function = reinterpret_cast<Function>(dlsym(library, symbol));
    return function != nullptr;
  };
  if (find(cpuinfo.get_l1, "cpuinfo_get_l1d_cache") &&
      find(cpuinfo.get_l2, "cpuinfo_get_l2_cache") &&
      find(cpuinfo.get_package, "cpuinfo_get_package")) {
    find(cpuinfo.initialize, "cpuinfo_initialize");
  }
}

void read_cpuinfo() {
  if (cpuinfo.initialize == nullptr || !cpuinfo.initialize()) return;
  const auto size = [](const cpuinfo_cache* cache, std::int64_t& bytes) {
    if (cache != nullptr && cache->size != 0) bytes = cache->size;
  };
  size(cpuinfo.get_l1(0), the_host.l1_bytes);
  size(cpuinfo.get_l2(0), the_host.l2_bytes);
  const cpuinfo_package* package = cpuinfo.get_package(0);
  if (package == nullptr || package->name[0] == 0) return;
  the_host.cpu_name = {};
  std::string_view(package->name).copy(the_host.cpu_name.data(), the_host.cpu_name.size() - 1);
}

void read_processor() {
  the_host.best_isa = codegen::host_isa();
  read_cpuinfo();
  const CoreId core = core_id();
  the_host.tuning = tuning_for(core.vendor.data(), core.family, core.model);
}

}  // namespace

const Host& host() {
  static constinit std::atomic<bool> known = false;
  if (!known.load(std::memory_order_acquire)) {
    // Before the once: this takes the loader's lock, and a plugin's constructor calls while holding
    // it.
    find_cpuinfo();
    // Unlike a guarded static, pthread_once starts afresh in a child forked in the middle of it.
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, [] {
      read_processor();
      read_environment();
    });
    known.store(true, std::memory_order_release);
  }
  if (bad_setting.variable != nullptr) {
    fail(ErrorCode::invalid_argument, "%s = \"%.80s\": must be %s", bad_setting.variable,
         bad_setting.value, bad_setting.rule);
  }
  return the_host;
}

CoreId core_id() {
  CoreId core;
  std::array<unsigned, 3> words{};
  unsigned first = 0;
  __cpuid(0, first, words[0], words[2], words[1]);
  std::memcpy(core.vendor.data(), words.data(), sizeof(words));
  __cpuid(1, first, words[0], words[2], words[1]);
  core.family = static_cast<int>((first >> 8 & 0xf) + (first >> 20 & 0xff));
  core.model = static_cast<int>((first >> 4 & 0xf) | (first >> 12 & 0xf0));
  return core;
}

Tuning host_tuning() { return host().tuning; }

std::int64_t host_l2_bytes() { return host().l2_bytes; }

void retune_host(const Tuning& tuning) {
  host();
  the_host.tuning = tuning;
  the_host.prefetch.reset();
}

Isa default_isa() { return host().default_isa(); }

bool supports(Isa isa) { return isa <= default_isa(); }

Isa choose_isa(const Host& here, const Execution& execution) {
  if (!execution.isa) return here.default_isa();
  const Isa isa = *execution.isa;
  if (isa > here.default_isa()) {
    fail(ErrorCode::unsupported, "isa = %s: %s", name(isa),
         isa > here.best_isa ? "this processor does not have it" : "BAGJIT_ISA rules it out");
  }
  return isa;
}

const char* name(Isa isa) noexcept {
  constexpr std::array<const char*, 3> names{"portable", "avx2", "avx512"};
  return isa <= Isa::avx512 ? names[static_cast<int>(isa)] : "unknown";
}

const char* cpu_name() { return host().cpu_name.data(); }

const char* version() noexcept { return BAGJIT_VERSION; }

}  // namespace bagjit
