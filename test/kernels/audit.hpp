// Reads a kernel's machine code with an independent decoder, and lists the rules that it breaks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "bagjit/execution.hpp"

namespace bagjit::test {

struct Audit {
  std::vector<std::string> faults;  // each with its instruction
  int stores = 0;
};

// `outputs` are the offsets in KernelArgs of the pointers that the kernel may store through.
Audit audit(std::span<const std::uint8_t> code, Isa isa, const std::vector<std::size_t>& outputs);

std::size_t stream_pointer(int stream);

}  // namespace bagjit::test
