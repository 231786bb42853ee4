#include "kernels/checking_caller.hpp"

#include <xmmintrin.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "runtime/code_memory.hpp"

namespace bagjit::test {

struct Snapshot {
  std::array<std::uint64_t, 6> callee_saved;
  std::uint64_t flags;
  std::array<std::uint64_t, 32> upper_halves;  // of ymm0 to ymm15
};

// Loads the callee-saved registers from the snapshot, dirties the vectors, calls, and fills it in.
extern "C" std::int64_t call_with_snapshot(const KernelArgs*, KernelEntry, Snapshot*);
asm(R"(
  .pushsection .text
call_with_snapshot:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  push %rdx
  .irp name, rbx, rbp, r12, r13, r14, r15
  mov (%rdx), %\name
  add $8, %rdx
  .endr
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  vpcmpeqd %ymm\n, %ymm\n, %ymm\n
  .endr
  call *%rsi
  pop %rdx
  .irp name, rbx, rbp, r12, r13, r14, r15
  mov %\name, (%rdx)
  add $8, %rdx
  .endr
  pushfq
  popq (%rdx)
  cld
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
  vextracti128 $1, %ymm\n, 8 + 16 * \n(%rdx)
  .endr
  vzeroupper
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  ret
  .popsection
)");

namespace {

std::array<std::atomic<std::int64_t>, 3> exits;

std::int64_t enter_kernel(const KernelArgs* args, KernelEntry entry) {
  const CheckedCall call = call_checked(args, entry);
  if (!call.faults.empty()) {
    std::fprintf(stderr, "a kernel broke the calling convention: %s\n", call.faults.c_str());
    std::abort();
  }
  ++exits.at(call.status);
  return call.status;
}

// Code that passes the address of what follows it to enter_kernel.
std::vector<std::uint8_t> detour() {
  constexpr std::uint8_t size = 64;
  std::vector<std::uint8_t> code{0x48, 0x8d, 0x35, size - 7, 0, 0, 0,           // lea rsi, [kernel]
                                 0x48, 0xb8, 0,    0,        0, 0, 0, 0, 0, 0,  // mov rax, target
                                 0xff, 0xe0};                                   // jmp rax
  const auto target = &enter_kernel;
  std::memcpy(&code[9], &target, sizeof target);
  code.resize(size);
  return code;
}

}  // namespace

CheckedCall call_checked(const KernelArgs* args, KernelEntry entry) {
  constexpr std::array names{"rbx", "rbp", "r12", "r13", "r14", "r15"};
  constexpr std::uint64_t sentinel = 0x5a5a'1234'5678'0000;
  constexpr unsigned mxcsr_status_bits = 0x3f;
  constexpr std::uint64_t direction_flag = 0x400;
  Snapshot snapshot{};
  for (std::size_t r = 0; r < names.size(); ++r) snapshot.callee_saved[r] = sentinel + r;
  const unsigned mode = _mm_getcsr();
  CheckedCall call{call_with_snapshot(args, entry, &snapshot), ""};
  if (((_mm_getcsr() ^ mode) & ~mxcsr_status_bits) != 0) call.faults += "MXCSR changed; ";
  _mm_setcsr(mode);
  for (std::size_t r = 0; r < names.size(); ++r) {
    if (snapshot.callee_saved[r] != sentinel + r)
      call.faults += std::string(names[r]) + " changed; ";
  }
  if ((snapshot.flags & direction_flag) != 0) call.faults += "the direction flag is set; ";
  if (snapshot.upper_halves != Snapshot{}.upper_halves) call.faults += "no vzeroupper; ";
  return call;
}

std::array<std::int64_t, 3> checked_exits() { return {exits[0], exits[1], exits[2]}; }

// The linker sends the library's calls of CodeMemory::load to the second of these.
int real_load(CodeMemory*, std::span<const std::uint8_t>) asm("__real_" BAGJIT_TEST_LOAD_SYMBOL);
int wrapped_load(CodeMemory*, std::span<const std::uint8_t>) asm("__wrap_" BAGJIT_TEST_LOAD_SYMBOL);

int wrapped_load(CodeMemory* memory, std::span<const std::uint8_t> kernel) {
  std::vector<std::uint8_t> code = detour();
  code.insert(code.end(), kernel.begin(), kernel.end());
  return real_load(memory, code);
}

}  // namespace bagjit::test
