#include "index_arrays.hpp"

#include <algorithm>
#include <array>

namespace bagjit::python {
namespace {

// Neighbouring columns share cache lines, so each gives this many rows before any gives more.
constexpr std::int64_t rows_at_once = 64;

struct Strided {
  IndexArray array;
  std::array<std::int64_t, 2> strides;

  [[nodiscard]] bool has_gaps() const {
    return array.values.size > 1 && ((array.columns > 1 && strides[1] != 1) ||
                                     (array.rows > 1 && strides[0] != array.columns));
  }
};

std::int64_t bytes_of(IndexType type) { return std::int64_t{2} << static_cast<int>(type); }

std::optional<IndexType> native_type(ScalarType type) {
  if (type == ScalarType::Long) return IndexType::int64;
  if (type == ScalarType::Int) return IndexType::int32;
  if (type == ScalarType::Short) return IndexType::int16;
  return std::nullopt;
}

Strided whole(TensorList& tensors, std::int64_t at) {
  const auto [data, scalar_type, sizes, strides] = tensors.memory(at);
  const std::int64_t dims = std::ssize(sizes);
  const std::int64_t rows = dims == 0 ? 1 : sizes[0];
  const std::int64_t columns = dims == 2 ? sizes[1] : 1;
  const std::optional<IndexType> type = native_type(scalar_type);
  if (!type || dims < 1 || dims > 2)
    return {{tensors.indices(at), dims, rows, columns}, {columns, 1}};
  return {{{data, *type, rows * columns}, dims, rows, columns}, {strides[0], strides.back()}};
}

Strided piece_of(Strided matrix, const LookupPlan::Array& piece) {
  IndexArray& array = matrix.array;
  const bool drops = piece.length == LookupPlan::absent;
  const std::int64_t length = drops ? 1 : piece.length;
  std::int64_t& size = piece.dim == 0 ? array.rows : array.columns;
  if (array.dims != 2 || piece.dim < 0 || piece.dim > 1 || piece.start < 0 || length < 0 ||
      length > size - piece.start) {
    refuse("the indices have fewer rows or columns than those that the model was captured with");
  }
  size = length;
  array.values.size = array.rows * array.columns;
  if (array.values.size != 0) {
    array.values.data = static_cast<const std::byte*>(array.values.data) +
                        piece.start * matrix.strides[piece.dim] * bytes_of(array.values.type);
  }
  if (drops) array.dims = 1;
  if (drops && piece.dim == 0) {
    std::swap(array.rows, array.columns);
    matrix.strides[0] = matrix.strides[1];
  }
  return matrix;
}

struct Copy {
  Strided source;
  std::size_t array;
  std::byte* target;
};

template <class Index>
void copy_rows(const Copy& copy, std::int64_t first) {
  const auto [array, strides] = copy.source;
  const auto* source = static_cast<const Index*>(array.values.data);
  auto* target = reinterpret_cast<Index*>(copy.target);
  const std::int64_t last = std::min(first + rows_at_once, array.rows);
  for (std::int64_t column = 0; column < array.columns; ++column) {
    for (std::int64_t row = first; row < last; ++row)
      target[row * array.columns + column] = source[row * strides[0] + column * strides[1]];
  }
}

}  // namespace

IndexArrays::IndexArrays(std::span<const LookupPlan::Array> arrays, TensorList& tensors) {
  arrays_.reserve(arrays.size());
  std::vector<Copy> copies;
  std::int64_t count = 0;
  std::int64_t rows = 0;
  Strided tensor{};
  std::optional<std::int64_t> last_tensor;
  for (const LookupPlan::Array& named : arrays) {
    if (named.tensor != last_tensor) tensor = whole(tensors, named.tensor);
    last_tensor = named.tensor;
    const Strided own = named.dim == LookupPlan::absent ? tensor : piece_of(tensor, named);
    require_within_limit(own.array.values.size, "indices");
    if (own.has_gaps()) {
      copies.push_back({own, arrays_.size(), nullptr});
      count += own.array.values.size;
      rows = std::max(rows, own.array.rows);
    }
    arrays_.push_back(own.array);
  }
  if (copies.empty()) return;

  // NOLINTNEXTLINE(*-avoid-c-arrays)
  copies_ = std::make_unique_for_overwrite<std::byte[]>(count * sizeof(std::int64_t));
  for (std::byte* next = copies_.get(); Copy & copy : copies) {
    arrays_[copy.array].values.data = copy.target = next;
    next += copy.source.array.values.size * sizeof(std::int64_t);
  }
  constexpr std::array by_type{copy_rows<std::int16_t>, copy_rows<std::int32_t>,
                               copy_rows<std::int64_t>};
  for (std::int64_t first = 0; first < rows; first += rows_at_once) {
    for (const Copy& copy : copies)
      by_type[static_cast<int>(copy.source.array.values.type)](copy, first);
  }
}

}  // namespace bagjit::python
