#include "arrays.hpp"

#include <algorithm>

#include "bagjit/lookups.hpp"

namespace bagjit::ort {
namespace {

// Counted from the last axis. An array is as good as 1 along the axes that it lacks.
std::int64_t size_from_end(const Shape& shape, std::size_t axis) {
  return axis < shape.size() ? shape[shape.size() - 1 - axis] : 1;
}

bool has_negative(std::span<const std::int64_t> indices) {
  std::int64_t bits = 0;
  for (const std::int64_t index : indices) bits |= index;
  return bits < 0;
}

}  // namespace

template <class Value>
std::span<Value> Arrays::allocate(std::int64_t count) {
  if (count > max_lookups) {
    refuse(std::to_string(count) + " lookups: must be at most " + std::to_string(max_lookups),
           ErrorCode::too_large);
  }
  copies_.push_back(std::make_unique_for_overwrite<std::byte[]>(count * sizeof(Value)));
  return {reinterpret_cast<Value*>(copies_.back().get()), static_cast<std::size_t>(count)};
}

template <class Index>
std::span<const std::int64_t> Arrays::copy(const void* data, std::int64_t runs, std::int64_t length,
                                           std::int64_t stride, std::int64_t first) {
  const auto* const from = static_cast<const Index*>(data);
  const std::span<std::int64_t> to = allocate<std::int64_t>(runs * length);
  for (std::int64_t run = 0; run < runs && length != 0; ++run) {
    for (std::int64_t i = 0; i < length; ++i) to[run * length + i] = from[run * stride + first + i];
  }
  return to;
}

Array<std::int64_t> Arrays::integers(std::int64_t input, std::int64_t column) {
  auto [data, type, shape] = run_.input(input);
  const bool is_wide = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  if (!is_wide && type != ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
    refuse("'" + names_[input] + "' must be int32 or int64");
  std::int64_t runs = 1, length = size_of(shape), stride = 0, first = 0;
  if (column >= 0) {
    if (shape.size() < 2 || column >= shape[1]) {
      refuse("'" + names_[input] + "' has the shape " + text_of(shape) + ": must have a column " +
             std::to_string(column));
    }
    runs = shape[0];
    length = size_of(std::span(shape).subspan(2));
    stride = shape[1] * length;
    first = column * length;
    shape.erase(shape.begin() + 1);
  }
  if (!is_wide) return {copy<std::int32_t>(data, runs, length, stride, first), std::move(shape)};
  if (runs != 1) return {copy<std::int64_t>(data, runs, length, stride, first), std::move(shape)};
  return {std::span(static_cast<const std::int64_t*>(data) + first, length), std::move(shape)};
}

Array<float> Arrays::floats(std::int64_t input) {
  auto [data, type, shape] = run_.input(input);
  if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
    refuse("'" + names_[input] + "' must be float32");
  const std::span<const float> values(static_cast<const float*>(data), size_of(shape));
  return {values, std::move(shape)};
}

template <class Value>
void Arrays::expand(Array<Value>& array, const Shape& shape) {
  const std::int64_t size = size_of(shape);
  if (size == 0) {
    array.values = {};
  } else if (size != std::ssize(array.values)) {
    // From the last axis on, each block is repeated where the array has only one. The blocks move
    // apart within the copy, so the last goes first.
    const std::span<Value> all = allocate<Value>(size);
    std::ranges::copy(array.values, all.begin());
    std::int64_t filled = std::ssize(array.values), block = 1;
    for (std::size_t axis = 0; axis < shape.size(); block *= size_from_end(shape, axis++)) {
      const std::int64_t times = size_from_end(shape, axis) / size_from_end(array.shape, axis);
      if (times == 1) continue;
      for (std::int64_t to = filled / block * times - 1; to > 0; --to)
        std::copy_n(&all[to / times * block], block, &all[to * block]);
      filled *= times;
    }
    array.values = all;
  }
  array.shape = shape;
}

void Arrays::broadcast(Array<std::int64_t>& indices, Array<float>& weights) {
  if (indices.shape == weights.shape) return;
  Shape both(std::max(indices.shape.size(), weights.shape.size()));
  for (std::size_t axis = 0; axis < both.size(); ++axis) {
    const std::int64_t own = size_from_end(indices.shape, axis);
    const std::int64_t other = size_from_end(weights.shape, axis);
    if (own != other && own != 1 && other != 1) {
      refuse("weights of shape " + text_of(weights.shape) + " do not fit indices of shape " +
             text_of(indices.shape));
    }
    both[both.size() - 1 - axis] = own == 1 ? other : own;
  }
  expand(indices, both);
  expand(weights, both);
}

std::span<const std::int64_t> Arrays::rows_of(std::span<const std::int64_t> indices,
                                              std::int64_t rows, bool wraps,
                                              std::optional<std::int64_t> masked) {
  if (!masked && !(wraps && has_negative(indices))) return indices;
  const std::span<std::int64_t> all = allocate<std::int64_t>(std::ssize(indices));
  const std::int64_t turn = wraps ? rows : 0;
  const bool masks = masked.has_value();
  const std::int64_t left_out = masked.value_or(0);
  // Without a branch, since padding falls at random.
  std::ranges::transform(indices, all.begin(), [=](std::int64_t index) {
    const auto row = std::min<std::uint64_t>(index + (index >> 63 & turn), rows);
    const std::int64_t chosen = -std::int64_t{masks & (index == left_out)};
    return (padding_row & chosen) | (static_cast<std::int64_t>(row) & ~chosen);
  });
  return all;
}

}  // namespace bagjit::ort
