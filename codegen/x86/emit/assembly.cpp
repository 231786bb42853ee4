#include "x86/emit/assembly.hpp"

#include <new>

#include "kernel/fail.hpp"

namespace bagjit::codegen {

Assembly::Assembly(Mode mode) : mode_(mode) {
  if (mode == Mode::rehearse) return;
  asmjit::Logger* logger = mode == Mode::encode_and_list ? &logger_ : nullptr;
  if (!compat::start(code_, assembler_, errors_, logger)) throw std::bad_alloc();
}

void Assembly::emit(Instruction instruction, std::initializer_list<Operand> operands) {
  if (!errors_.failed) compat::emit(assembler_, instruction, {operands.begin(), operands.size()});
}

Assembly& Assembly::where(const KReg& mask) {
  assembler_.k(mask);
  return *this;
}

Assembly& Assembly::zeroing() {
  assembler_.z();
  return *this;
}

Label Assembly::label() {
  return mode_ == Mode::rehearse ? Label() : compat::new_label(assembler_);
}

void Assembly::bind(const Label& label) {
  if (mode_ != Mode::rehearse) assembler_.bind(label);
}

void Assembly::bind_loop(const Label& label, bool jumped_into) {
  if (mode_ != Mode::rehearse) assembler_.align(asmjit::AlignMode::kCode, jumped_into ? 64 : 16);
  bind(label);
}

std::vector<std::uint8_t> Assembly::finish() {
  if (errors_.out_of_memory) throw std::bad_alloc();
  if (errors_.failed) fail(ErrorCode::internal, "asmjit refused: %s", errors_.message.data());
  const auto bytes = compat::bytes(code_);
  return {bytes.begin(), bytes.end()};
}

}  // namespace bagjit::codegen
