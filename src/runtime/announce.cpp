#include "runtime/announce.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>

#include "bagjit/runtime.hpp"
#include "bagjit/train.hpp"
#include "formulas/formulas.hpp"
#include "runtime/host.hpp"

namespace bagjit {
namespace {

std::string hexadecimal(std::uint64_t number) {
  std::array<char, 17> digits{};
  std::snprintf(digits.data(), digits.size(), "%lx", number);
  return digits.data();
}

// Such as avx512_pool_sum_bf16_to_bf16_d128_5c1f09a2. The hash tells apart keys that read alike.
std::string kernel_name(const Kernel& kernel) {
  const KernelKey& key = kernel.key();
  std::string text = name(kernel.entry() != nullptr ? key.isa : Isa::portable);
  const auto add = [&](const std::string& part) { text.append("_").append(part); };
  add(name(key.formula));
  if (key.formula == FormulaKind::train) add(name(static_cast<Rule>(key.variant)));
  if (key.gather.bags == BagShape::dealt) add("dealt");
  if (key.gather.bags == BagShape::lone) add("lone");
  if (key.gather.reduce != Reduce::nothing) {
    constexpr std::array reductions{"", "sum", "max", "copy", "values", "dot"};
    add(reductions.at(static_cast<int>(key.gather.reduce)));
    add(name(key.gather.format));
    add("to");
  }
  add(name(key.streams[0].format));
  add("d");
  text += std::to_string(key.width);
  add(hexadecimal(KernelKeyHash()(key) >> 16));
  return text;
}

std::string reason(const Kernel& kernel) {
  const KernelKey& key = kernel.key();
  if (kernel.refusal() != 0) {
    return "executable memory was refused: " + std::generic_category().message(kernel.refusal());
  }
  if (key.fp64) return "fp64 has no generated code";
  if (key.isa == host().best_isa) return "the best that this processor has";
  return key.isa == default_isa() ? "capped by BAGJIT_ISA" : "the call asked for it";
}

std::string details(const KernelKey& key, const codegen::Code& code) {
  const PrefetchKey& prefetch =
      key.stream_prefetch.distance != 0 ? key.stream_prefetch : key.gather.prefetch;
  std::array<char, 100> text{};
  std::snprintf(text.data(), text.size(), ", %zu bytes, tiles of %d columns, prefetch l%d:%d",
                code.bytes.size(), code.tile_columns, static_cast<int>(prefetch.level),
                prefetch.distance);
  return text.data();
}

// A diagnostic that cannot be written is reported, and does not fail the call.
void write_file(const std::string& path, int mode, const void* data, std::size_t bytes) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC | mode, 0644);
  if (file < 0 || ::write(file, data, bytes) < 0) std::perror(("bagjit: " + path).c_str());
  if (file >= 0) close(file);
}

}  // namespace

void announce(const Kernel& kernel, const codegen::Code& code) {
  const Host& here = host();
  const bool generated = kernel.entry() != nullptr;
  if (here.verbose) {
    std::fprintf(stderr, "bagjit: %s: %s (%s)%s\n", kernel_name(kernel).c_str(),
                 name(generated ? kernel.key().isa : Isa::portable), reason(kernel).c_str(),
                 generated ? details(kernel.key(), code).c_str() : "");
  }
  if (generated && here.dump_directory[0] != 0) {
    std::error_code reported_below;
    std::filesystem::create_directories(here.dump_directory.data(), reported_below);
    const std::string stem =
        std::filesystem::path(here.dump_directory.data()) / kernel_name(kernel);
    write_file(stem + ".bin", O_TRUNC, code.bytes.data(), code.bytes.size());
    write_file(stem + ".txt", O_TRUNC, code.listing.data(), code.listing.size());
  }
  if (generated && here.perf_map) {
    const std::string line = hexadecimal(reinterpret_cast<std::uintptr_t>(kernel.entry())) + " " +
                             hexadecimal(code.bytes.size()) + " bagjit_" + kernel_name(kernel) +
                             "\n";
    write_file("/tmp/perf-" + std::to_string(getpid()) + ".map", O_APPEND, line.data(),
               line.size());
  }
}

}  // namespace bagjit
