// The layer that deals with the process: the host, code memory, the kernel cache, threads and
// working memory. It uses codegen/ to turn a key into a kernel, and knows no operation.
//
// A kernel that is ready to run: generated code, or else the portable interpreter.
#pragma once

#include <memory>

#include "kernel/args.hpp"
#include "kernel/formula.hpp"
#include "runtime/code_memory.hpp"

namespace bagjit {

class Kernel {
 public:
  explicit Kernel(const KernelKey& key);

  std::int64_t operator()(const KernelArgs& args) const noexcept { return run(&args); }

  // Unless the key takes features, `args` must be part of a KernelArgs.
  // The sanitizer would read a signature from before the code's first page.
#ifdef __clang__
  [[clang::no_sanitize("function")]]
#endif
  std::int64_t
  run(const BatchArgs* args) const noexcept {
    return entry() != nullptr ? entry()(args) : interpret(args);
  }

  [[nodiscard]] const KernelKey& key() const { return key_; }
  // Null for a portable kernel.
  [[nodiscard]] KernelEntry entry() const { return reinterpret_cast<KernelEntry>(code_.start()); }
  // The errno with which executable memory was refused, or 0.
  [[nodiscard]] int refusal() const { return refusal_; }
  [[nodiscard]] std::int64_t bytes() const;

 private:
  [[nodiscard]] std::int64_t interpret(const BatchArgs* args) const noexcept;

  KernelKey key_;
  Formula formula_;
  CodeMemory code_;
  int refusal_ = 0;
};

// Holding one keeps the kernel alive, whatever the cache does.
using KernelRef = std::shared_ptr<const Kernel>;

// From the cache, which makes it at most once however many threads ask. For a kernel that
// this thread has had before, it takes no lock and writes nothing that another thread reads.
KernelRef find_kernel(const KernelKey& key);

}  // namespace bagjit
