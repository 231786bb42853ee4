#include "requests.hpp"

#include <algorithm>
#include <bit>

#include "dlrm_v2.hpp"
#include "workload.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;

constexpr int dlrm_tables = dlrm_v2::rows.size();
constexpr std::array ragged_means{0.5, 1.0, 2.0, 4.0, 8.0, 15.0};

void add_cells(std::vector<RequestCell>& cells, std::initializer_list<Lengths> kinds) {
  for (const Format format : {Format::fp32, Format::bf16, Format::int8, Format::int4}) {
    for (const std::int64_t width : {16L, 32L, 64L, 128L, mixed_widths}) {
      for (const int tables : {8, 26, 200}) {
        for (const Lengths lengths : kinds) {
          for (const std::int64_t batch : {1, 16, 64, 256}) {
            cells.push_back(
                {static_cast<int>(cells.size()), format, width, tables, lengths, batch});
          }
        }
      }
    }
  }
}

}  // namespace

// Rank k comes with probability about 1/k. Floats' bits are evenly spread over each doubling, so
// uniform bits give that without a logarithm, at a fraction of a lookup's cost.
void draw_skewed(std::int64_t rows, std::span<std::int32_t> indices, Random& random) {
  constexpr auto one = std::bit_cast<std::uint32_t>(1.0F);
  const auto range = std::bit_cast<std::uint32_t>(static_cast<float>(rows + 1)) - one;
  for (auto& index : indices) {
    const auto bits = static_cast<std::uint32_t>(one + random.below(range));
    const auto rank = static_cast<std::uint32_t>(std::bit_cast<float>(bits));
    const std::uint32_t scattered = rank * 2'654'435'761U;
    index = static_cast<std::int32_t>(scattered * rows >> 32);
  }
}

const char* name(Lengths lengths) {
  return std::array{"one-hot", "dlrm", "ragged"}[static_cast<int>(lengths)];
}

std::vector<RequestCell> request_cells() {
  std::vector<RequestCell> cells;
  // A cell's id seeds its inputs, so the order is as fixed as the cells.
  add_cells(cells, {Lengths::one_hot, Lengths::dlrm});
  add_cells(cells, {Lengths::ragged});
  return cells;
}

std::string label(const RequestCell& cell) {
  const auto width = cell.width == mixed_widths ? "mixed" : 'w' + std::to_string(cell.width);
  return bagjit::name(cell.format) + (' ' + width) + ' ' + std::to_string(cell.tables) +
         " tables " + name(cell.lengths) + " b" + std::to_string(cell.batch);
}

std::vector<FeatureShape> shapes_of(const RequestCell& cell) {
  // Either cap keeps the widest fp32 model under 4 GiB.
  const std::int64_t row_cap = cell.tables <= dlrm_tables ? 1'000'000 : 100'000;
  const int step = std::max(1, dlrm_tables / cell.tables);
  std::vector<FeatureShape> shapes(cell.tables);
  for (int table = 0; table < cell.tables; ++table) {
    const int original = table * step % dlrm_tables;
    shapes[table] = {.rows = std::min(dlrm_v2::rows[original], row_cap),
                     .width = cell.width == mixed_widths ? 16 << table % 4 : cell.width};
    if (cell.lengths == Lengths::ragged) {
      shapes[table].mean_length = ragged_means[table % ragged_means.size()];
    } else {
      shapes[table].length = cell.lengths == Lengths::dlrm ? dlrm_v2::bag_lengths[original] : 1;
    }
  }
  return shapes;
}

RequestArrays::RequestArrays(const RequestCell& cell, std::uint64_t seed)
    : offsets(cell.tables * cell.batch + 1),
      shapes_(shapes_of(cell)),
      batch_(cell.batch),
      random_(Random(seed << 16 | cell.id).next()) {
  std::int64_t length = 0;
  double mean_length = 0;
  for (const FeatureShape& shape : shapes_) {
    length += shape.length;
    mean_length += shape.mean_length;
  }
  const bool ragged = cell.lengths == Lengths::ragged;
  indices.resize(ragged ? room_for(static_cast<double>(batch_) * mean_length) : batch_ * length);
  flat_ = {.indices = indices, .bags = bagjit::Bags::offsets(offsets)};
  refresh();
  if (ragged) return;
  for (std::size_t f = 0; f < shapes_.size(); ++f) {
    length = shapes_[f].length;
    by_feature_.push_back({.indices = std::span(&indices[offsets[f * batch_]], batch_ * length),
                           .bags = bagjit::Bags::fixed(batch_, length)});
  }
  fixed_lengths_.by_feature = by_feature_;
}

void RequestArrays::refresh() {
  for (std::size_t f = 0; const FeatureShape& shape : shapes_) {
    const auto own = std::span(offsets).subspan(f++ * batch_, batch_ + 1);
    if (shape.mean_length > 0) {
      draw_offsets(shape.mean_length, std::ssize(indices), own, random_);
    } else {
      for (std::int64_t bag = 1; bag <= batch_; ++bag) {
        own[bag] = static_cast<std::int32_t>(own[0] + bag * shape.length);
      }
    }
    draw_skewed(shape.rows, std::span(indices).subspan(own[0], own.back() - own[0]), random_);
  }
  flat_.indices.size = offsets.back();
}

}  // namespace bench::peers
