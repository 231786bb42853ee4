#include "kernels/audit.hpp"

#include <Zydis/Zydis.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>

#include "kernel/args.hpp"
#include "support/check.hpp"

namespace bagjit::test {
namespace {

using Instruction = ZydisDisassembledInstruction;
using Operand = ZydisDecodedOperand;

// What a general register may hold, with a bit for each possibility over all paths to an
// instruction. Arithmetic on two kinds gives the later one: an output plus a number is an output.
enum Kind : std::uint8_t { number = 1, loaded = 2, output = 4, input = 8, arguments = 16 };
using Kinds = unsigned;
using Registers = std::array<Kinds, 16>;

Kinds combine(Kinds a, Kinds b) {
  const Kinds lowest = std::max(a & -a, b & -b);
  return (a | b) & ~(lowest - 1);
}

std::optional<int> general(ZydisRegister name) {
  const ZydisRegister whole = ZydisRegisterGetLargestEnclosing(ZYDIS_MACHINE_MODE_LONG_64, name);
  if (ZydisRegisterGetClass(whole) != ZYDIS_REGCLASS_GPR64) return {};
  return ZydisRegisterGetId(whole);
}

Kinds kinds_of(const Registers& registers, ZydisRegister name) {
  return general(name) ? registers[*general(name)] : Kinds{number};
}

Kinds address_kinds(const Registers& registers, const Operand& operand) {
  return combine(kinds_of(registers, operand.mem.base), kinds_of(registers, operand.mem.index));
}

std::span<const Operand> operands(const Instruction& i) {
  return {i.operands, i.info.operand_count};
}
bool is(const Instruction& i, ZydisMnemonic mnemonic) { return i.info.mnemonic == mnemonic; }
bool is_memory(const Operand& operand) { return operand.type == ZYDIS_OPERAND_TYPE_MEMORY; }
bool is_register(const Operand& operand) { return operand.type == ZYDIS_OPERAND_TYPE_REGISTER; }

bool uses_class(const Instruction& i, ZydisRegisterClass kind) {
  return std::ranges::any_of(operands(i), [&](const Operand& operand) {
    return is_register(operand) && ZydisRegisterGetClass(operand.reg.value) == kind;
  });
}

bool is_callee_saved(const Operand& operand) {
  const int id = is_register(operand) ? general(operand.reg.value).value_or(0) : 0;
  return id == 3 || id == 5 || id >= 12;
}

bool is_pointer_field(std::size_t offset) {
  std::vector fields{offsetof(KernelArgs, offsets),     offsetof(KernelArgs, indices),
                     offsetof(KernelArgs, source),      offsetof(KernelArgs, row_map),
                     offsetof(KernelArgs, weights),     offsetof(KernelArgs, divisors),
                     offsetof(KernelArgs, winner_rows), offsetof(KernelArgs, winner_keys),
                     offsetof(KernelArgs, winners),     offsetof(KernelArgs, output),
                     offsetof(KernelArgs, hands)};
  for (int stream = 0; stream < max_streams; ++stream) {
    fields.push_back(stream_pointer(stream));
    fields.push_back(stream_pointer(stream) + offsetof(StreamArgs, rows));
  }
  return std::ranges::count(fields, offset) > 0;
}

class Auditor {
 public:
  Auditor(Isa isa, const std::vector<std::size_t>& outputs) : isa_(isa), outputs_(outputs) {}

  Audit run(std::span<const std::uint8_t> code) {
    decode(code);
    if (result_.faults.empty()) follow_every_path();
    for (std::size_t at = 0; at < code_.size(); ++at) {
      if (is(code_[at], ZYDIS_MNEMONIC_NOP)) continue;
      check_encoding(code_[at]);
      if (before_[at] && !check_frame(at)) check_operands(code_[at], *before_[at]);
    }
    return result_;
  }

 private:
  void fault(const Instruction& i, const char* rule) {
    result_.faults.push_back(text(rule, ": ", i.text, " at byte ", i.runtime_address));
  }

  void decode(std::span<const std::uint8_t> code) {
    for (std::size_t offset = 0; offset < code.size(); offset += code_.back().info.length) {
      Instruction i;
      if (!ZYAN_SUCCESS(ZydisDisassembleIntel(ZYDIS_MACHINE_MODE_LONG_64, offset, &code[offset],
                                              code.size() - offset, &i))) {
        result_.faults.push_back(text("no instruction at byte ", offset));
        break;
      }
      at_offset_[offset] = code_.size();
      code_.push_back(i);
    }
    before_.resize(code_.size());
  }

  [[nodiscard]] Kinds value_read(const Registers& registers, const Operand& operand) const {
    if (is_register(operand)) return kinds_of(registers, operand.reg.value);
    if (!is_memory(operand)) return number;
    const Kinds address = address_kinds(registers, operand);
    if (operand.mem.type == ZYDIS_MEMOP_TYPE_AGEN) return address;
    if (address != arguments) return operand.size == 64 ? loaded : number;
    const auto field = static_cast<std::size_t>(operand.mem.disp.value);
    if (field == offsetof(KernelArgs, tables)) return arguments;
    if (std::ranges::count(outputs_, field) > 0) return output;
    return is_pointer_field(field) ? input : number;
  }

  [[nodiscard]] Registers after(const Instruction& i, Registers registers) const {
    Kinds value = number;
    for (const Operand& operand : operands(i)) {
      if (is_memory(operand) || (operand.actions & ZYDIS_OPERAND_ACTION_MASK_READ) != 0) {
        value = combine(value, value_read(registers, operand));
      }
    }
    for (const Operand& operand : operands(i)) {
      if (!is_register(operand) || !general(operand.reg.value)) continue;
      Kinds& target = registers[*general(operand.reg.value)];
      const Kinds written = operand.size == 64 ? value : Kinds{number};
      if ((operand.actions & ZYDIS_OPERAND_ACTION_WRITE) != 0) target = written;
      if ((operand.actions & ZYDIS_OPERAND_ACTION_CONDWRITE) != 0) target |= written;
    }
    return registers;
  }

  void reach(const Instruction& from, std::uint64_t offset, Registers registers) {
    const auto found = at_offset_.find(offset);
    if (found == at_offset_.end()) return fault(from, "control leaves the kernel");
    std::optional<Registers>& known = before_[found->second];
    for (std::size_t r = 0; known && r < registers.size(); ++r) registers[r] |= (*known)[r];
    if (known == registers) return;
    known = registers;
    pending_.push_back(found->second);
  }

  void follow_every_path() {
    Registers entry;
    entry.fill(number);
    entry[*general(ZYDIS_REGISTER_RDI)] = arguments;
    reach(code_.at(0), 0, entry);
    while (!pending_.empty()) {
      const Instruction& i = code_[pending_.back()];
      const Registers registers = after(i, *before_[pending_.back()]);
      pending_.pop_back();
      const ZydisInstructionCategory category = i.info.meta.category;
      const std::uint64_t next = i.runtime_address + i.info.length;
      if (category == ZYDIS_CATEGORY_COND_BR || category == ZYDIS_CATEGORY_UNCOND_BR) {
        const bool direct = i.operands[0].type == ZYDIS_OPERAND_TYPE_IMMEDIATE;
        reach(i, direct ? next + i.operands[0].imm.value.s : UINT64_MAX, registers);
      }
      if (category != ZYDIS_CATEGORY_UNCOND_BR && category != ZYDIS_CATEGORY_RET) {
        reach(i, next, registers);
      }
    }
  }

  void check_encoding(const Instruction& i) {
    const bool evex = i.info.encoding == ZYDIS_INSTRUCTION_ENCODING_EVEX;
    if (isa_ == Isa::avx2 && (evex || uses_class(i, ZYDIS_REGCLASS_MASK))) {
      fault(i, "AVX-512 in AVX2 code");
    }
    if (i.info.encoding == ZYDIS_INSTRUCTION_ENCODING_LEGACY && uses_class(i, ZYDIS_REGCLASS_XMM)) {
      fault(i, "legacy SSE");
    }
    if (is(i, ZYDIS_MNEMONIC_LDMXCSR) || is(i, ZYDIS_MNEMONIC_VLDMXCSR)) fault(i, "sets MXCSR");
  }

  // The stack serves only to push callee-saved registers on entry, and to pop them on the way out.
  // Returns whether the instruction is one of those.
  bool check_frame(std::size_t at) {
    const Instruction& i = code_[at];
    const auto previous_is = [&](ZydisMnemonic mnemonic) {
      return at > 0 && is(code_[at - 1], mnemonic);
    };
    const bool pops = is(i, ZYDIS_MNEMONIC_POP);
    if (is(i, ZYDIS_MNEMONIC_PUSH)) {
      const bool on_entry =
          (at == 1 && previous_is(ZYDIS_MNEMONIC_ENDBR64)) || previous_is(ZYDIS_MNEMONIC_PUSH);
      if (!on_entry || !is_callee_saved(i.operands[0])) fault(i, "a stack operand");
      return true;
    }
    if (!pops && !is(i, ZYDIS_MNEMONIC_RET)) return false;
    if (!previous_is(ZYDIS_MNEMONIC_POP) && !previous_is(ZYDIS_MNEMONIC_VZEROUPPER)) {
      fault(i, "an exit without vzeroupper");
    }
    return true;
  }

  void check_operands(const Instruction& i, const Registers& registers) {
    for (const Operand& operand : operands(i)) {
      const ZydisRegister name = is_memory(operand)     ? operand.mem.base
                                 : is_register(operand) ? operand.reg.value
                                                        : ZYDIS_REGISTER_NONE;
      if (general(name) == general(ZYDIS_REGISTER_RSP)) return fault(i, "a stack operand");
      if (!is_memory(operand)) continue;
      const Kinds address = address_kinds(registers, operand);
      const bool accesses = operand.mem.type != ZYDIS_MEMOP_TYPE_AGEN;
      if (name == ZYDIS_REGISTER_RIP || (accesses && (address & number) != 0)) {
        fault(i, "a pool operand");
      } else if ((operand.actions & ZYDIS_OPERAND_ACTION_MASK_WRITE) != 0) {
        ++result_.stores;
        if (address != output) fault(i, "a store to no declared output");
      }
    }
  }

  Isa isa_;
  std::vector<std::size_t> outputs_;
  std::vector<Instruction> code_;
  std::map<std::uint64_t, std::size_t> at_offset_;
  std::vector<std::optional<Registers>> before_;
  std::vector<std::size_t> pending_;
  Audit result_;
};

}  // namespace

Audit audit(std::span<const std::uint8_t> code, Isa isa, const std::vector<std::size_t>& outputs) {
  return Auditor(isa, outputs).run(code);
}

std::size_t stream_pointer(int stream) {
  static_assert(offsetof(StreamArgs, data) == 0);
  return offsetof(KernelArgs, streams) + stream * sizeof(StreamArgs);
}

}  // namespace bagjit::test
