// The arguments of a one-call operation, turned into those of a prepared one.
#pragma once

#include <functional>
#include <vector>

#include "bagjit/error.hpp"
#include "bagjit/prepared.hpp"
#include "model/bags.hpp"
#include "support/array.hpp"

namespace bagjit::test {

std::vector<Feature> features_of(const Lookups& lookups);
Signature signature_of(const Lookups& lookups, Format output, bool winners = false);
Request flat_request(const Lookups& lookups);

// What a form of bags other than `fixed` holds, for these B + 1 offsets.
std::vector<std::int64_t> bag_values(Bags::Form form, std::vector<std::int64_t> offsets);

// A batch as one set of read-only, guarded arrays for each feature. The seed gives each its own
// form of bags, and some of them indices past their last bag.
class FeatureArrays {
 public:
  FeatureArrays(const model::Batch& batch, const Signature& signature, Placement placement,
                std::uint64_t seed);

  [[nodiscard]] Request request() const { return {.by_feature = inputs}; }

  std::vector<FeatureInput> inputs;

 private:
  std::vector<IndexArray> integers_;
  std::vector<Array> weights_;
};

// Fails unless both calls throw an Error, with one code and one message.
void check_same_error(const std::function<void()>& expected, const std::function<void()>& actual);

}  // namespace bagjit::test
