#include "array.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "bagjit/convert.hpp"
#include "bagjit/runtime.hpp"
#include "settings.hpp"

namespace bagjit::cli {
namespace {

double held = 0;  // the bytes that are allocated now

constexpr std::size_t line = 64;

// Huge pages, handed out in order.
class Block {
 public:
  static constexpr std::size_t shared_bytes = 64U << 20U;

  explicit Block(std::size_t bytes) : memory_(bytes), bytes_(bytes) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { held -= static_cast<double>(taken_); }

  [[nodiscard]] std::size_t room() const { return bytes_ - taken_; }

  void* take(std::size_t bytes) {
    held += static_cast<double>(bytes);
    return static_cast<std::byte*>(memory_.data()) + std::exchange(taken_, taken_ + bytes);
  }

 private:
  TableMemory memory_;
  std::size_t bytes_;
  std::size_t taken_ = 0;
};

// Small arrays share a block. With a huge page each, thousands of tiny tables would fill a machine.
std::shared_ptr<Block> shared_block(std::size_t needed) {
  static std::weak_ptr<Block> last;
  auto block = last.lock();
  if (!block || block->room() < needed) last = block = std::make_shared<Block>(Block::shared_bytes);
  return block;
}

std::int64_t product(std::span<const std::int64_t> extents) {
  return std::accumulate(extents.begin(), extents.end(), std::int64_t{1}, std::multiplies());
}

std::string mebibytes(double bytes) {
  const std::string text = std::to_string(bytes / (1U << 20U));
  return text.substr(0, text.find('.')) + " MiB";
}

template <class Integer>
std::int64_t load(const void* data, std::int64_t position) {
  Integer value = 0;
  std::memcpy(&value, static_cast<const std::byte*>(data) + position * sizeof value, sizeof value);
  return value;
}

}  // namespace

std::string to_text(const Shape& shape) {
  std::string text;
  for (const std::int64_t extent : shape)
    text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

bool is_packed(Format format) { return std::ranges::count(packed_formats, format) != 0; }

std::string dtype_of(Format format) {
  return is_packed(format) ? "U8" : name_in(std::array{"F32", "BF16", "F16", "F64"}, format);
}

double bytes_of(Format format, std::int64_t rows, std::int64_t width) {
  return static_cast<double>(rows) * static_cast<double>(row_bytes(format, width));
}

void require_memory(double bytes) {
  const double machine = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  if (held + bytes > machine) {
    throw std::runtime_error("the workload is too large: it needs at least " +
                             mebibytes(held + bytes) + " of memory, and this machine has " +
                             mebibytes(machine));
  }
}

std::shared_ptr<void> allocate(const Shape& shape, std::int64_t element_bytes) {
  auto bytes = static_cast<double>(element_bytes);  // exact up to any machine's memory
  for (const std::int64_t extent : shape) bytes *= static_cast<double>(extent);
  require_memory(bytes);
  // An empty array still gets an address, since a null one means "absent".
  const std::size_t size = (std::max<std::size_t>(bytes, 1) + line - 1) / line * line;
  const auto block =
      size > Block::shared_bytes / 8 ? std::make_shared<Block>(size) : shared_block(size);
  return {block, block->take(size)};
}

Array::Array(Format format, Shape shape) : format_(format), shape_(std::move(shape)) {
  // A many-table output may be wider than any one table.
  stride_bytes_ = is_packed(format) ? row_bytes(format, width()) : width() * row_bytes(format, 1);
  const auto memory = allocate({rows()}, stride_bytes_);
  owner_ = memory;
  data_ = mutable_data_ = memory.get();
}

Array::Array(Format format, Shape shape, const void* data, std::int64_t stride_bytes,
             std::shared_ptr<const void> owner)
    : format_(format),
      shape_(std::move(shape)),
      stride_bytes_(stride_bytes),
      owner_(std::move(owner)),
      data_(data) {}

std::int64_t Array::rows() const { return product(std::span(shape_).first(shape_.size() - 1)); }

Matrix Array::matrix() const { return {data_, format_, rows(), width(), stride_bytes_}; }

Vector Array::vector() const { return {data_, format_, *this ? product(shape_) : 0}; }

MutableMatrix Array::mutable_matrix() const {
  if (!*this) return {};
  return {mutable_data_, format_, rows(), width(), stride_bytes_};
}

MutableVector Array::mutable_vector() const { return {mutable_data_, format_, vector().size}; }

safetensors::Tensor Array::tensor() const {
  Shape shape = shape_;
  if (is_packed(format_)) shape.back() = stride_bytes_;
  const auto bytes = static_cast<std::size_t>(rows() * stride_bytes_);
  return {dtype_of(format_), shape, {static_cast<const std::byte*>(data_), bytes}};
}

Array Array::as(Format format, const Execution& execution) const {
  if (!*this || format == format_) return *this;
  Array result(format, shape_);
  if (is_packed(format)) {
    quantize(matrix(), result.mutable_matrix(), execution);
  } else {
    convert(vector(), result.mutable_vector(), execution);
  }
  return result;
}

Array Array::writable() const {
  if (mutable_data_ != nullptr) return *this;
  Array copy(format_, shape_);
  std::ranges::copy(tensor().data, static_cast<std::byte*>(copy.mutable_data_));
  return copy;
}

Integers Integers::zeros(Shape shape) {
  const auto memory = allocate(shape, sizeof(std::int64_t));
  const std::span values(static_cast<std::int64_t*>(memory.get()), product(shape));
  return {.shape = std::move(shape), .view = values, .values = values, .owner = memory};
}

std::int64_t Integers::at(std::int64_t position) const {
  if (view.type == IndexType::int16) return load<std::int16_t>(view.data, position);
  if (view.type == IndexType::int32) return load<std::int32_t>(view.data, position);
  return load<std::int64_t>(view.data, position);
}

}  // namespace bagjit::cli
