#include "limit.hpp"

#include <xmmintrin.h>

#include <numeric>
#include <type_traits>

namespace bench::peers {
namespace {

constexpr std::int64_t line = 64;

// A row's lines are reached at 0, 64, ... and at `last`: a fixed count, so no branch is missed.
template <class Byte>
struct Rows {
  Byte* data;
  std::int64_t stride;
  std::int64_t steps;
  std::int64_t last;
};

// Visits the lines of two rows, given by their offsets, in pairs.
// `Steps` is 0 where the count is only known at run time.
template <int Steps, class Byte, class Visit>
[[gnu::always_inline]] inline void each_line(const Rows<Byte>& rows, std::int64_t now,
                                             std::int64_t later, const Visit& visit) {
  const auto line_of = [&](std::int64_t offset) { return rows.data + (offset & -line); };
  Byte* const first_now = line_of(now);
  Byte* const first_later = line_of(later);
  const std::int64_t steps = Steps != 0 ? Steps : rows.steps;
  // One instruction for each line. A loop would teach the stride prefetcher to run past the row.
#pragma GCC unroll 64
  for (std::int64_t step = 0; step < 64; ++step) {
    if (step + 1 >= steps) break;
    visit(first_now + step * line, first_later + step * line);
  }
  for (std::int64_t step = 64; step + 1 < steps; ++step)
    visit(first_now + step * line, first_later + step * line);
  visit(line_of(now + rows.last), line_of(later + rows.last));
}

template <int Steps, int Hint, class Byte>
[[gnu::flatten]] void touch(const Rows<Byte> rows, std::span<const std::int32_t> indices,
                            std::size_t distance) {
  const auto row = [&](std::size_t i) { return indices[i] * rows.stride; };
  const auto fetch = [](Byte* byte) { asm volatile("prefetcht%c1 %0" : : "m"(*byte), "i"(Hint)); };
  // Vector loads, because a core can keep more of them waiting for memory than integer loads.
  __m128 seen = _mm_setzero_ps();
  const auto use = [&](Byte* byte) {
    const __m128 value = _mm_load_ps(reinterpret_cast<const float*>(byte));
    seen = _mm_or_ps(seen, value);
    if constexpr (!std::is_const_v<Byte>) {
      *reinterpret_cast<volatile __m128*>(byte) = value;
    }
  };
  std::size_t i = 0;
  for (; distance > 0 && i + distance < indices.size(); ++i) {
    each_line<Steps>(rows, row(i), row(i + distance), [&](Byte* now, Byte* later) {
      fetch(later);
      use(now);
    });
  }
  for (; i < indices.size(); ++i) {
    each_line<Steps>(rows, row(i), row(i), [&](Byte* now, Byte* /*later*/) { use(now); });
  }
  asm volatile("" : : "x"(seen));
}

template <int Steps, class Byte>
void touch_unrolled(const Rows<Byte>& rows, std::span<const std::int32_t> indices,
                    const bagjit::Prefetch& prefetch) {
  if constexpr (Steps > 0) {
    if (rows.steps != Steps) return touch_unrolled<Steps - 1>(rows, indices, prefetch);
  }
  if (prefetch.level == bagjit::CacheLevel::l1) {
    touch<Steps, 0>(rows, indices, prefetch.distance);
  } else {
    touch<Steps, 1>(rows, indices, prefetch.distance);
  }
}

template <class Byte, class Void>
void touch_table(const bagjit::BasicMatrix<Void>& table, std::span<const std::int32_t> indices,
                 const bagjit::Prefetch& prefetch) {
  const auto bytes = bagjit::row_bytes(table.format, table.width);
  // Tables start on a line, so this is the furthest into a line that a row can start.
  const auto worst_start = line - std::gcd(bytes, line);
  const auto steps = (worst_start + bytes + line - 1) / line;
  touch_unrolled<5>(Rows<Byte>{static_cast<Byte*>(table.data), bytes, steps, bytes - 1}, indices,
                    prefetch);
}

}  // namespace

std::vector<bagjit::Prefetch> prefetch_settings() {
  std::vector<bagjit::Prefetch> settings{{.distance = 0}};
  for (const auto level : {bagjit::CacheLevel::l1, bagjit::CacheLevel::l2}) {
    for (const int distance : {4, 8, 16, 32, 64, 128, 256}) settings.push_back({distance, level});
  }
  return settings;
}

std::string name(const bagjit::Prefetch& prefetch) {
  if (prefetch.distance == 0) return "off";
  return (prefetch.level == bagjit::CacheLevel::l1 ? "l1:" : "l2:") +
         std::to_string(prefetch.distance);
}

void read_rows(const bagjit::Matrix& table, std::span<const std::int32_t> indices,
               const bagjit::Prefetch& prefetch) {
  touch_table<const char>(table, indices, prefetch);
}

void rewrite_rows(const bagjit::MutableMatrix& table, std::span<const std::int32_t> indices,
                  const bagjit::Prefetch& prefetch) {
  touch_table<char>(table, indices, prefetch);
}

}  // namespace bench::peers
