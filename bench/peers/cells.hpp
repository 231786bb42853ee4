// The forward workloads. They were fixed before the kernels were tuned: do not change them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bagjit/lookups.hpp"
#include "bagjit/views.hpp"

namespace bench::peers {

inline constexpr std::int64_t kib = 1024;
inline constexpr std::int64_t mib = 1024 * kib;
inline constexpr std::int64_t gib = 1024 * mib;

enum class Pattern { uniform, zipf, trace };

const char* name(Pattern pattern);

struct Cell {
  int id = 0;  // its position in its suite
  bagjit::Format format = bagjit::Format::bf16;
  bagjit::Format output = bagjit::Format::bf16;
  std::int64_t width = 128;
  std::int64_t table_bytes = gib;  // a trace sets this and the bags itself
  std::int64_t bags = 2048;
  std::int64_t length = 20;
  bool ragged = false;  // lengths from 1 to 2 * length - 1
  Pattern pattern = Pattern::uniform;
  bool weighted = false;
  int threads = 1;
  bagjit::Pooling pooling = bagjit::Pooling::sum;
  double mean_length = 0;  // if not 0, lengths are geometric with this mean, and `length` is unused
};

bool is_quantized(bagjit::Format format);

// The output for which FBGEMM generates code.
bagjit::Format output_for(bagjit::Format format);

// The bits of one code of a quantized format.
int code_bits(bagjit::Format format);

// The cells of "basic", "grid", "confirm", "scalar", "scaling" or "ragged". A seed other than 0
// draws other cells for "grid" and "confirm".
std::vector<Cell> cells_of(const std::string& suite, std::uint64_t seed = 0);

}  // namespace bench::peers
