// Rows that stand in for some of a table's, while those are being rewritten in place.
#pragma once

#include "ids/id_index.hpp"

namespace bagjit {

class RowStore;

struct Overlay {
  // From an id, if the table has a map of them, or else from a stored row. A place of `count`
  // stands for an id that has lost its row.
  IdIndex places;
  const void* rows = nullptr;  // dense
  std::int64_t count = 0;
  const void* default_row = nullptr;  // if it is among them

  // A table that is not in memory always has an overlay, even one that is empty.
  const RowStore* store = nullptr;  // of the other rows
  std::int64_t table = 0;           // its number there
  bool is_empty = false;
};

}  // namespace bagjit
