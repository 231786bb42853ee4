// The layer that says what a kernel is: its key, its arguments, the layouts of rows and the graph
// of a formula. Both back ends and every layer above share these words, and it uses no other layer.
//
// Everything that shapes a kernel's code. Sizes, pointers and rates are arguments instead.
//
// A kernel visits segments: bags, or the rows of a gradient. For each it may gather and reduce
// rows of a source, and then it applies a formula, which reads and writes one row of each stream.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "bagjit/execution.hpp"
#include "kernel/integers.hpp"

namespace bagjit {

inline constexpr int max_streams = 8;

struct PrefetchKey {
  std::uint16_t distance = 0;
  CacheLevel level = CacheLevel::l1;
  bool straddles = false;  // a row may touch one more cache line than its size needs
};

// `sum` adds the biases of quantized rows apart from their codes, and `sum_of_values` does not.
// `dot` reduces along each row instead: it multiplies the row by the segment's row of stream 1, and
// stores that one number at the lookup's place in stream 0. No formula follows it.
enum class Reduce : std::uint8_t { nothing, sum, max, copy, sum_of_values, dot };
inline constexpr int scores_stream = 0;
inline constexpr int queries_stream = 1;

// How lookups fall into segments. The first four shapes are forward's, and pool a run of features.
enum class BagShape : std::uint8_t {
  single,  // one lookup each
  fixed,   // `length` lookups each
  offsets,
  lengths,
  dealt,  // forward: up to 64 bags of one feature, sorted into hands by their lengths
  none,   // not forward: the segments have offsets if the key has a type for them
  lone,   // not forward: segment i is lookup i, and neighbours often gather the same row
};

// What chooses a lookup's weight: its place among all lookups, or in its segment.
enum class Weighting : std::uint8_t { none, by_lookup, by_position };

// What may stand for a row of zeros: a -1 in a pruned table's row map, or an index of -1.
enum class Zeros : std::uint8_t { never, by_row_map, by_index };

struct GatherKey {
  Reduce reduce = Reduce::nothing;
  Format format = Format::fp32;
  Integer indices = Integer::absent;  // absent: lookup i reads row i
  Integer offsets = Integer::absent;  // absent: segments have a fixed length
  BagShape bags = BagShape::none;
  bool padded = false;
  bool skips_bad = false;
  Zeros zeros = Zeros::never;
  bool dense = false;  // the source's stride is the size of a row
  // A max records which index won each column, and a sum takes only the columns that a lookup won.
  bool winners = false;
  // What happens to each row before that, in this order.
  bool clipped = false;
  bool divided = false;
  Weighting weighting = Weighting::none;
  Format weight_format = Format::fp32;
  PrefetchKey prefetch{};

  [[nodiscard]] bool addressed() const { return indices == Integer::address; }
  [[nodiscard]] bool every_lookup_adds() const {
    return !padded && zeros == Zeros::never && !skips_bad;
  }
  [[nodiscard]] bool one_lookup_each() const {
    return bags == BagShape::single || bags == BagShape::lone;
  }
  [[nodiscard]] bool records_winners() const { return winners && reduce == Reduce::max; }
  [[nodiscard]] bool masked() const { return winners && reduce != Reduce::max; }
  [[nodiscard]] bool mapped() const { return zeros == Zeros::by_row_map; }
  [[nodiscard]] bool weighted() const { return weighting != Weighting::none; }
  [[nodiscard]] bool by_position() const { return weighting == Weighting::by_position; }
};

struct StreamKey {
  Format format = Format::fp32;
  Integer rows = Integer::absent;  // absent: segment i uses row i
  bool dense = false;              // its stride is the size of a row, or of its one value
  // Scattered rows by the key's `stream_prefetch`, and others by a fixed number of bytes.
  bool prefetched = false;
};

enum class FormulaKind : std::uint8_t { pool, convert, quantize, train, norm, norm_backward };

inline constexpr int least_unrolled_hands = 4;

struct KernelKey {
  std::int32_t width = 0;
  Isa isa = Isa::portable;
  FormulaKind formula = FormulaKind::pool;
  std::uint8_t variant = 0;  // `variant` and `options` mean what the formula says
  std::uint8_t options = 0;
  GatherKey gather{};
  bool fp64 = false;         // the arithmetic
  bool count_given = false;  // a segment's count of lookups is an argument
  PrefetchKey stream_prefetch{};
  std::array<StreamKey, max_streams> streams{};

  [[nodiscard]] bool takes_features() const { return gather.bags < BagShape::dealt; }
  // Dealt bags that are shorter than this have code of their own, without a loop. Only the
  // shortest lookups repay more of it, since a request's kernels compete for the core's caches.
  [[nodiscard]] int unrolled_hands() const {
    const bool brief =
        gather.format == Format::fp32 && width <= 16 && gather.prefetch.distance == 0;
    return least_unrolled_hands * (brief ? 2 : 1);
  }

  bool operator==(const KernelKey& other) const {
    return std::memcmp(this, &other, sizeof(KernelKey)) == 0;
  }
};
static_assert(std::has_unique_object_representations_v<KernelKey> && sizeof(KernelKey) % 8 == 0);

struct KernelKeyHash {
  std::size_t operator()(const KernelKey& key) const noexcept {
    // Each word has its own multiplier, so that the multiplications do not wait on each other.
    std::uint64_t hash = 0;
    std::uint64_t multiplier = 1;
    for (std::int64_t word = 0; word < std::int64_t{sizeof(KernelKey) / 8}; ++word) {
      multiplier *= 0x9e3779b97f4a7c15;
      const auto product = __uint128_t{read<std::uint64_t>(&key, word)} * multiplier;
      hash += static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
    }
    return hash;
  }
};

}  // namespace bagjit
