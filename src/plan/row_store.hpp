// Holds the rows of tables that are not in memory whole, and finds their addresses for one run.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/arena.hpp"

namespace bagjit {

class RowStore {
 public:
  // Set in a lookup that has its address already. `find` only clears it.
  static constexpr std::int64_t settled = std::int64_t{1} << 62;

  // Some lookups of one table, which start as rows and end as addresses. Negative ones stay.
  struct Lookups {
    std::int64_t table = 0;
    std::span<std::int64_t> rows;
    std::int64_t found = 0;
    std::int64_t missing = 0;
  };

  // Settles those whose rows are at hand. Threads may share a run's lookups among them.
  virtual void find(std::span<Lookups> some) const noexcept = 0;
  // Then one of these takes them all. The first reads the missing rows, into `arena` if need be.
  virtual void fetch(std::span<const Lookups> all, Arena& arena) const = 0;
  // This only has the system start to read them.
  virtual void ask_for(std::span<const Lookups> all, Arena& arena) const = 0;

 protected:
  ~RowStore() = default;
};

}  // namespace bagjit
