// Whether a request's arrays suit the kernels of a prepared operation.
#pragma once

#include "bagjit/prepared.hpp"
#include "plan/checks.hpp"

namespace bagjit {

namespace refuse {
[[noreturn]] void signature_type(Name name, IndexType given, const char* field, IndexType wanted);
[[noreturn]] void signature_weights(Name name, const Vector& given, const Signature& signature);
}  // namespace refuse

// An empty array may have any type.
[[gnu::always_inline]] inline void require_signature(const Name& owner, const FeatureInput& input,
                                                     const Signature& signature,
                                                     bool needs_weights) {
  const auto& [indices, bags, weights, shared, choices] = input;
  if (indices.type != signature.index_type && indices.size != 0)
    refuse::signature_type(owner.field(".indices"), indices.type, "index_type",
                           signature.index_type);
  const IndexType bags_type = signature.bags_type.value_or(signature.index_type);
  if (bags.form != Bags::Form::fixed && bags.values.type != bags_type && bags.values.size != 0) {
    refuse::signature_type(owner.field(bags.form == Bags::Form::lengths ? ".lengths" : ".offsets"),
                           bags.values.type, "bags_type", bags_type);
  }
  const bool fits =
      weights.data != nullptr ? signature.sample_weights == weights.format : !needs_weights;
  if (!fits && indices.size != 0)
    refuse::signature_weights(owner.field(".sample_weights"), weights, signature);
}

}  // namespace bagjit
