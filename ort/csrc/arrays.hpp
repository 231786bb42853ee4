// A run's inputs as the library takes them. A copy is made only where one is needed.
#pragma once

#include <memory>
#include <optional>

#include "bagjit/views.hpp"
#include "runtime.hpp"

namespace bagjit::ort {

template <class Value>
struct Array {
  std::span<const Value> values;
  Shape shape;
};

// It owns its copies.
class Arrays {
 public:
  Arrays(const Run& run, std::span<const std::string> names) : run_(run), names_(names) {}

  // With a column that is not negative, only that position of axis 1.
  Array<std::int64_t> integers(std::int64_t input, std::int64_t column = -1);
  Array<float> floats(std::int64_t input);

  // Gives both the shape that ONNX's Mul would.
  void broadcast(Array<std::int64_t>& indices, Array<float>& weights);

  // With `wraps`, negative indices count from the end. `masked` ones become `padding_row`. An index
  // that is outside the table stays outside.
  std::span<const std::int64_t> rows_of(std::span<const std::int64_t> indices, std::int64_t rows,
                                        bool wraps, std::optional<std::int64_t> masked);

 private:
  template <class Value>
  std::span<Value> allocate(std::int64_t count);
  template <class Value>
  void expand(Array<Value>& array, const Shape& shape);
  template <class Index>
  std::span<const std::int64_t> copy(const void* data, std::int64_t runs, std::int64_t length,
                                     std::int64_t stride, std::int64_t first);

  const Run& run_;
  std::span<const std::string> names_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;
};

}  // namespace bagjit::ort
