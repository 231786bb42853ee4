// Reads a table's settings and a call's bags as PyTorch spells them. What is empty or false was not
// understood, and is left to the package's Python to run or to refuse.
#pragma once

#include "bagjit/prepared.hpp"
#include "operand.hpp"

namespace bagjit::python {

std::optional<Pooling> pooling_of(PyObject* mode);
[[nodiscard]] bool read_padding(PyObject* padding_idx, const Table& table, Feature& feature);

std::optional<Table> float_table_of(Operand& weight);
std::optional<Table> packed_table_of(Operand& weight, PyObject* layout, std::int64_t code,
                                     PyObject* width);

// The tensors of one feature, or of all in the flat layout.
struct Arrays {
  Operand indices, bags, sample_weights;

  [[nodiscard]] bool read(PyObject* given_indices, PyObject* given_bags, PyObject* given_weights);
  // Indices of one dimension with bags of this form, or of two without.
  [[nodiscard]] std::optional<FeatureInput> in_bags(Bags::Form form);
  // Each index is a bag.
  [[nodiscard]] FeatureInput one_each();
};

}  // namespace bagjit::python
