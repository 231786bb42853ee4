// The lookups of a call other than forward, checked and cut into features. Any bag's start can be
// read from them directly. Shared bags are written out for each sample, so that every sum over them
// has the order and the bits of the repeated batch.
#pragma once

#include <span>

#include "batch/input.hpp"
#include "plan/call.hpp"

namespace bagjit {

// One feature's part of a call.
struct Slice : CheckedFeature {
  std::int64_t column = 0;  // where it starts in the output
  BagRange range;
  std::int64_t own_stride = -1;  // in elements, if it is a dense block of the output's one row

  // Its part of a matrix of the output's shape, which has one row for each of its bags.
  [[nodiscard]] Rows part_of(Rows whole, std::int64_t width) const {
    whole.data = whole.at(0, column);
    whole.rows = range.bags();
    whole.width = width;
    whole.row_bytes = layout(whole.format).bytes(width);
    if (own_stride >= 0) whole.stride = whole.row_bytes;
    return whole;
  }
};

class CheckedLookups {
 public:
  // `owner` starts the names in errors, and may be empty. They are flat. `samples` is -1, or how
  // many share the bags of a lone feature that may have no choices.
  CheckedLookups(Call& call, const Lookups& lookups, std::span<const TableShape> tables,
                 const Name& owner = {""}, std::int64_t samples = -1);

  [[nodiscard]] const Lookups& given() const { return lookups_; }
  // Those that the slices refer to: the given ones, unless bags are shared.
  [[nodiscard]] const Indices& indices() const { return input_.indices(); }
  // If bags are shared: where each sample's bag starts in the given indices.
  [[nodiscard]] std::span<const std::int32_t> origins() const { return origins_; }
  [[nodiscard]] bool shared() const { return skipped_ >= 0; }
  [[nodiscard]] std::span<const Slice> slices() const { return slices_; }
  [[nodiscard]] std::int64_t output_rows() const { return batch_; }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  // One for each lookup, however they were given.
  [[nodiscard]] const Vector& weights() const { return weights_; }
  // The indices, the bags, the sample weights and the choices.
  [[nodiscard]] std::array<Rows, 4> arrays() const;
  [[nodiscard]] Name name(const char* field) const { return owner_.field(field); }

  // Never as lengths.
  [[nodiscard]] const Bags& bags() const { return input_.bags(); }
  // Where a bag starts, as given: it may be wrong.
  [[nodiscard]] std::int64_t start(std::int64_t bag) const { return input_.start(bag); }

  // Calls take(range) on at most `pieces` ranges of about equal work, which cover `whole`.
  template <class Take>
  void split(const BagRange& whole, std::int64_t pieces, Take take) const {
    input_.split(whole, pieces, take);
  }

  // Throws at the first bad offset, or bad index that may not be skipped. Returns the skipped.
  [[nodiscard]] std::int64_t scan() const;
  // From the statuses of the kernels that ran, or'ed together.
  [[nodiscard]] Report conclude(std::int64_t status) const;

 private:
  Input read_input(Call& call);
  void spread_weights(Call& call);
  void repeat_bags(Call& call);

  const Lookups& lookups_;
  std::span<const TableShape> tables_;
  Name owner_;
  Input input_;
  List<Slice> slices_;
  Vector weights_;
  std::int64_t batch_ = 0;
  std::int64_t width_ = 0;
  std::span<std::int32_t> origins_;
  std::int64_t skipped_ = -1;  // of the given indices, if bags are shared
};

}  // namespace bagjit
