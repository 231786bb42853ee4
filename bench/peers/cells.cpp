#include "cells.hpp"

#include <algorithm>
#include <array>

#include "split_mix.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;
using Numbers = std::vector<std::int64_t>;

constexpr std::array formats{Format::fp32,     Format::bf16,     Format::fp16,
                             Format::int8,     Format::int4,     Format::int2,
                             Format::int8_tbe, Format::int4_tbe, Format::int2_tbe};

// `count` values in random order, with every choice as frequent as the count allows.
template <class Value>
std::vector<Value> deal(std::vector<Value> choices, int count, Random& random) {
  random.shuffle(std::span(choices));
  std::vector<Value> hand(count);
  for (int i = 0; i < count; ++i) hand[i] = choices[i % choices.size()];
  random.shuffle(std::span(hand));
  return hand;
}

std::int64_t packable(Format format, std::int64_t width) {
  const int per_byte = is_quantized(format) ? 8 / code_bits(format) : 1;
  return (width + per_byte - 1) / per_byte * per_byte;
}

// Halves the batch until one call moves at most 64 MiB in at most 2^18 lookups.
void bound_batch(Cell& cell) {
  const auto bag_bytes = cell.length * bagjit::row_bytes(cell.format, cell.width) +
                         bagjit::row_bytes(cell.output, cell.width);
  while (cell.bags * bag_bytes > 64 * mib || cell.bags * cell.length > (1 << 18)) cell.bags /= 2;
}

std::vector<Cell> grid(std::uint64_t seed, const Numbers& all_widths) {
  using enum Pattern;
  Random random(seed);
  std::vector<Cell> cells;
  for (const Format format : formats) {
    const int count = is_quantized(format) ? 20 : 40;
    const auto widths = deal(all_widths, count, random);
    const auto tables =
        deal(Numbers{256 * kib, 2 * mib, 16 * mib, 128 * mib, gib, 4 * gib}, count, random);
    const auto batches = deal(Numbers{16, 128, 2048, 2048, 8192}, count, random);
    const auto lengths = deal(Numbers{1, 2, 4, 10, 20, 40, 100, 200}, count, random);
    const auto patterns =
        deal<Pattern>({uniform, uniform, uniform, uniform, uniform, zipf, zipf, zipf, zipf, trace},
                      count, random);
    const auto ragged = deal<int>({0, 1}, count, random);
    const auto weighted = deal<int>({0, 0, 1}, count, random);
    const auto threads = deal<int>({1, 1, 2}, count, random);
    for (int i = 0; i < count; ++i) {
      cells.push_back({.format = format,
                       .output = output_for(format),
                       .width = packable(format, widths[i]),
                       .table_bytes = tables[i],
                       .bags = batches[i],
                       .length = lengths[i],
                       .ragged = ragged[i] != 0 && lengths[i] > 1,
                       .pattern = patterns[i],
                       .weighted = weighted[i] != 0,
                       .threads = threads[i]});
      bound_batch(cells.back());
    }
  }
  return cells;
}

// 2,048 bags of 20 on one thread.
std::vector<Cell> product(std::span<const Format> some_formats, const Numbers& tables,
                          const Numbers& widths) {
  std::vector<Cell> cells;
  for (const Format format : some_formats) {
    for (const auto bytes : tables) {
      for (const auto width : widths) {
        cells.push_back(
            {.format = format, .output = output_for(format), .width = width, .table_bytes = bytes});
      }
    }
  }
  return cells;
}

// Where FBGEMM generates no code: bf16 in with fp32 out, and lookups without pooling.
std::vector<Cell> scalar() {
  auto cells = product({{Format::bf16}}, {256 * kib, gib}, {32, 128});
  for (Cell& cell : cells) cell.output = Format::fp32;
  for (Cell cell : product({{Format::fp32}}, {256 * kib, gib}, {32, 128})) {
    cell.pooling = bagjit::Pooling::none;
    cell.length = 1;
    cells.push_back(cell);
  }
  return cells;
}

// Every third cell has sample weights, along each of the four factors.
std::vector<Cell> ragged() {
  constexpr std::array means{0.5, 1.0, 2.0, 5.0, 15.0};
  const auto shapes = product({{Format::fp32, Format::bf16, Format::int8}},
                              {256 * kib, 2 * mib, 16 * mib}, {1, 4, 8, 16, 32, 64});
  std::vector<Cell> cells;
  for (std::size_t shape = 0; shape < shapes.size(); ++shape) {
    for (std::size_t mean = 0; mean < means.size(); ++mean) {
      Cell& cell = cells.emplace_back(shapes[shape]);
      cell.bags = 1024;
      cell.mean_length = means[mean];
      cell.pattern = Pattern::zipf;
      cell.weighted = (shape / 18 + shape / 6 + shape + mean) % 3 == 0;
    }
  }
  return cells;
}

std::vector<Cell> unnumbered(const std::string& suite, std::uint64_t seed) {
  if (suite == "grid") {
    return grid(2 * seed + 1, {4, 8, 13, 16, 24, 32, 50, 64, 96, 128, 200, 256, 333, 512, 1024});
  }
  if (suite == "confirm") {
    return grid(2 * seed + 2, {5, 12, 20, 27, 40, 48, 72, 80, 112, 160, 192, 255, 384, 768, 1000});
  }
  if (suite == "scalar") return scalar();
  if (suite == "ragged") return ragged();
  if (suite == "scaling") {
    return product({{Format::fp32, Format::bf16, Format::int4}}, {16 * mib, gib}, {32, 128});
  }
  return product(std::span(formats).first(6), {256 * kib, 16 * mib, gib}, {32, 64, 128, 256});
}

}  // namespace

const char* name(Pattern pattern) {
  return std::array{"uniform", "zipf", "trace"}[static_cast<int>(pattern)];
}

bool is_quantized(Format format) { return format >= Format::int8; }

Format output_for(Format format) { return is_quantized(format) ? Format::fp32 : format; }

int code_bits(Format format) {
  return 8 >> (static_cast<int>(format) - static_cast<int>(Format::int8)) % 3;
}

std::vector<Cell> cells_of(const std::string& suite, std::uint64_t seed) {
  auto cells = unnumbered(suite, seed);
  for (int id = 0; Cell & cell : cells) cell.id = id++;
  return cells;
}

}  // namespace bench::peers
