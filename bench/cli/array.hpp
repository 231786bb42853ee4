// Arrays with a shape, in the program's own memory or in a mapped file's.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "bagjit/execution.hpp"
#include "bagjit/views.hpp"
#include "files/safetensors.hpp"

namespace bagjit::cli {

using Shape = std::vector<std::int64_t>;

std::string to_text(const Shape& shape);
bool is_packed(Format format);
// The format's safetensors type: "U8" if it is packed.
std::string dtype_of(Format format);

// As a double, which no size overflows. Throws if the format cannot pack that width.
double bytes_of(Format format, std::int64_t rows, std::int64_t width);
// Fails if the machine could not hold this much more, rather than be killed on touching it.
void require_memory(double bytes);
// Zeroed memory, on huge pages where the system grants them.
std::shared_ptr<void> allocate(const Shape& shape, std::int64_t element_bytes);

// Floats or quantized rows. The last extent is the width, and the others make up the rows.
class Array {
 public:
  Array() = default;  // absent
  Array(Format format, Shape shape);
  Array(Format format, Shape shape, const void* data, std::int64_t stride_bytes,
        std::shared_ptr<const void> owner);

  explicit operator bool() const { return !shape_.empty(); }
  [[nodiscard]] Format format() const { return format_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::int64_t width() const { return shape_.back(); }
  [[nodiscard]] std::int64_t rows() const;

  [[nodiscard]] Matrix matrix() const;
  [[nodiscard]] Vector vector() const;
  // Null for a file's array, which is never written.
  [[nodiscard]] MutableMatrix mutable_matrix() const;
  [[nodiscard]] MutableVector mutable_vector() const;
  [[nodiscard]] safetensors::Tensor tensor() const;

  // Converted or quantized, unless it has that format already.
  [[nodiscard]] Array as(Format format, const Execution& execution) const;
  // A copy, if it is a file's.
  [[nodiscard]] Array writable() const;

 private:
  Format format_ = Format::fp32;
  Shape shape_;
  std::int64_t stride_bytes_ = 0;
  std::shared_ptr<const void> owner_;
  const void* data_ = nullptr;
  void* mutable_data_ = nullptr;
};

struct Integers {
  Shape shape{};
  Indices view{};
  std::span<std::int64_t> values{};  // empty for a file's
  std::shared_ptr<const void> owner{};

  static Integers zeros(Shape shape);
  [[nodiscard]] std::int64_t at(std::int64_t position) const;
};

}  // namespace bagjit::cli
