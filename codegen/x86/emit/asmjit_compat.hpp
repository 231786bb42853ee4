// The few places where asmjit's versions differ. Everything else uses only what they share.
#pragma once

#include <asmjit/x86.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#if ASMJIT_LIBRARY_VERSION >= 0x011200
#error "asmjit 1.18 renamed its API; bagjit needs an earlier one, such as Debian's libasmjit-dev"
#endif

namespace bagjit::codegen {

namespace x86 = asmjit::x86;
using asmjit::Imm;
using asmjit::Label;
using asmjit::Operand;
using x86::Gp;
using x86::KReg;
using x86::Mem;
using x86::Vec;
using namespace x86::Inst;  // the kId names

namespace compat {

// Remembers the first error, since asmjit is not built to be thrown through.
struct FirstError : asmjit::ErrorHandler {
  void handleError(asmjit::Error error, const char* text, asmjit::BaseEmitter* /*from*/) override {
    if (failed) return;
    failed = true;
    out_of_memory = error == asmjit::kErrorOutOfMemory;
    std::string_view(text).copy(message.data(), message.size() - 1);
  }
  bool failed = false;
  bool out_of_memory = false;
  std::array<char, 200> message{};
};

// False if asmjit ran out of memory.
inline bool start(asmjit::CodeHolder& code, x86::Assembler& assembler, FirstError& errors,
                  asmjit::Logger* logger) {
  if (code.init(asmjit::Environment::host()) != asmjit::kErrorOk) return false;
  code.setErrorHandler(&errors);
  code.setLogger(logger);
  if (code.attach(&assembler) != asmjit::kErrorOk) return false;
  assembler.addDiagnosticOptions(asmjit::DiagnosticOptions::kValidateAssembler);
  // Otherwise padding is one-byte nops, and each bag runs those before its loop.
  assembler.addEncodingOptions(asmjit::EncodingOptions::kOptimizedAlign);
  return true;
}

inline void emit(x86::Assembler& assembler, std::uint32_t id, std::span<const Operand> operands) {
  assembler.emitOpArray(id, operands.data(), operands.size());
}
inline Label new_label(x86::Assembler& assembler) { return assembler.newLabel(); }
inline std::span<const std::uint8_t> bytes(asmjit::CodeHolder& code) {
  return {code.textSection()->data(), code.textSection()->bufferSize()};
}
inline Mem sized(Mem memory, int bytes) {
  memory.setSize(bytes);
  return memory;
}
inline bool is_memory(const Operand& operand) { return operand.isMem(); }
inline Mem shifted(const Mem& memory, std::int64_t bytes) { return memory.cloneAdjusted(bytes); }

inline bool host_has_avx2() {
  const auto& has = asmjit::CpuInfo::host().features().x86();
  return has.hasAVX2() && has.hasFMA() && has.hasF16C();
}
inline bool host_has_avx512() {
  const auto& has = asmjit::CpuInfo::host().features().x86();
  return has.hasAVX512_F() && has.hasAVX512_BW() && has.hasAVX512_DQ() && has.hasAVX512_VL();
}

}  // namespace compat
}  // namespace bagjit::codegen
