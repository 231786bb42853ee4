#include "random.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "bagjit/convert.hpp"

namespace bagjit::cli {

Random::Random(std::uint64_t seed, std::string_view stream) : bits_(seed) {
  for (const char letter : stream) {
    bits_ = bench::Random(bits_.next() ^ static_cast<unsigned char>(letter));
  }
}

double Random::fraction() { return static_cast<double>(bits_.next() >> 11U) * 0x1p-53; }

Array Random::floats(Format format, const Shape& shape, const Execution& execution) {
  Array array(format, shape);
  const MutableVector all = array.mutable_vector();
  const std::int64_t element_bytes = row_bytes(format, 1);
  std::vector<float> piece;
  for (std::int64_t done = 0; done < all.size; done += std::ssize(piece)) {
    piece.resize(std::min<std::int64_t>(all.size - done, 8192));
    for (float& value : piece) {
      value = static_cast<float>(static_cast<std::int32_t>(bits_.next() >> 40U)) * 0x1p-23F - 1;
    }
    void* target = static_cast<std::byte*>(all.data) + done * element_bytes;
    convert(piece, {target, format, std::ssize(piece)}, execution);
  }
  return array;
}

// Rank k has a chance proportional to 1/k. A log-uniform draw gives it one proportional to
// ln(1 + 1/k), and rejection corrects the difference.
std::uint64_t Random::zipf_rank(std::uint64_t rows) {
  while (true) {
    const double rank = std::floor(std::pow(static_cast<double>(rows + 1), fraction()));
    if (fraction() * rank * std::log1p(1 / rank) <= std::numbers::ln2) {
      return static_cast<std::uint64_t>(rank);
    }
  }
}

void Random::draw_indices(std::span<std::int64_t> indices, std::int64_t rows,
                          Distribution distribution) {
  // A prime above any row count: multiplying by it scatters the hot ranks over the table.
  constexpr __uint128_t scatter = 11'400'714'819'323'198'549U;
  const auto count = static_cast<std::uint64_t>(rows);
  for (std::int64_t& index : indices) {
    const __uint128_t draw =
        distribution == Distribution::zipf ? zipf_rank(count) * scatter : bits_.next();
    index = static_cast<std::int64_t>(draw % count);
  }
}

}  // namespace bagjit::cli
