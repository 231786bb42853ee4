// Stochastic rounding, with random bits that are a hash of the row times a multiplier for each
// column.
#pragma once

#include "kernel/formula.hpp"

namespace bagjit {

// The functions below have more constants than AVX2 has registers to spare, so they read them as
// scalars: one load each, where building a constant takes four instructions.
void set_stochastic_constants(KernelArgs& args);

// 32 bits for each column, of which the high 16 are well mixed. The row is that of stream 0.
Value random_bits(Formula& f, Value row_offset, Value key);

// Rounds away from zero with a probability equal to the fraction that the format would drop.
void store_stochastically(Formula& f, int stream, Format format, Value value, Value random);

}  // namespace bagjit
