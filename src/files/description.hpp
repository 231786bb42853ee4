// What the metadata of a model file or a delta says: all but the rows. docs/model-files.md has the
// format.
#pragma once

#include <algorithm>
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
  std::int64_t rows = 0;  // but for a table with ids, whose capacity this is
  std::int64_t width = 0;
  Keying keying = Keying::rows;
  std::int64_t map_size = 0;  // of its row map
  std::uint64_t map_hash = 0;
  bool default_row = false;

  bool operator==(const TableForm&) const = default;
  [[nodiscard]] std::string tensor(const char* part) const {
    return name.empty() ? part : name + "." + part;
  }
};

struct StoredTable : TableForm {
  float scale = 1;
  std::int64_t used_rows = 0;  // that have an id
  std::uint64_t hash = 0;      // the sum of the hashes of the rows that a file holds
  bool only_used = false;      // whether those are only the used rows, and any default row

  // The rows that a whole file holds: some from the first on, and then any default row.
  [[nodiscard]] std::int64_t leading_rows() const { return only_used ? used_rows : rows; }
  [[nodiscard]] std::int64_t stored_rows() const { return leading_rows() + (default_row ? 1 : 0); }
  [[nodiscard]] bool holds(std::int64_t row) const {
    return row < leading_rows() || (default_row && row == rows - 1);
  }
  [[nodiscard]] std::int64_t row_at(std::int64_t position) const {
    return position < leading_rows() ? position : rows - 1;
  }
  [[nodiscard]] std::int64_t position_of(std::int64_t row) const {
    return std::min(row, leading_rows());
  }
};

// Stands for the bytes of a tensor that is no table's.
struct Blob {
  std::int64_t bytes = 0;
  std::uint64_t hash = 0;

  bool operator==(const Blob&) const = default;
};

struct StoredFeature {
  std::string name;
  Feature feature{};  // without its position weights
  bool include_last_offset = false;
  bool sequence = false;
  std::optional<Blob> position_weights{};
};

struct StoredAttachment {
  std::string name;
  Blob blob{};

  bool operator==(const StoredAttachment&) const = default;
  [[nodiscard]] std::string tensor() const { return name + ".attachment"; }
};

struct Description {
  std::vector<StoredTable> tables;
  std::vector<StoredFeature> features;
  std::uint64_t version = 0;
  std::optional<std::uint64_t> base{};          // makes it a delta's, which describes its result
  std::vector<StoredAttachment> attachments{};  // in the order of their names
  std::optional<std::uint64_t> delta_hash{};    // lets a delta be checked without its base
  std::int64_t format_version = 0;  // of the file that it was read from, or the least to write
};

using Metadata = std::map<std::string, std::string>;

// Its length does not depend on the hashes or the versions.
Metadata to_metadata(const Description& description);
// Throws FormatError. Checks each field by itself.
Description from_metadata(const Metadata& metadata);

// Why a description's tables and features do not fit together, or nothing.
std::optional<std::string> inconsistency(const Description& description);

// As the metadata spells them.
const char* name_of(Pooling pooling);
const char* name_of(Keying keying);
std::string hexadecimal(std::uint64_t number);

}  // namespace bagjit::files
