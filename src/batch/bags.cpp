#include "batch/bags.hpp"

namespace bagjit {

CheckedLookups::CheckedLookups(Call& call, const Lookups& lookups,
                               std::span<const TableShape> tables, const Name& owner)
    : lookups_(lookups),
      tables_(tables),
      owner_(owner),
      input_(read_input(call)),
      slices_(&call.arena) {
  require_at_most("tables", std::ssize(tables), max_tables);
  require_one_description(lookups, owner);
  const bool listed = !lookups.features.empty();
  const Feature lone{lookups.table, lookups.pooling, lookups.padding_idx};
  const std::span<const Feature> features = listed ? lookups.features : std::span(&lone, 1);
  const FeatureRules rules{lookups.sample_weights.data != nullptr, !listed};
  batch_ = batch_of(owner, input_.count(), std::ssize(features));
  slices_.reserve(features.size());
  BagRange range;
  for (const Feature& given : features) {
    const Name name = listed ? Name{"features", std::ssize(slices_)} : owner;
    const CheckedFeature feature = checked(name, given, tables, rules);
    range = input_.range(range.last, range.last + batch_, range.limit);
    slices_.push_back({feature, width_, range});
    width_ += tables[feature.table].width;
  }
}

// Lengths become offsets.
Input CheckedLookups::read_input(Call& call) {
  const Indices& indices = lookups_.indices;
  const Bags bags = bags_of(indices, lookups_.bags, lookups_.pooling);
  check_arrays(owner_, indices, bags, lookups_.sample_weights,
               [next = arrays_.begin()](const Rows& array) mutable { *next++ = array; });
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
