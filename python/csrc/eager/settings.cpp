#include "settings.hpp"

#include "../module_layout.hpp"

namespace bagjit::python {

std::optional<Pooling> pooling_of(PyObject* mode) {
  if (is_text(mode, "sum")) return Pooling::sum;
  if (is_text(mode, "mean")) return Pooling::mean;
  if (is_text(mode, "max")) return Pooling::max;
  return std::nullopt;
}

bool read_padding(PyObject* padding_idx, const Table& table, Feature& feature) {
  if (padding_idx == Py_None) return true;
  const std::int64_t rows = table.row_map ? std::ssize(*table.row_map) : table.weight.rows;
  const std::optional<std::int64_t> row = integer_of(padding_idx);
  if (!row || *row < -rows || *row >= rows) return false;
  feature.padding_idx = *row < 0 ? *row + rows : *row;
  return true;
}

std::optional<Table> float_table_of(Operand& weight) {
  if (weight.dims() != 2 || !float_format(weight.type()) || weight.sizes()[1] > max_width) {
    return std::nullopt;
  }
  return weight.matrix();
}

std::optional<Table> packed_table_of(Operand& weight, PyObject* layout, std::int64_t code,
                                     PyObject* width) {
  const std::optional<std::int64_t> columns = integer_of(width);
  if (weight.dims() == 3) weight.squeeze_last();  // see bagjit/_pytorch/_packed_rows.py
  const std::optional<Values> described = values_of(layout, "layout");
  if (!columns || weight.dims() != 2 || !described) return std::nullopt;
  return weight.packed_table(packing_in(described->memory, code, *columns), *columns);
}

bool Arrays::read(PyObject* given_indices, PyObject* given_bags, PyObject* given_weights) {
  return indices.read(given_indices) && bags.read_optional(given_bags) &&
         sample_weights.read_optional(given_weights) &&
         (!sample_weights || sample_weights.sizes().equals(indices.sizes()));
}

std::optional<FeatureInput> Arrays::in_bags(Bags::Form form) {
  if (bags ? indices.dims() != 1 || bags.dims() != 1 : indices.dims() != 2) return std::nullopt;
  FeatureInput input = one_each();
  input.bags = bags ? Bags{.form = form, .values = bags.indices()}
                    : Bags::fixed(indices.sizes()[0], indices.sizes()[1]);
  return input;
}

FeatureInput Arrays::one_each() {
  return {indices.indices(), Bags::fixed(indices.count(), 1), sample_weights.vector()};
}

}  // namespace bagjit::python
