#include "runtime/kernel.hpp"

#include <cerrno>
#include <new>

#include "formulas/formulas.hpp"
#include "portable/kernel.hpp"
#include "runtime/announce.hpp"
#include "runtime/host.hpp"
#include "x86/generate.hpp"

namespace bagjit {

Kernel::Kernel(const KernelKey& key) : key_(key), formula_(make_formula(key)) {
  codegen::Code code;
  if (key.isa != Isa::portable) {
    code = codegen::generate(key, formula_, host().tuning, host().dump_directory[0] != 0);
    refusal_ = code_.load(code.bytes);
    if (refusal_ == ENOMEM) throw std::bad_alloc();  // may pass, so no slow kernel is cached
  }
  announce(*this, code);
  if (entry() != nullptr) formula_ = {};
}

std::int64_t Kernel::interpret(const BatchArgs* args) const noexcept {
  return portable::run(key_, formula_, args);
}

std::int64_t Kernel::bytes() const {
  // A node also has its list of operands, and a place in a pass or two.
  return static_cast<std::int64_t>(sizeof(Kernel) + code_.bytes() +
                                   formula_.nodes().size() * 2 * sizeof(Node));
}

}  // namespace bagjit
