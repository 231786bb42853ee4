// A collection's tables, read from its modules on each call.
#pragma once

#include <vector>

#include "settings.hpp"

namespace bagjit::python {

struct Members {
  // One of each for each module.
  std::vector<Table> tables;
  std::vector<Feature> features;
  std::vector<Bags::Form> offsets_forms;
  ScalarType promoted = ScalarType::Undefined;
  bool trains = false;  // some table needs a gradient

  // False if a module has more to run than its sums. `kind_of` is that of
  // bagjit/nn/_members.py.
  [[nodiscard]] bool read(PyObject* modules, PyObject* kind_of);

 private:
  enum class Kind : std::uint8_t { other, bags, rows, packed_bags, packed_rows };

  [[nodiscard]] bool add(PyObject* module, Kind kind);
  // `own` holds the module's attributes.
  [[nodiscard]] bool add_floats(PyObject* own, Operand& weight, bool has_bags);
  [[nodiscard]] bool add_packed(PyObject* own, PyObject* buffers, Operand& weight);
  void keep(const Table& table, ScalarType type, bool includes_last_offset);

  std::vector<Operand> alive_;
};

}  // namespace bagjit::python
