#include "support/requests.hpp"

#include <algorithm>
#include <numeric>

#include "support/check.hpp"

namespace bagjit::test {
namespace {

using Ints = std::vector<std::int64_t>;

std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return text("code ", static_cast<int>(error.code()), ", ", error.what());
  }
  throw Mismatch("the call was not refused");
}

Bags::Form draw_form(Random& random, const Ints& offsets) {
  const Ints lengths = bag_values(Bags::Form::lengths, offsets);
  const bool even = std::ranges::adjacent_find(lengths, std::not_equal_to{}) == lengths.end();
  return static_cast<Bags::Form>(random.between(0, even ? 3 : 2));
}

}  // namespace

std::vector<Feature> features_of(const Lookups& lookups) {
  if (lookups.features.empty())
    return {{lookups.table, lookups.pooling, lookups.padding_idx, true, lookups.translated}};
  return {lookups.features.begin(), lookups.features.end()};
}

Signature signature_of(const Lookups& lookups, Format output, bool winners) {
  Signature signature{.output = output,
                      .index_type = lookups.indices.type,
                      .skip_bad_indices = lookups.skip_bad_indices,
                      .winners = winners};
  // Fixed bags have no type, but the same batch by feature needs one that holds its offsets.
  const IndexType bags_type =
      lookups.bags.form == Bags::Form::fixed ? IndexType::int32 : lookups.bags.values.type;
  if (bags_type != signature.index_type) signature.bags_type = bags_type;
  if (lookups.sample_weights.data != nullptr) {
    signature.sample_weights = lookups.sample_weights.format;
  }
  return signature;
}

Request flat_request(const Lookups& lookups) {
  return {lookups.indices, lookups.bags, lookups.sample_weights};
}

Ints bag_values(Bags::Form form, Ints offsets) {
  if (form == Bags::Form::starts) offsets.pop_back();
  if (form == Bags::Form::lengths) {
    std::adjacent_difference(offsets.begin(), offsets.end(), offsets.begin());
    offsets.erase(offsets.begin());
  }
  return offsets;
}

FeatureArrays::FeatureArrays(const model::Batch& batch, const Signature& signature,
                             Placement placement, std::uint64_t seed) {
  Random random(seed + 3'000'000);
  const std::int64_t bags = (std::ssize(batch.offsets) - 1) / std::ssize(batch.features);
  for (const Feature& feature : batch.features) {
    const auto bounds = batch.offsets.begin() + std::ssize(inputs) * bags;
    Ints offsets(bounds, bounds + bags + 1);
    for (std::int64_t& offset : offsets) offset -= bounds[0];
    Ints indices(batch.indices.begin() + bounds[0], batch.indices.begin() + bounds[bags]);

    FeatureInput& input = inputs.emplace_back();
    if (feature.pooling != Pooling::none) {
      const Bags::Form form = draw_form(random, offsets);
      input.bags = Bags::fixed(bags, bags == 0 ? 1 : offsets[1]);
      if (form != Bags::Form::fixed) {
        const IndexType type = signature.bags_type.value_or(signature.index_type);
        input.bags = {form,
                      integers_.emplace_back(bag_values(form, offsets), type, placement).view()};
      }
      if (form != Bags::Form::starts && random.chance(0.2)) indices.push_back(-7);
    }
    input.indices = integers_.emplace_back(indices, signature.index_type, placement).view();

    // A feature that leaves the weights out needs none.
    if (!signature.sample_weights || (!feature.weighted && random.chance(0.5))) continue;
    model::Row weights(indices.size());
    std::copy_n(batch.weights.begin() + bounds[0], offsets.back(), weights.begin());
    const Array array(*signature.sample_weights, {weights}, std::ssize(weights), {placement});
    input.sample_weights = weights_.emplace_back(array).seal().vector();
  }
}

void check_same_error(const std::function<void()>& expected, const std::function<void()>& actual) {
  const std::string right = error_of(expected);
  const std::string given = error_of(actual);
  require(given == right, "the error is \"", given, "\", not \"", right, '"');
}

}  // namespace bagjit::test
