#include "plan/forward_plan.hpp"

#include <bit>

#include "formulas/formulas.hpp"

namespace bagjit {
namespace {

// A kind that was last seen longer ago gets a second set, which finds the same kernels.
constexpr std::ptrdiff_t sets_searched = 32;

}  // namespace

ForwardPlan::ForwardPlan(Call& call, const CheckedTables& tables, std::span<const Feature> features,
                         const Signature& signature, Source source)
    : call_(call),
      tables_(tables),
      signature_(signature),
      features_(call.list<FeaturePlan>(features.size())),
      sets_(call.list<KernelSet>(features.size())) {
  const FeatureRules rules{signature.sample_weights.has_value(),
                           features.size() == 1 && source != Source::lookups_features};
  const std::int64_t value_bytes = known(signature.output) ? layout(signature.output).bytes(1) : 0;
  for (std::int64_t number = 0; const Feature& given : features) {
    const Name name = source == Source::lookups ? Name{""} : Name{"features", number++};
    const CheckedFeature feature = checked(name, given, tables.shapes(), rules);
    const Rows& table = tables.weights()[feature.table];
    const TableShape& shape = tables.shapes()[feature.table];
    FeaturePlan planned{
        .args = {table.data, table.stride, shape.rows, feature.padding, shape.row_map, table.rows,
                 width_ * value_bytes},
        .feature = feature,
        .row_bytes = table.row_bytes,
        .prefetch = call.prefetch.for_forward(table, std::ssize(features), tables.bytes()),
        .kernels = nullptr};
    if (table.width != 0) planned.kernels = kernels_for(planned, table);
    features_.push_back(planned);
    width_ += table.width;
    weighted_ |= feature.weighted;
    most_work_ = std::max(most_work_, call.work_of_lookup(table));
  }
}

[[gnu::always_inline]] inline KernelSet* ForwardPlan::kernels_for(const FeaturePlan& planned,
                                                                  const Rows& table) {
  const PrefetchKey& ahead = planned.prefetch.ahead;
  const KernelSet::Kind kind{.width = static_cast<std::uint64_t>(table.width),
                             .format = static_cast<std::uint64_t>(table.format),
                             .pooling = static_cast<std::uint64_t>(planned.feature.pooling),
                             .padded = planned.feature.padding >= 0,
                             .mapped = planned.args.row_map != nullptr,
                             .weighted = planned.feature.weighted,
                             .straddles = ahead.straddles,
                             .level = static_cast<std::uint64_t>(ahead.level),
                             .distance = ahead.distance};
  for (KernelSet& set : std::span(sets_).last(std::min(std::ssize(sets_), sets_searched))) {
    if (std::bit_cast<std::uint64_t>(set.kind) == std::bit_cast<std::uint64_t>(kind)) return &set;
  }
  return &sets_.emplace_back(KernelSet{kind});
}

KernelRef ForwardPlan::make_kernel(const FeaturePlan& planned, BagShape shape,
                                   bool prefetches) const {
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
  gather.format = table.format;
  gather.indices = integer(signature_.index_type);
  gather.bags = shape;
  if (shape == BagShape::offsets || shape == BagShape::lengths)
    gather.offsets = integer(signature_.bags_type.value_or(signature_.index_type));
  gather.padded = feature.padding >= 0 && feature.pooling != Pooling::none;
  gather.skips_bad = signature_.skip_bad_indices;
  gather.mapped = planned.args.row_map != nullptr;
  gather.winners = signature_.winners && feature.pooling == Pooling::max;
  gather.weighted = feature.weighted;
  if (feature.weighted) gather.weight_format = *signature_.sample_weights;
  if (prefetches) gather.prefetch = planned.prefetch.ahead;

  // Copying 16-bit values two at a time needs no conversion.
  if (gather.reduce == Reduce::copy && table.format == signature_.output &&
      layout(table.format).bits == 16 && key.width % 2 == 0) {
    gather.format = key.streams[pool_formula::output].format = Format::fp32;
    key.width /= 2;
  }
  return call_.kernel(key);
}

void ForwardPlan::make_every_kernel() {
  const auto last = unpooled() ? BagShape::single : BagShape::lengths;
  for (const FeaturePlan& feature : features_) {
    for (int shape = 0; feature.kernels != nullptr && shape <= static_cast<int>(last); ++shape) {
      for (const bool prefetches : {false, feature.prefetch.ahead.distance != 0})
        static_cast<void>(kernel(feature, static_cast<BagShape>(shape), prefetches));
    }
  }
}

}  // namespace bagjit
