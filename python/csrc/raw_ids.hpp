// A call's raw ids, feature by feature, before any kernel has checked its bags.
#pragma once

#include "bagjit/lookups.hpp"
#include "tensors.hpp"

namespace bagjit::python {

// The indices of a flat batch, and the rows that take their place.
class FeatureIds {
 public:
  // Without `bags` there is one feature. Refuses bags that a lookup would.
  FeatureIds(const Indices& ids, const std::optional<Bags>& bags, std::int64_t features,
             Shape shape);

  [[nodiscard]] Indices ids(std::int64_t feature) const;
  [[nodiscard]] std::span<std::int64_t> rows(std::int64_t feature) const;
  void copy(std::int64_t feature, std::int64_t* target) const;
  [[nodiscard]] const Integers& bounds() const { return bounds_; }  // of the features
  [[nodiscard]] const Tensor& result() const { return result_; }

 private:
  Indices ids_;
  Integers bounds_;
  Tensor result_;
  std::span<std::int64_t> rows_;
};

}  // namespace bagjit::python
