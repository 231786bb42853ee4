// A quantized table in a file: a uint8 `weight`, with its layout in the metadata.
#pragma once

#include <map>
#include <string>

#include "source.hpp"

namespace bagjit::cli {

std::map<std::string, std::string> packed_metadata(const Array& table);

bool has_packed_table(const Source& source);

// The file's `weight`, which stays quantized if it is and no flag asks for another type.
Array read_pooled_table(const Source& source);

}  // namespace bagjit::cli
