#include "join.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "../batches.hpp"

namespace bagjit::python {
namespace {

std::int64_t end_of(const FeatureInput& input, std::int64_t bag, std::int64_t start) {
  const Bags& bags = input.bags;
  const std::int64_t size = input.indices.size;
  // Forward has checked these, but another thread may have changed them since.
  const auto at = [&](std::int64_t position) {
    return std::clamp<std::int64_t>(element(bags.values, position), 0, size);
  };
  switch (bags.form) {
    case Bags::Form::fixed:
      return start + bags.length;
    case Bags::Form::lengths:
      return std::min(start + at(bag), size);
    default:
      return bag + 1 < bags.values.size ? at(bag + 1) : size;
  }
}

}  // namespace

Joined join(const Request& request) {
  const FeatureInput whole{request.indices, request.bags};
  const std::span<const FeatureInput> inputs =
      request.by_feature.empty() ? std::span(&whole, 1) : request.by_feature;
  const std::int64_t bags = bag_count(inputs[0].bags);
  require_within_limit(bags * std::ssize(inputs), "bags");
  const Tensor offsets = allocate({bags * std::ssize(inputs) + 1}, ScalarType::Long);
  const auto ends = elements_of<std::int64_t>(offsets, ScalarType::Long, "offsets");
  ends[0] = 0;
  IndexType type = IndexType::int64;
  for (std::int64_t next = 1; const FeatureInput& input : inputs) {
    const std::int64_t first = ends[next - 1];
    for (std::int64_t bag = 0, end = 0; bag < bags; ++bag) {
      end = end_of(input, bag, end);
      ends[next++] = first + end;
    }
    if (input.indices.size != 0) type = input.indices.type;
  }

  require_within_limit(ends.back(), "indices");
  constexpr std::array types{ScalarType::Short, ScalarType::Int, ScalarType::Long};
  const Tensor indices = allocate({ends.back()}, types.at(static_cast<int>(type)));
  auto* target = static_cast<std::byte*>(indices.mutable_data_ptr());
  const std::int64_t bytes = std::int64_t{2} << static_cast<int>(type);
  for (std::int64_t bag = 0; const FeatureInput& input : inputs) {
    if (const std::int64_t count = ends[bag + bags] - ends[bag]; count != 0) {
      std::memcpy(target + ends[bag] * bytes, input.indices.data, count * bytes);
    }
    bag += bags;
  }
  return {indices, offsets};
}

}  // namespace bagjit::python
