// A quantized table in a file: a uint8 `weight`, with its layout in the metadata.
#pragma once

#include <map>
#include <string>

#include "source.hpp"

namespace bagjit::cli {

std::map<std::string, std::string> packed_metadata(const Array& table);

bool has_packed_table(const Source& source);

// Without metadata, as PyTorch saves it, --format names the layout and the rows' size gives the
// width.
Array read_packed_table(const Source& source);

}  // namespace bagjit::cli
