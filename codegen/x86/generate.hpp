// The generator's door. No asmjit type passes through it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernel/formula.hpp"

namespace bagjit::codegen {

struct Code {
  std::vector<std::uint8_t> bytes;  // position-independent, with the entry first
  std::string listing;
  int tile_columns = 0;
};

Code generate(const KernelKey& key, const Formula& formula, bool with_listing);

// The best instruction set that the processor and the operating system both offer.
Isa host_isa();

}  // namespace bagjit::codegen
