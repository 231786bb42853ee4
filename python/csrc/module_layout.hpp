// The `layout` tensor of a quantized module, which bagjit/nn/_quantized_layout.py describes.
#pragma once

#include "tensors.hpp"

namespace bagjit::python {

// The format, and the scale that the layout holds now. `code` and `width` are those that the caller
// pools by: a layout that was overwritten with others is refused.
Packing packing_in(const TensorMemory& layout, std::int64_t code, std::int64_t width);

// The settings in a code.
inline Pooling pooling_in(std::int64_t code) { return static_cast<Pooling>(code >> 8 & 15); }
inline bool is_unpooled(std::int64_t code) { return pooling_in(code) == Pooling::none; }
inline bool has_last_offset(std::int64_t code) { return (code >> 12 & 1) != 0; }
inline std::optional<std::int64_t> padding_in(std::int64_t code) {
  return code >> 16 == 0 ? std::nullopt : std::optional((code >> 16) - 1);
}

}  // namespace bagjit::python
