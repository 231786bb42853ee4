// What the metadata of a model file or a delta says: all but the rows. docs/model-files.md has the
// format.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "bagjit/model.hpp"

namespace bagjit::files {

enum class Keying : std::uint8_t { rows, row_map, hashed, ids };

// What no delta can change.
struct TableForm {
  std::string name;
  Format format = Format::fp32;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  Keying keying = Keying::rows;
  std::int64_t map_size = 0;  // of its row map
  std::uint64_t map_hash = 0;

  bool operator==(const TableForm&) const = default;
  [[nodiscard]] std::string tensor(const char* part) const {
    return name.empty() ? part : name + "." + part;
  }
};

struct StoredTable : TableForm {
  float scale = 1;
  std::int64_t used_rows = 0;  // that have an id
  std::uint64_t hash = 0;      // the sum of its rows' hashes
};

struct Description {
  std::vector<StoredTable> tables;
  std::vector<ModelFeature> features;
  std::uint64_t version = 0;
  std::optional<std::uint64_t> base{};  // makes it a delta's, which describes its result
};

using Metadata = std::map<std::string, std::string>;

// Its length does not depend on the hashes or the versions.
Metadata to_metadata(const Description& description);
// Throws FormatError. Checks each field by itself.
Description from_metadata(const Metadata& metadata);

// Why a description's tables and features do not fit together, or nothing.
std::optional<std::string> inconsistency(const Description& description);

std::string hexadecimal(std::uint64_t number);

}  // namespace bagjit::files
