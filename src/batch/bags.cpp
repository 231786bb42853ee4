#include "batch/bags.hpp"

namespace bagjit {

CheckedLookups::CheckedLookups(Call& call, const Lookups& lookups,
                               std::span<const TableShape> tables, const Name& owner)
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
  const FeatureRules rules{lookups.sample_weights.data != nullptr, !listed};
  const std::span<const std::int64_t> sizes = lookups.batch_sizes;
  if (!sizes.empty()) {
    require_batch_size_count(owner, sizes, features.size());
    require_batch_sizes(owner, sizes, input_.count());
  }
  batch_ = sizes.empty() ? batch_of(owner, input_.count(), std::ssize(features)) : 1;
  slices_.reserve(features.size());
  BagRange range;
  for (const Feature& given : features) {
    const Name name = listed ? Name{"features", std::ssize(slices_)} : owner;
    const CheckedFeature feature = checked(name, given, tables, rules);
    const std::int64_t bags = sizes.empty() ? batch_ : sizes[slices_.size()];
    const std::int64_t width = tables[feature.table].width;
    range = input_.range(range.last, range.last + bags, range.limit);
    slices_.push_back({feature, width_, range, sizes.empty() ? -1 : width});
    width_ += sizes.empty() ? width : bags * width;
  }
  if (lookups.weights_by_position && weights_.data != nullptr) spread_weights(call);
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

std::array<Rows, 3> CheckedLookups::arrays() const {
  std::array<Rows, 3> all;
  const std::int64_t features = std::max<std::int64_t>(1, std::ssize(lookups_.features));
  check_arrays(owner_,
               {lookups_.indices, bags_of(lookups_.indices, lookups_.bags, lookups_.pooling),
                lookups_.sample_weights},
               lookups_.weights_by_position ? features : 0,
               [next = all.begin()](const Rows& array) mutable { *next++ = array; });
  return all;
}

// Lengths become offsets.
Input CheckedLookups::read_input(Call& call) {
  static_cast<void>(arrays());  // checks them
  const Indices& indices = lookups_.indices;
  const Bags bags = bags_of(indices, lookups_.bags, lookups_.pooling);
  const Input given(owner_, indices, bags);
  if (bags.form != Bags::Form::lengths) return given;
  auto* offsets = call.arena.array<std::int32_t>(given.count() + 1);
  offsets[0] = 0;
  for (std::int64_t bag = 0; bag < given.count(); ++bag) {
    const std::int64_t length = read(bags.values, bag);
    if (length < 0 || length > indices.size - offsets[bag]) given.fail_for_bags();
    offsets[bag + 1] = offsets[bag] + static_cast<std::int32_t>(length);
  }
  return {owner_, indices,
          Bags::offsets(std::span<const std::int32_t>(offsets, given.count() + 1))};
}

std::int64_t CheckedLookups::scan() const {
  input_.scan_bags();
  std::int64_t skipped = 0;
  for (const Slice& slice : slices_)
    skipped += input_.scan_indices(slice.range, slice, tables_, lookups_.skip_bad_indices);
  return skipped;
}

Report CheckedLookups::conclude(std::int64_t status) const {
  if (status == kernel_done) return {};
  const std::int64_t skipped = scan();
  if ((status & kernel_stopped) != 0) fail_for_changing_input();
  return {skipped};
}

}  // namespace bagjit
