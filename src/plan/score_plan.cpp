#include "plan/score_plan.hpp"

#include "plan/forward_plan.hpp"

namespace bagjit {

ScorePlan::ScorePlan(const Call& call, const Rows& table, const TableShape& shape,
                     const Feature& feature, bool skips_bad)
    : call_(call),
      table_(table),
      shape_(shape),
      feature_(checked(
          {""}, Feature{.padding_idx = feature.padding_idx, .translated = feature.translated},
          {&shape, 1}, {})),
      padding_(feature.padding_idx),
      skips_bad_(skips_bad) {}

ScorePlan::ScorePlan(const Call& call, const Rows& table, const TableShape& shape)
    : call_(call), table_(table), shape_(shape) {
  if (!has_keys()) return;
  keys_of_rows_ = *shape.keys;
  keys_of_rows_.ids = nullptr;
  keys_of_rows_.hashed = false;
  shape_.keys = keys_of_rows_.by_address() ? &keys_of_rows_ : nullptr;
}

void ScorePlan::keep(const ScoreKind& kind) { kept_.emplace_back(kind, kernel(kind)); }

KernelRef ScorePlan::kernel(const ScoreKind& kind) const {
  for (const auto& [known, kept] : kept_) {
    // Without a share in it, so that threads write no count.
    if (known == kind) return {KernelRef(), kept.get()};
  }
  if (table_.width == 0) return nullptr;
  const bool translated = has_keys() || feature_.translated;
  KernelKey key{.width = static_cast<std::int32_t>(table_.width),
                .gather = {.reduce = Reduce::dot,
                           .format = table_.format,
                           .indices = has_keys() ? Integer::int64 : kind.indices,
                           .offsets = kind.offsets,
                           .padded = translated || feature_.padding >= 0,
                           .skips_bad = skips_bad_}};
  key.gather.dense = args().stride == table_.row_bytes;
  if (shape_.row_map != nullptr) key.gather.zeros = Zeros::by_row_map;
  if (translated) key.gather.zeros = Zeros::by_index;
  if (kind.prefetches) key.gather.prefetch = call_.prefetch.for_reads(table_, table_.bytes());
  key.streams[scores_stream].format = kind.scores;
  key.streams[queries_stream].format = kind.queries;
  return call_.kernel(key);
}

TableArgs ScorePlan::args() const {
  TableArgs args{table_.data,    table_.stride, shape_.rows, feature_.padding,
                 shape_.row_map, table_.rows,   0,           shape_.scale};
  if (has_keys() || feature_.translated) take_translated(args, shape_.keys);
  return args;
}

}  // namespace bagjit
