// The parts of a recorded gradient. Each is a capsule with a copy of one feature's batch.
#pragma once

#include <utility>
#include <vector>

#include "../eager/attributes.hpp"
#include "../owned/calls.hpp"
#include "bagjit/backward.hpp"

namespace bagjit::python {

// Later changes to what a batch views do not reach its part, once `finish` has been called.
class PartMaker {
 public:
  Object add(const Batch& batch);
  void finish();

 private:
  std::vector<std::pair<std::byte*, Matrix>> strided_;  // the gradients that are yet to be copied
};

Object new_part(const Batch& batch);
std::int64_t bytes_of_part(PyObject* part);

// The terms of some tables' gradients, as the library takes them. It keeps them alive.
class Terms {
 public:
  Terms() = default;
  explicit Terms(PyObject* parts) { add(parts, 0); }

  // Each takes a table's terms in one run.
  void add(PyObject* parts, std::int64_t table);
  void add(Batch batch, std::int64_t table);

  // The touched rows of table 0 in ascending order, and their gradients in fp32.
  std::pair<Tensor, Tensor> sums(std::int64_t rows, std::int64_t width, bool by_freq = false);
  void add_to(const Tensor& dense);

  std::vector<Batch> batches;

 private:
  void widen(Matrix& gradient);

  std::vector<Object> parts_;
  std::vector<Tensor> widened_;
};

inline Batch batch_of_rows(const Indices& rows, const Matrix& values) {
  return {.lookups = {.indices = rows, .pooling = Pooling::none}, .grad_output = values};
}

// Borrowed from a tensor's attributes. Null for a whole table.
inline PyObject* shard_of(PyObject* table) {
  return value_at(attribute<"__dict__">(table).get(), key<"_bagjit_shard">());
}

}  // namespace bagjit::python
