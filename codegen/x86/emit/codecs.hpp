// Row codecs: one for each storage format, serving tables, outputs, gradients and state alike.
#pragma once

#include <optional>

#include "kernel/layout.hpp"
#include "x86/emit/emitter.hpp"

namespace bagjit::codegen {

// What is known about a value that is stored.
enum class Narrowing {
  nearest,
  nearest_short_nans,  // any NaN has its low 16 bits clear, so rounding cannot carry out of it
  high_half,           // already rounded
};

// Moves one vector of a row, whose first column is at `at`. A quantized format moves its bare
// codes, as floats, except that FP8 loads its values over Fp8::unit.
struct Codec {
  void (*load)(Emitter& e, const Vec& target, const Mem& at, int count);
  void (*store)(Emitter& e, const Mem& at, const Vec& value, int count, Narrowing narrowing);
  // Two whole vectors as their even and their odd columns, for formats where that is cheaper.
  void (*load_pair)(Emitter& e, const Vec& even, const Vec& odd, const Mem& at) = nullptr;
  void (*store_pair)(Emitter& e, const Mem& at, const Vec& even, const Vec& odd,
                     Narrowing narrowing) = nullptr;
  void (*load_broadcast)(Emitter& e, const Vec& target, const Mem& at) = nullptr;
  // One whole vector, for formats where that is cheaper if AVX-512 may mix up its columns.
  void (*load_mixed)(Emitter& e, const Vec& target, const Mem& at) = nullptr;
  int (*mixed_column)(int lane) = nullptr;
};

const Codec& codec(Format format);

// The values of a row, from the tile that a kernel is working on.
struct RowAddress {
  Format format;
  Gp row;
  // The tile's first column, for a kernel that loops over tiles: in bytes where codes are smaller
  // than one.
  std::optional<Gp> tile{};

  [[nodiscard]] Mem at(int column) const;
};

// One number of a float format, in every lane.
void load_broadcast(Emitter& e, Format format, const Vec& target, const Mem& at);

}  // namespace bagjit::codegen
