// The last step of translation for tables that a RowStore holds.
#pragma once

#include "ids/overlay.hpp"
#include "plan/row_store.hpp"
#include "plan/tables.hpp"

namespace bagjit {

// Null unless a store holds the table.
inline const RowStore* store_of(const TableShape& table) {
  return table.keys != nullptr && table.keys->overlay != nullptr ? table.keys->overlay->store
                                                                 : nullptr;
}

// For a block that `translate_block` wrote, and that is used before `arena` ends.
inline void fetch_block(const TableShape& table, std::span<std::int64_t> rows, Arena& arena) {
  const RowStore* const store = store_of(table);
  if (store == nullptr) return;
  RowStore::Lookups lookups{table.keys->overlay->table, rows};
  store->find({&lookups, 1});
  store->fetch({&lookups, 1}, arena);
}

}  // namespace bagjit
