// The `layout` tensor of a quantized module, which bagjit/nn/_quantized_layout.py describes.
#pragma once

#include "tensors.hpp"

namespace bagjit::python {

// The format, and the scale that the layout holds now. `code` and `width` are those that the caller
// pools by: a layout that was overwritten with others is refused.
Packing packing_in(const TensorMemory& layout, std::int64_t code, std::int64_t width);

// Whether the code is that of a QuantizedEmbedding.
bool is_unpooled(std::int64_t code);

}  // namespace bagjit::python
