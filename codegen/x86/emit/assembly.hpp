// A list of instructions, checked as they are added.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "x86/emit/asmjit_compat.hpp"

namespace bagjit::codegen {

using Instruction = std::uint32_t;

class Assembly {
 public:
  // A rehearsal encodes nothing. It shows how many registers a plan needs.
  enum class Mode { rehearse, encode, encode_and_list };

  explicit Assembly(Mode mode);

  template <class... Operands>
  void op(Instruction instruction, const Operands&... operands) {
    if (mode_ != Mode::rehearse) emit(instruction, {operand(operands)...});
  }
  // The next instruction writes only the lanes of `mask`, and keeps or zeroes the others.
  Assembly& where(const KReg& mask);
  Assembly& zeroing();

  Label label();
  void bind(const Label& label);
  // Padding that is jumped over costs nothing, so such a loop starts on a cache line.
  void bind_loop(const Label& label, bool jumped_into = false);

  // Throws if any instruction was refused.
  std::vector<std::uint8_t> finish();
  [[nodiscard]] std::string listing() const { return logger_.data(); }

 private:
  static Operand operand(const Operand& given) { return given; }
  static Operand operand(std::int64_t number) { return Imm(number); }
  void emit(Instruction instruction, std::initializer_list<Operand> operands);

  Mode mode_;
  compat::FirstError errors_;
  asmjit::StringLogger logger_;
  asmjit::CodeHolder code_;
  x86::Assembler assembler_;
};

}  // namespace bagjit::codegen
