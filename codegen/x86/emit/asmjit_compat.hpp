// The few places where asmjit's versions differ. Everything else uses only what they share.
#pragma once

#include <asmjit/x86.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#if !defined(ASMJIT_LIBRARY_VERSION) || ASMJIT_LIBRARY_VERSION < 0x010900
#error "bagjit needs asmjit 1.9 or later: see docs/install.md"
#endif

// A name before asmjit 1.18, and the same one since.
#if ASMJIT_LIBRARY_VERSION < 0x011200
#define BAGJIT_RENAMED(before, since) before
#else
#define BAGJIT_RENAMED(before, since) since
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

inline constexpr asmjit::Error ok = asmjit::BAGJIT_RENAMED(kErrorOk, Error::kOk);
inline constexpr asmjit::Error no_memory =
    asmjit::BAGJIT_RENAMED(kErrorOutOfMemory, Error::kOutOfMemory);

// Remembers the first error, since asmjit is not built to be thrown through.
struct FirstError : asmjit::ErrorHandler {
  void BAGJIT_RENAMED(handleError, handle_error)(asmjit::Error error, const char* text,
                                                 asmjit::BaseEmitter* /*from*/) override {
    if (failed) return;
    failed = true;
    out_of_memory = error == no_memory;
    std::string_view(text).copy(message.data(), message.size() - 1);
  }
  bool failed = false;
  bool out_of_memory = false;
  std::array<char, 200> message{};
};

// False if asmjit ran out of memory.
inline bool start(asmjit::CodeHolder& code, x86::Assembler& assembler, FirstError& errors,
                  asmjit::Logger* logger) {
  if (code.init(asmjit::Environment::host()) != ok) return false;
  code.BAGJIT_RENAMED(setErrorHandler, set_error_handler)(&errors);
  code.BAGJIT_RENAMED(setLogger, set_logger)(logger);
  if (code.attach(&assembler) != ok) return false;
  assembler.BAGJIT_RENAMED(addDiagnosticOptions,
                           add_diagnostic_options)(asmjit::DiagnosticOptions::kValidateAssembler);
  // Otherwise padding is one-byte nops, and each bag runs those before its loop.
  assembler.BAGJIT_RENAMED(addEncodingOptions,
                           add_encoding_options)(asmjit::EncodingOptions::kOptimizedAlign);
  return true;
}

inline void emit(x86::Assembler& assembler, std::uint32_t id, std::span<const Operand> operands) {
  assembler.BAGJIT_RENAMED(emitOpArray, emit_op_array)(id, operands.data(), operands.size());
}
inline Label new_label(x86::Assembler& assembler) {
  return assembler.BAGJIT_RENAMED(newLabel, new_label)();
}
inline std::span<const std::uint8_t> bytes(asmjit::CodeHolder& code) {
  const asmjit::Section* text = code.BAGJIT_RENAMED(textSection, text_section)();
  return {text->data(), text->BAGJIT_RENAMED(bufferSize, buffer_size)()};
}
inline Mem sized(Mem memory, int bytes) {
  memory.BAGJIT_RENAMED(setSize, set_size)(bytes);
  return memory;
}
inline bool is_memory(const Operand& operand) { return operand.BAGJIT_RENAMED(isMem, is_mem)(); }
inline Mem shifted(const Mem& memory, std::int64_t bytes) {
  return memory.BAGJIT_RENAMED(cloneAdjusted, clone_adjusted)(bytes);
}

using Feature = asmjit::CpuFeatures::X86;
inline bool host_has(Feature::Id feature) {
  return asmjit::CpuInfo::host().features().has(feature);
}
inline bool host_has_avx2() {
  return host_has(Feature::kAVX2) && host_has(Feature::kFMA) && host_has(Feature::kF16C);
}
inline bool host_has_avx512() {
  return host_has(Feature::kAVX512_F) && host_has(Feature::kAVX512_BW) &&
         host_has(Feature::kAVX512_DQ) && host_has(Feature::kAVX512_VL);
}

}  // namespace compat
}  // namespace bagjit::codegen

#undef BAGJIT_RENAMED
