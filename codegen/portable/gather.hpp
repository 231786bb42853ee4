// The gather-and-reduce loop in plain C++: the definition of its bits.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernel/args.hpp"
#include "kernel/layout.hpp"
#include "portable/codecs.hpp"

namespace bagjit::portable {

inline constexpr int tile_columns = 128;

// Reduces a segment's lookups, for one tile of columns at a time.
template <class Real>
class Gather {
 public:
  Gather(const KernelKey& key, const KernelArgs& args)
      : key_(key.gather),
        args_(args),
        layout_(layout(key_.format)),
        width_(key.width),
        query_format_(key.streams[queries_stream].format) {}

  // Returns a kernel status.
  std::int64_t run(std::int64_t segment, std::int64_t begin, std::int64_t end, int first,
                   int columns) {
    segment_ = segment;
    first_ = first;
    first_weighted_ = key_.by_position() ? begin : 0;
    columns_ = columns;
    count_ = 0;
    biases_ = 0;
    std::fill_n(totals_.begin(), columns_, Real{0});
    std::fill_n(winners_.begin(), columns_, -1);
    std::int64_t status = kernel_done;
    for (std::int64_t position = begin; position < end; ++position) {
      if (take(position)) continue;
      if (!key_.skips_bad) return kernel_stopped;
      status = kernel_skipped;
    }
    if (layout_.has_header() && key_.reduce == Reduce::sum) {
      for (int c = 0; c < columns_; ++c) totals_[c] += biases_;
    }
    if (layout_.is_fp8()) {
      for (int c = 0; c < columns_; ++c) totals_[c] *= args_.scale;
    }
    if (key_.records_winners()) {
      void* row = advance(args_.winners, segment * args_.winners_stride);
      for (int c = 0; c < columns_; ++c) write(row, first_ + c, winners_[c]);
    }
    return status;
  }

  [[nodiscard]] const Real* totals() const { return totals_.data(); }
  [[nodiscard]] std::int64_t count() const { return count_; }

 private:
  // False at a bad index.
  bool take(std::int64_t position) {
    if (key_.addressed()) {
      reduce(read<const void*>(args_.indices, position), position, 0);
      return true;
    }
    const std::int64_t index = read(key_.indices, args_.indices, position);
    if (key_.padded && index == args_.padding) return true;
    if (index < (key_.zeros == Zeros::by_index ? -1 : 0) || index >= args_.rows) return false;
    const std::int64_t row = key_.mapped() ? read<std::int32_t>(args_.row_map, index) : index;
    if (key_.mapped() && (row < -1 || row >= args_.stored_rows)) return false;
    if (row >= 0) {
      reduce(advance(args_.source, row * args_.stride), position, index);
      return true;
    }
    std::fill_n(row_.begin(), columns_, Real{0});
    if (key_.reduce == Reduce::max) keep_larger(index);
    ++count_;
    return true;
  }

  void reduce(const void* row, std::int64_t position, std::int64_t index) {
    std::array<Real, 2> header{};  // the scale and the bias
    if (layout_.has_header()) {
      load(layout_.header_format(), advance(row, layout_.header_offset(width_)), 0, 2,
           header.data());
    }
    if (key_.reduce == Reduce::dot) return score(row, header[0], header[1]);
    load(key_.format, row, first_, columns_, row_.data());
    if (key_.reduce == Reduce::sum) {
      add(position, header[0], header[1]);
    } else {
      if (layout_.has_header())
        each([&](Real q, int) { return std::fma(q, header[0], header[1]); });
      if (key_.reduce == Reduce::max) keep_larger(index);
      if (key_.reduce == Reduce::sum_of_values) add_values(weight_at(position));
      if (key_.reduce == Reduce::copy) std::copy_n(row_.begin(), columns_, totals_.begin());
    }
    ++count_;
  }

  // The whole row gives the first total.
  void score(const void* row, Real scale, Real bias) {
    using Lanes = std::array<Real, reduction_lanes>;
    const StreamArgs& queries = args_.streams[queries_stream];
    Lanes query{};
    Lanes products{};
    Lanes sums{};
    for (std::int64_t first = 0; first < width_; first += reduction_lanes) {
      const auto count = static_cast<int>(std::min<std::int64_t>(width_ - first, reduction_lanes));
      load(key_.format, row, first, count, row_.data());
      load(query_format_, advance(queries.data, segment_ * queries.stride), first, count,
           query.data());
      for (int l = 0; l < count; ++l) {
        products[l] = std::fma(row_[l], query[l], products[l]);
        sums[l] += query[l];
      }
    }
    for (int half = reduction_lanes / 2; half > 0; half /= 2) {
      for (int l = 0; l < half; ++l) {
        products[l] += products[l + half];
        sums[l] += sums[l + half];
      }
    }
    totals_[0] = layout_.has_header() ? std::fma(products[0], scale, bias * sums[0]) : products[0];
  }

  [[nodiscard]] Real weight_at(std::int64_t position) const {
    if (!key_.weighted()) return 1;
    return load_one<Real>(key_.weight_format, args_.weights, position - first_weighted_);
  }

  void add_values(Real factor) {
    for (int c = 0; c < columns_; ++c) totals_[c] = std::fma(row_[c], factor, totals_[c]);
  }

  void add(std::int64_t position, Real scale, Real bias) {
    prepare_gradient(position);
    Real factor = weight_at(position);
    if (layout_.has_header()) {
      biases_ += key_.weighted() ? bias * factor : bias;
      factor = key_.weighted() ? scale * factor : scale;
    }
    if (key_.weighted() || layout_.has_header()) {
      add_values(factor);
    } else {
      for (int c = 0; c < columns_; ++c) totals_[c] += row_[c];
    }
  }

  void prepare_gradient(std::int64_t position) {
    if (key_.clipped) {
      each([&](Real x, int) { return std::clamp<Real>(x, args_.clip[0], args_.clip[1]); });
    }
    if (key_.divided) {
      each([divisor = read<Real>(args_.divisors, position)](Real x, int) { return x / divisor; });
    }
    if (key_.masked()) {
      each([&](Real x, int c) {
        const auto winner = read<std::int32_t>(args_.winner_rows[position], first_ + c);
        return winner == args_.winner_keys[position] ? x : 0;
      });
    }
  }

  // Ties keep the earlier value, and so does the first NaN.
  void keep_larger(std::int64_t index) {
    for (int c = 0; c < columns_; ++c) {
      if (count_ > 0 && (row_[c] <= totals_[c] || std::isnan(totals_[c]))) continue;
      totals_[c] = row_[c];
      winners_[c] = static_cast<std::int32_t>(index);
    }
  }

  template <class Change>
  void each(Change change) {
    for (int c = 0; c < columns_; ++c) row_[c] = change(row_[c], c);
  }

  const GatherKey& key_;
  const KernelArgs& args_;
  const Layout& layout_;
  std::int64_t width_;
  Format query_format_;
  std::int64_t segment_ = 0;
  int first_ = 0;
  int columns_ = 0;
  std::int64_t first_weighted_ = 0;  // the lookup that takes the first weight
  std::int64_t count_ = 0;
  Real biases_ = 0;
  std::array<Real, tile_columns> row_{};
  std::array<Real, tile_columns> totals_{};
  std::array<std::int32_t, tile_columns> winners_{};
};

}  // namespace bagjit::portable
