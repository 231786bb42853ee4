#include "limit.hpp"

#include <algorithm>
#include <numeric>
#include <type_traits>

namespace peers {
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

// `Steps` is 0 where the count is only known at run time.
template <int Steps, int Hint, class Byte>
void touch(const Rows<Byte> rows, std::span<const std::int32_t> indices, std::size_t distance) {
  const auto each_line = [&](std::int32_t index, const auto& visit) {
    Byte* const row = rows.data + index * rows.stride;
    for (std::int64_t step = 0; step + 1 < (Steps != 0 ? Steps : rows.steps); ++step) {
      visit(row + step * line);
    }
    visit(row + rows.last);
  };
  const auto fetch = [](Byte* byte) { asm volatile("prefetcht%c1 %0" : : "m"(*byte), "i"(Hint)); };
  const auto use = [](volatile Byte* byte) {
    [[maybe_unused]] const char value = *byte;
    if constexpr (!std::is_const_v<Byte>) *byte = value;
  };
  const std::size_t ahead = std::min(distance, indices.size());
  std::size_t i = 0;
  if (ahead > 0) {
    for (const auto index : indices.first(ahead)) each_line(index, fetch);
    for (; i + ahead < indices.size(); ++i) {
      each_line(indices[i + ahead], fetch);
      each_line(indices[i], use);
    }
  }
  for (; i < indices.size(); ++i) each_line(indices[i], use);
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
  touch_unrolled<9>(Rows<Byte>{static_cast<Byte*>(table.data), bytes, steps, bytes - 1}, indices,
                    prefetch);
}

}  // namespace

std::vector<bagjit::Prefetch> prefetch_settings() {
  std::vector<bagjit::Prefetch> settings{{.distance = 0}};
  for (const auto level : {bagjit::CacheLevel::l1, bagjit::CacheLevel::l2}) {
    for (const int distance : {4, 8, 16, 32, 64, 128}) settings.push_back({distance, level});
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

}  // namespace peers
