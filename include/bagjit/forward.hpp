// Pooling table rows into bags.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "bagjit/execution.hpp"
#include "bagjit/lookups.hpp"
#include "bagjit/views.hpp"

namespace bagjit {

class IdMap;

// A table to read, in any format. Converts from a matrix.
struct Table {
  Matrix weight{};
  // For a pruned table: the stored row of each original row, or -1 for a row of zeros.
  std::optional<std::span<const std::int32_t>> row_map{};
  float scale = 1;  // multiplies the values of an FP8 table; from 2^-100 to 2^100
  // With either of these, the table's indices and padding_idx are raw ids: see ids.hpp.
  const IdMap* ids = nullptr;
  bool hashed = false;
  bool default_row = false;  // with `ids`: an id without a row reads the last row, and not zeros

  Table() = default;
  template <class Void>
  Table(const BasicMatrix<Void>& weight) : weight(weight) {}
  Table(const Matrix& weight, std::span<const std::int32_t> row_map)
      : weight(weight), row_map(row_map) {}
};

struct ForwardOptions {
  // Optional, dense, of the output's shape: the index that won each element of max pooling (its
  // low 32 bits), or -1 for an empty bag. Backward needs it. Other poolings leave theirs untouched.
  std::span<std::int32_t> winners{};
};

// `output` is [B, width], or [N, width] without pooling, in any float format.
BAGJIT_API Report forward(std::span<const Table> tables, const Lookups& lookups,
                          const MutableMatrix& output, const ForwardOptions& options = {},
                          const Execution& execution = {});

inline Report forward(const Table& table, const Lookups& lookups, const MutableMatrix& output,
                      const ForwardOptions& options = {}, const Execution& execution = {}) {
  return forward({&table, 1}, lookups, output, options, execution);
}

struct RenormOptions {
  double max_norm = 1;
  double norm_type = 2;  // the p of the p-norm: above 0, or infinity
};

// PyTorch's `max_norm`, as a step before forward: scales in place each distinct row that is looked
// up, the padding row included, and whose norm n exceeds max_norm, by max_norm / (n + 1e-7).
BAGJIT_API Report renorm(const MutableMatrix& table, const Lookups& lookups,
                         const RenormOptions& options, const Execution& execution = {});

}  // namespace bagjit
