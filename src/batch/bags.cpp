#include "batch/bags.hpp"

#include <algorithm>

#include "batch/choices.hpp"

namespace bagjit {

CheckedLookups::CheckedLookups(Call& call, const Lookups& lookups,
                               std::span<const TableShape> tables, const Name& owner,
                               std::int64_t samples)
    : lookups_(lookups),
      tables_(tables),
      owner_(owner),
      input_(read_input(call)),
      slices_(&call.arena),
      weights_(lookups.sample_weights) {
  require_at_most("tables", std::ssize(tables), max_tables);
  require_one_description(lookups, owner);
  const bool listed = !lookups.features.empty();
  const Feature lone = lone_feature(lookups);
  const std::span<const Feature> features = listed ? lookups.features : std::span(&lone, 1);
  const FeatureRules rules{lookups.sample_weights.data != nullptr, !listed,
                           lookups.weights_by_position};
  const std::span<const std::int64_t> sizes = lookups.batch_sizes;
  if (!sizes.empty()) {
    require_batch_size_count(owner, sizes, features.size());
    require_batch_sizes(owner, sizes, input_.count());
  }
  const std::int64_t each =
      sizes.empty() ? batch_of(owner, input_.count(), std::ssize(features)) : 1;
  if (lookups.choices.size != 0) samples = samples_of(owner, lookups.choices, std::ssize(features));
  const bool in_blocks = !sizes.empty() && samples < 0;
  batch_ = samples < 0 ? each : samples;
  slices_.reserve(features.size());
  BagRange range;
  for (const Feature& given : features) {
    const Name name = listed ? Name{"features", std::ssize(slices_)} : owner;
    const CheckedFeature feature = checked(name, given, tables, rules);
    const std::int64_t bags = sizes.empty() ? each : sizes[slices_.size()];
    const std::int64_t width = tables[feature.table].width;
    range = input_.range(range.last, range.last + bags, range.limit);
    slices_.push_back({feature, width_, range, in_blocks ? width : -1});
    width_ += in_blocks ? bags * width : width;
  }
  if (lookups_.weights_by_position && weights_.data != nullptr) spread_weights(call);
  if (samples >= 0) repeat_bags(call);
}

void CheckedLookups::repeat_bags(Call& call) {
  const std::int64_t count = batch_ * std::ssize(slices_);
  require_at_most("bags", count, max_lookups);
  const auto choices_of = [&](const Slice& slice) {
    return Choices(lookups_.choices, &slice - slices_.data(), batch_, slice.range.bags());
  };
  for (const Slice& slice : slices_) choices_of(slice).require_bags(owner_);
  skipped_ = scan();  // while a fault still has the caller's position

  origins_ = {call.arena.array<std::int32_t>(count), static_cast<std::size_t>(count)};
  auto* const offsets = call.arena.array<std::int32_t>(count + 1);
  std::int64_t bag = 0;
  std::int64_t total = offsets[0] = 0;
  for (Slice& slice : slices_) {
    const Choices choices = choices_of(slice);
    for (std::int64_t sample = 0; sample < batch_; ++sample, ++bag) {
      const std::int64_t chosen = slice.range.first + choices[sample];
      const std::int64_t first = start(chosen);
      const std::int64_t end = start(chosen + 1);
      if (first < slice.range.position || end < first || end > slice.range.limit)
        fail_for_changing_input();
      require_at_most("lookups, once shared bags are repeated", total += end - first, max_lookups);
      origins_[bag] = static_cast<std::int32_t>(first);
      offsets[bag + 1] = static_cast<std::int32_t>(total);
    }
    slice.range = {bag - batch_, bag, offsets[bag - batch_], total};
  }

  const auto repeated = [&](const void* values, std::int64_t bytes) {
    auto* const copy = call.arena.array<std::byte>(total * bytes);
    for (std::int64_t i = 0; i < count; ++i) {
      std::copy_n(static_cast<const std::byte*>(advance(values, origins_[i] * bytes)),
                  (offsets[i + 1] - offsets[i]) * bytes, copy + offsets[i] * bytes);
    }
    return copy;
  };
  if (weights_.data != nullptr)
    weights_ = {repeated(weights_.data, layout(weights_.format).bytes(1)), weights_.format, total};
  const Indices& given = lookups_.indices;
  input_ = {owner_,
            {repeated(given.data, 1 << size_shift(integer(given.type))), given.type, total},
            Bags::offsets(std::span<const std::int32_t>(offsets, count + 1))};
}

// Gives each lookup its position's weight, so that what follows knows only one kind.
void CheckedLookups::spread_weights(Call& call) {
  const std::int64_t bytes = layout(weights_.format).bytes(1);
  auto* const spread = call.arena.array<std::byte>(lookups_.indices.size * bytes);
  for (std::int64_t number = 0; const Slice& slice : slices_) {
    const Vector own = positions_of(weights_, number++, std::ssize(slices_));
    BagRange bag{0, slice.range.first, 0, slice.range.position};
    while (slice.weighted && bag.last < slice.range.last) {
      bag = input_.range(bag.last, bag.last + 1, bag.limit);
      if (bag.lookups() > own.size) {
        input_.scan_bags();
        input_.scan_positions(slice.range, own.size);
        fail_for_changing_input();
      }
      std::copy_n(static_cast<const std::byte*>(own.data), bag.lookups() * bytes,
                  spread + bag.position * bytes);
    }
  }
  weights_ = {spread, weights_.format, lookups_.indices.size};
}

std::array<Rows, 4> CheckedLookups::arrays() const {
  std::array<Rows, 4> all;
  const std::int64_t features = std::max<std::int64_t>(1, std::ssize(lookups_.features));
  check_arrays(owner_,
               {lookups_.indices, bags_of(lookups_.indices, lookups_.bags, lookups_.pooling),
                lookups_.sample_weights, false, lookups_.choices},
               lookups_.weights_by_position ? features : 0,
               [next = all.begin()](const Rows& array) mutable { *next++ = array; });
  return all;
}

// Lengths become offsets.
Input CheckedLookups::read_input(Call& call) {
  static_cast<void>(arrays());  // checks them
  const Indices& indices = lookups_.indices;
  const Bags bags = bags_of(indices, lookups_.bags, lookups_.pooling);
  return Input(owner_, indices, bags).without_lengths(call.arena);
}

std::int64_t CheckedLookups::scan() const {
  if (shared()) return skipped_;
  input_.scan_bags();
  std::int64_t skipped = 0;
  for (const Slice& slice : slices_)
    skipped += input_.scan_indices(slice.range, slice, tables_, lookups_.skip_bad_indices);
  return skipped;
}

Report CheckedLookups::conclude(std::int64_t status) const {
  if (status == kernel_done && !shared()) return {};
  const std::int64_t skipped = scan();
  if ((status & kernel_stopped) != 0) fail_for_changing_input();
  return {skipped};
}

}  // namespace bagjit
