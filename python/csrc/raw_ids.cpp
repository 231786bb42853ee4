#include "raw_ids.hpp"

#include <algorithm>

#include "bagjit/ids.hpp"
#include "runtime.hpp"

namespace bagjit::python {
namespace {

Integers bounds_of(const Bags& bags, std::int64_t features, std::int64_t lookups) {
  const auto require = [&](bool holds) {
    if (holds) return;
    refuse(std::string(bags.form == Bags::Form::lengths ? "lengths" : "offsets") +
           ": the bags must start at 0, never run backwards, and end within the " +
           std::to_string(lookups) + " ids");
  };
  const Indices& values = bags.values;
  const bool has_lengths = bags.form == Bags::Form::lengths;
  require(values.size > 0 ? has_lengths || element(values, 0) == 0
                          : bags.form != Bags::Form::offsets);
  const std::int64_t each = bag_count(bags) / features;
  Integers bounds{0};
  for (std::int64_t bag = 0, start = 0; std::ssize(bounds) <= features; bounds.push_back(start)) {
    for (const std::int64_t last = bag + each; bag < last; ++bag) {
      const std::int64_t at = has_lengths ? bag : bag + 1;
      const std::int64_t value = at < values.size ? element(values, at) : lookups;
      require(has_lengths ? value >= 0 && value <= lookups - start
                          : value >= start && value <= lookups);
      start = has_lengths ? start + value : value;
    }
  }
  return bounds;
}

// `settings` has three for each feature: its table's rows, or 0 to keep its indices; whether it has
// a padding id; and that id.
Tensor hash_features(Tensor& ids, OptionalTensor& bags, std::int64_t form,
                     const Integers& settings) {
  const Indices values = indices_of(ids, "indices");
  const std::int64_t count = std::ssize(settings) / 3;
  const FeatureIds features(values, bags_of(bags, form), count, ids.sizes());
  for (std::int64_t f = 0; f < count; ++f) {
    if (settings[3 * f] == 0) {
      features.copy(f, features.rows(f).data());
      continue;
    }
    IdOptions options;
    if (settings[3 * f + 1] != 0) options.padding_id = settings[3 * f + 2];
    hash_ids(features.ids(f), settings[3 * f], features.rows(f), options, execution());
  }
  return features.result();
}

}  // namespace

FeatureIds::FeatureIds(const Indices& ids, const std::optional<Bags>& bags, std::int64_t features,
                       Shape shape)
    : ids_(ids), result_(allocate(shape, ScalarType::Long)) {
  if (features < 1 || (!bags && features != 1)) refuse("several features need their bags");
  bounds_ = bags ? bounds_of(*bags, features, ids.size) : Integers{0, ids.size};
  rows_ = elements_of<std::int64_t>(result_, ScalarType::Long, "rows");
  std::ranges::fill(rows_.subspan(bounds_.back()), no_row);  // these are in no bag
}

Indices FeatureIds::ids(std::int64_t feature) const {
  const std::int64_t bytes = std::int64_t{2} << static_cast<int>(ids_.type);
  return {static_cast<const std::byte*>(ids_.data) + bounds_[feature] * bytes, ids_.type,
          bounds_[feature + 1] - bounds_[feature]};
}

std::span<std::int64_t> FeatureIds::rows(std::int64_t feature) const {
  return rows_.subspan(bounds_[feature], bounds_[feature + 1] - bounds_[feature]);
}

void FeatureIds::copy(std::int64_t feature, std::int64_t* target) const {
  const Indices own = ids(feature);
  for (std::int64_t i = 0; i < own.size; ++i) target[i] = element(own, i);
}

STABLE_TORCH_LIBRARY_FRAGMENT(bagjit, library) {
  library.def("hash_ids(Tensor ids, Tensor? bags, int form, int[] settings) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(bagjit, CPU, library) {
  library.impl("hash_ids", BAGJIT_BOX(&hash_features));
}

}  // namespace bagjit::python
