#include "plan/forward_plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

// A kind that was last seen longer ago gets a second set, which finds the same kernels.
constexpr std::ptrdiff_t sets_searched = 32;
constexpr std::int64_t every_address = std::numeric_limits<std::int64_t>::max();

// A code times an fp16 scale is exact, so in the other formats every sum of one row is its values.
bool sums_values(const Feature& feature, const Rows& table) {
  return feature.whole_values && feature.pooling == Pooling::sum && table.format == Format::int8;
}

}  // namespace

// An address is the number of a row in a table that starts at 0 and has a stride of 1.
void take_translated(TableArgs& args, const Keys* keys) {
  args.padding = padding_row;
  args.row_map = nullptr;
  if (keys == nullptr || !keys->by_address()) return;
  args.source = nullptr;
  args.stride = 1;
  args.rows = args.stored_rows = every_address;
}

ForwardPlan::ForwardPlan(Call& call, const CheckedTables& tables, std::span<const Feature> features,
                         const Signature& signature, Source source)
    : call_(call),
      tables_(tables),
      signature_(signature),
      given_(features),
      features_(call.arena.array<FeaturePlan>(std::ssize(features)), features.size()),
      sets_(call.list<KernelSet>(2 * features.size())) {
  if (features.size() > 1) call.prefetch.expect_several_features();
  const auto is_unpooled = [](const Feature& feature) { return feature.pooling == Pooling::none; };
  const FeatureRules rules{
      signature.sample_weights.has_value(),
      source != Source::lookups_features && std::ranges::all_of(features, is_unpooled),
      signature.weights_by_position, true};
  const std::int64_t value_bytes = known(signature.output) ? layout(signature.output).bytes(1) : 0;
  for (std::int64_t i = 0; i < std::ssize(features); ++i) {
    const Name name = source == Source::lookups ? Name{""} : Name{"features", i};
    const CheckedFeature feature = checked(name, features[i], tables.shapes(), rules);
    const Rows& table = tables.weights()[feature.table];
    const TableShape& shape = tables.shapes()[feature.table];
    const std::int64_t pressure = pressure_on(table);
    const UpFront up_front = call.prefetch.up_front(table, pressure);
    FeaturePlan& planned = *new (&features_[i]) FeaturePlan{
        .args = {table.data, table.stride, shape.rows, feature.padding, shape.row_map, table.rows,
                 width_ * value_bytes, shape.scale},
        .kernels = {nullptr, nullptr},
        .row_bytes = static_cast<std::int32_t>(table.row_bytes),
        .prefetch = up_front,
        .dealt_sixteenths = call.prefetch.dealt_sixteenths(
            table, pressure, table.width * value_bytes, up_front.most_up_front >= 0),
        .feature = {feature.table, feature.pooling, feature.padding, feature.weighted,
                    feature.translated, sums_values(features[i], table), feature.by_position,
                    feature.has_own_weights}};
    if (feature.translated || shape.keys != nullptr) [[unlikely]]
      take_translated(planned.args, shape.keys);
    if (table.width != 0) planned.kernels[0] = kernels_for(planned, {});
    width_ += table.width;
    weighted_ |= feature.weighted && !feature.has_own_weights;
    by_position_ |= feature.by_position;
    most_work_ = std::max(most_work_, call.work_of_lookup(table));
  }
}

inline std::int64_t ForwardPlan::pressure_on(const Rows& table) const {
  return PrefetchPolicy::pressure(table.bytes(), std::ssize(features_), tables_.bytes());
}

[[gnu::always_inline]] inline KernelSet* ForwardPlan::kernels_for(const FeaturePlan& planned,
                                                                  const PrefetchKey& ahead) const {
  const Rows& table = tables_.weights()[planned.feature.table];
  std::uint64_t kind = std::bit_cast<std::uint32_t>(ahead);  // whose top bits are free
  const auto add = [&](auto value, int bits) {
    kind = kind << bits | static_cast<std::uint64_t>(value);
  };
  add(table.width, std::bit_width(std::uint64_t{max_width}));
  add(table.format, 5);
  add(planned.feature.pooling, 2);
  add(planned.feature.padding >= 0, 1);
  add(planned.args.row_map != nullptr, 1);
  add(planned.feature.weighted, 1);
  add(planned.feature.by_position, 1);
  add(planned.feature.has_own_weights, 1);
  add(planned.feature.whole_values, 1);
  add(planned.is_translated(), 1);
  add(planned.args.stride == table.row_bytes, 1);
  // Features of one kind share a call, in which a bad offset can lead one into the next's lookups.
  // Those must then be addresses too.
  add(planned.args.rows == every_address, 1);
  for (KernelSet& set : std::span(sets_).last(std::min(std::ssize(sets_), sets_searched))) {
    if (set.kind == kind) return &set;
  }
  return &sets_.emplace_back(KernelSet{kind});
}

const Kernel* ForwardPlan::make_kernel(const FeaturePlan& planned, BagShape shape,
                                       bool prefetches) const {
  const Rows& table = tables_.weights()[planned.feature.table];
  const PrefetchKey ahead =
      prefetches ? call_.prefetch.for_reads(table, pressure_on(table)) : PrefetchKey{};
  KernelSet*& set = planned.kernels[prefetches ? 1 : 0];
  if (set == nullptr) set = kernels_for(planned, ahead);
  KernelRef& made = set->made[static_cast<int>(shape)];
  if (made == nullptr) {
    KernelKey key = key_of(planned, shape);
    key.gather.prefetch = ahead;
    // The pipeline sets the distance of dealt bags.
    if (shape == BagShape::dealt && ahead.distance != 0) key.gather.prefetch.distance = 1;
    made = call_.kernel(key);
  }
  return made.get();
}

[[gnu::always_inline]] inline KernelKey ForwardPlan::key_of(const FeaturePlan& planned,
                                                            BagShape shape) const {
  constexpr std::array reductions{Reduce::sum, Reduce::sum, Reduce::max, Reduce::copy};
  const CheckedFeature& feature = planned.feature;
  const Rows& table = tables_.weights()[feature.table];
  KernelKey key{.width = static_cast<std::int32_t>(table.width)};
  // The mean of one lookup is its sum.
  if (feature.pooling == Pooling::mean && shape != BagShape::single)
    key.options = pool_formula::divides_by_count;
  key.streams[pool_formula::output].format = signature_.output;

  GatherKey& gather = key.gather;
  gather.reduce = reductions[static_cast<int>(feature.pooling)];
  if (feature.whole_values) gather.reduce = Reduce::sum_of_values;
  gather.format = table.format;
  gather.dense = planned.args.stride == table.row_bytes;
  gather.indices = integer(index_type());
  if (feature.weighted) {
    gather.weighting = feature.by_position ? Weighting::by_position : Weighting::by_lookup;
    gather.weight_format = feature.has_own_weights ? Format::fp32 : *signature_.sample_weights;
  }
  gather.bags = gather.by_position() && shape == BagShape::single ? BagShape::fixed : shape;
  if (shape == BagShape::offsets || shape == BagShape::lengths)
    gather.offsets = integer(signature_.bags_type.value_or(signature_.index_type));
  if (shape == BagShape::dealt) gather.offsets = Integer::uint32;
  gather.padded =
      planned.is_translated() || (feature.padding >= 0 && feature.pooling != Pooling::none);
  gather.skips_bad = signature_.skip_bad_indices;
  if (planned.args.row_map != nullptr) gather.zeros = Zeros::by_row_map;
  if (planned.is_translated()) gather.zeros = Zeros::by_index;
  gather.winners = signature_.winners && feature.pooling == Pooling::max;

  // Copying 16-bit values two at a time needs no conversion.
  if (gather.reduce == Reduce::copy && table.format == signature_.output &&
      layout(table.format).bits == 16 && key.width % 2 == 0) {
    gather.format = key.streams[pool_formula::output].format = Format::fp32;
    key.width /= 2;
  }
  return key;
}

void ForwardPlan::make_every_kernel() {
  for (const FeaturePlan& feature : features_) {
    auto last = feature.dealt_sixteenths > 0 ? BagShape::dealt : BagShape::lengths;
    if (unpooled()) last = BagShape::single;
    for (int shape = 0; feature.kernels[0] != nullptr && shape <= static_cast<int>(last); ++shape) {
      for (const bool prefetches : {false, feature.prefetch.most_up_front >= 0})
        static_cast<void>(kernel(feature, static_cast<BagShape>(shape), prefetches));
    }
  }
}

}  // namespace bagjit
