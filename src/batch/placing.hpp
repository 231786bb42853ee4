// Where each bag of a request is pooled, and which rows are then copies of it.
#pragma once

#include "batch/checked_request.hpp"
#include "batch/row_copy.hpp"

namespace bagjit {

// No kernel reads the lookups of a table without columns, so a scan must check them.
inline constexpr std::int64_t unread_lookups = kernel_skipped;

// What a request writes.
struct Results {
  const Rows& output;
  void* winners = nullptr;  // dense, and of the output's shape
  Arena* arena = nullptr;   // needed only where samples choose among bags
};

// Cuts the bags that must be pooled into at most cut(their piece) parts, and calls pool(settled
// piece) on each. After the pieces that it reads, it calls copy(RowCopy) for each set of rows that
// share them. Returns `unread_lookups` if it left a feature out.
template <class Cut, class Pool, class Copy>
std::int64_t place_all(const ForwardPlan& plan, const CheckedRequest& request,
                       const Results& results, Cut cut, Pool pool, Copy copy) {
  const Rows& output = results.output;
  std::int64_t status = kernel_done;
  std::int64_t column = 0;
  request.for_each_feature([&](const Piece& whole, const Input& input) {
    const std::int64_t width = plan.width_of(*whole.feature);
    const std::int64_t bytes = layout(output.format).bytes(width);
    const std::int64_t bags = whole.range.bags();
    if (width == 0) {
      status = unread_lookups;
      return;
    }
    const bool wins = results.winners != nullptr && whole.feature->feature.pooling == Pooling::max;
    const bool block = request.in_blocks();
    const Target own{output.at(0, column), block ? bytes : output.stride,
                     wins ? advance(results.winners, 4 * column) : nullptr,
                     4 * (block ? width : output.width)};
    column += block ? bags * width : width;

    const auto pool_into = [&](const BagRange& range, const Target& target) {
      input.split(range, cut(Piece{whole.feature, whole.arrays, range}), [&](const BagRange& part) {
        pool(settle(plan, {whole.feature, whole.arrays, part},
                    target.after(part.first - range.first), request.weights_of(whole)));
      });
    };
    const auto hand_on = [&](const Target& from, const Target& to, std::int64_t rows,
                             const Choices& choices) {
      copy(RowCopy{from.rows, from.stride, to.rows, to.stride, bytes, rows, choices});
      if (!wins) return;
      copy(RowCopy{from.winners, from.winners_stride, to.winners, to.winners_stride, 4 * width,
                   rows, choices});
    };
    const auto fill = [&](const BagRange& range, std::int64_t times) {
      const Target first = own.after(range.first - whole.range.first);
      pool_into(range, first);
      if (times > 1) hand_on(first, first.after(1), times - 1, {});
    };

    if (!is_shared(*whole.arrays)) return request.for_stretches(whole, input, fill);
    if (bags == 1) return fill(whole.range, output.rows);
    const Choices choices = request.choices_of(whole);
    if (choices.are_in_turn()) return fill(whole.range, 1);
    const Target aside{results.arena->array<std::byte>(bags * bytes), bytes,
                       wins ? results.arena->array<std::int32_t>(bags * width) : nullptr,
                       4 * width};
    pool_into(whole.range, aside);
    hand_on(aside, own, output.rows, choices);
  });
  return status;
}

}  // namespace bagjit
