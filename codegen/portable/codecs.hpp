// Reading and writing rows of every format in plain C++. `Real` is float or double.
#pragma once

#include <cstdint>

#include "bagjit/views.hpp"

namespace bagjit::portable {

// Columns [first, first + count) of a row. Integer formats give their bare codes, and FP8 ones
// their values over Fp8::unit.
template <class Real>
void load(Format format, const void* row, std::int64_t first, int count, Real* values);

// Rounds to nearest, ties to even. Codes must be in range, and start and end on whole bytes.
template <class Real>
void store(Format format, void* row, std::int64_t first, int count, const Real* values);

template <class Real>
Real load_one(Format format, const void* array, std::int64_t position) {
  Real value{};
  load(format, array, position, 1, &value);
  return value;
}

}  // namespace bagjit::portable
