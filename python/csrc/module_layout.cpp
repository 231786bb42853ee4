#include "module_layout.hpp"

namespace bagjit::python {
namespace {

constexpr std::int64_t newest_layout = 4;
constexpr std::int64_t format_bits = 255;
constexpr std::int64_t pruned_bit = 1 << 13;

}  // namespace

Packing packing_in(const TensorMemory& layout, std::int64_t code, std::int64_t width) {
  if (layout.type != ScalarType::Long || layout.sizes.size() != 1 || layout.sizes[0] != 3)
    refuse("layout: must be the three int64 values of a quantized table");
  const auto* values = static_cast<const std::int64_t*>(layout.data);
  const std::int64_t version = values[0];
  const std::int64_t saved_code = values[layout.strides[0]];
  const std::int64_t scale_and_width = values[2 * layout.strides[0]];
  // Version 1 has no settings, and versions before 4 do not say that a table is pruned.
  const bool agrees = version == 1 ? saved_code == (code & format_bits)
                                   : (saved_code | (code & pruned_bit)) == code;
  if (version < 1 || version > newest_layout || !agrees ||
      (scale_and_width & 0xffffffff) != width) {
    refuse(
        "a quantized table now holds a state with another format, width, mode, "
        "include_last_offset, padding_idx or row_map: give that state to the module's "
        "load_state_dict, and capture the module again if this is a captured program");
  }
  return Packing((code & format_bits) | (scale_and_width >> 32 << 8));
}

}  // namespace bagjit::python
