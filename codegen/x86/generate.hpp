// The layer that compiles a key and its formula for AVX2 or AVX-512: emit/ has the vocabulary, and
// kernels/ the loops. It uses only kernel/ and asmjit, and no asmjit type passes through this door.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernel/formula.hpp"
#include "kernel/tuning.hpp"

namespace bagjit::codegen {

struct Code {
  std::vector<std::uint8_t> bytes;  // position-independent, with the entry first
  std::string listing;
  int tile_columns = 0;
};

Code generate(const KernelKey& key, const Formula& formula, const Tuning& tuning,
              bool with_listing);

// The best instruction set that the processor and the operating system both offer.
Isa host_isa();

}  // namespace bagjit::codegen
