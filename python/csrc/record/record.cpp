// Makes recorded gradients in backward, and brings them to `.grad`. `python` has what
// bagjit/_gradients/_deposit.py lists.
#include "../backward.hpp"
#include "../eager/given_tensors.hpp"
#include "calls.hpp"
#include "terms.hpp"

namespace bagjit::python {
namespace {

Object holding_of(PyObject* python, PyObject* table) {
  PyObject* const holding = value_at(attribute<"held">(python).get(), id_of(table).get());
  return holding == nullptr ? nullptr : shared(holding);
}

bool wants_record(PyObject* python, PyObject* table) {
  const Object holding = holding_of(python, table);
  if (!holding || flag<"averaged">(holding.get())) return false;
  const std::optional<ScalarType> type = float_type_of(attribute<"dtype">(table).get());
  return type && type != ScalarType::Double;
}

// Only a leaf has a `grad_dtype`, which may be None, and not in older PyTorch.
Object gradient_type_of(PyObject* python, PyObject* table) {
  if (flag<"has_grad_dtype">(python) && flag<"is_leaf">(table)) {
    if (Object type = attribute<"grad_dtype">(table); type.get() != Py_None) return type;
  }
  return attribute<"dtype">(table);
}

// Each batch is one feature of the table.
Object recorded_gradient(PyObject* python, PyObject* table, std::span<const Batch> batches,
                         bool by_freq) {
  const Object shape = attribute<"shape">(table);
  const Object parts = owned(PyList_New(0));
  if (by_freq) {  // the counts are this call's, not the whole step's
    Terms terms;
    for (const Batch& batch : batches) terms.add(batch, 0);
    const std::vector sizes = items_of(shape.get());
    auto [rows, values] = terms.sums(required_integer(sizes[0]), required_integer(sizes[1]), true);
    append(parts, new_part(batch_of_rows(indices_of(rows, "rows"), matrix_of(values, "values"))));
  } else {
    for (const Batch& batch : batches) append(parts, new_part(batch));
  }

  // Its class has the other fields' defaults, so its constructor is not needed.
  auto* const record_class = reinterpret_cast<PyTypeObject*>(attribute<"Record">(python).get());
  const Object record = owned(PyType_GenericNew(record_class, nullptr, nullptr));
  assign<"shape">(record.get(), shape.get());
  assign<"parts">(record.get(), parts.get());
  assign<"table_id">(record.get(), id_of(table).get());
  if (PyObject* const shard = shard_of(table)) assign<"shard">(record.get(), shard);

  // As `tensor_without_memory` does.
  const Object pytorch = attribute<"private">(python);
  Object gradient = call_method<"make_wrapper">(
      pytorch.get(), attribute<"RecordedGradient">(python).get(), shape.get(), Py_None, Py_None,
      Py_None, gradient_type_of(python, table).get(), attribute<"STRIDED">(pytorch.get()).get(),
      attribute<"CPU">(pytorch.get()).get());
  if (flag<"forbid_access">(pytorch.get())) {
    call_method<"forbid_access">(
        pytorch.get(), call_method<"storage_address">(pytorch.get(), gradient.get()).get(),
        attribute<"NO_MEMORY">(pytorch.get()).get());
  } else {
    call_method<"forbid_writing">(pytorch.get(), gradient.get());
  }
  assign<"record">(gradient.get(), record.get());
  return gradient;
}

// Accumulated batches are summed into one once they outweigh the dense gradient, or are many.
bool should_fold(PyObject* record) {
  constexpr std::int64_t fewest_parts = 4;
  constexpr std::int64_t most_parts = 256;
  constexpr std::int64_t fewest_bytes = 1 << 20;
  const Object parts = attribute<"parts">(record);
  const std::int64_t first = required_integer(attribute<"old_parts">(record).get());
  const std::int64_t last = PyList_Size(parts.get());
  if (last - first < fewest_parts) return false;
  std::int64_t bytes = 0;
  for (std::int64_t n = first; n < last; ++n)
    bytes += bytes_of_part(PyList_GetItem(parts.get(), n));
  std::int64_t dense_bytes = sizeof(float);
  for (PyObject* size : items_of(attribute<"shape">(record).get()))
    dense_bytes *= required_integer(size);
  return last - first >= most_parts || bytes >= std::max(dense_bytes, fewest_bytes);
}

// `added` is new, and so has nothing but parts.
void accumulate(PyObject* record, PyObject* added) {
  if (real_of(attribute<"scale">(record).get()) != 1 ||
      attribute<"dense">(record).get() != Py_None) {
    call_method<"add">(record, added);
    return;
  }
  call_method<"extend">(attribute<"parts">(record).get(), attribute<"parts">(added).get());
  if (should_fold(record)) call_method<"fold">(record);
}

bool is_unseen(PyObject* python, PyObject* table, PyObject* holding) {
  const Object hooks = call_method<"gradient_hooks">(attribute<"private">(python).get(), table);
  if (std::ranges::any_of(items_of(hooks.get()), is_true)) return false;
  if (!flag<"requires_grad">(table)) return false;
  if (attribute<"watched">(holding).get() == Py_None) {
    assign<"watched">(holding, call_method<"is_watched">(python, table).get());
  }
  return !flag<"watched">(holding);
}

}  // namespace

Object record(Arguments arguments) {
  const auto [python, plans, given_tensors, given_grads, given_needed] = unpack<5>(arguments);
  const Object objects = owned(PySequence_Tuple(given_tensors));
  std::vector<bool> needed = flags_in(given_needed);
  const Object gradients = owned(PyList_New(0));
  // A graph that is being traced has no table that an optimizer holds, and no values to read.
  std::optional<GivenTensors> tensors;
  std::optional<GivenTensors> grads;
  std::optional<Backward> backward;
  for (Py_ssize_t at = 0; at < std::ssize(needed); ++at) {
    PyObject* const table = PyTuple_GetItem(objects.get(), at);
    if (table == nullptr) throw PythonError{};
    std::vector<Batch> batches;
    if (needed[at] && wants_record(python, table)) {
      if (!backward) {
        backward.emplace(text_in(plans), tensors.emplace(objects.get(), true).readers,
                         grads.emplace(given_grads, true).readers);
      }
      batches = backward->batches_of(at);  // sample weights have none
    }
    if (backward && !batches.empty()) {
      append(gradients, recorded_gradient(python, table, batches, backward->by_freq(at)));
      needed[at] = false;
    } else {
      append(gradients, shared(Py_None));
    }
  }
  const Object left = tuple_of(
      std::ssize(needed), [&](Py_ssize_t at) { return shared(needed[at] ? Py_True : Py_False); });
  return owned(PyTuple_Pack(2, gradients.get(), left.get()));
}

// Autograd takes a dense gradient into an empty `.grad` with no copy. So the record of a table that
// expects one goes to `waiting`, and comes here again, with None for that, when the pass has ended.
Object deposit(Arguments arguments) {
  const auto [python, tables, gradients, may_write, waiting] = unpack<5>(arguments);
  const Object recorded = attribute<"RecordedGradient">(python);
  const Object changed = owned(PyList_New(0));
  const bool is_late = waiting == Py_None;
  bool any_waits = false;
  for (Py_ssize_t t = 0; t < PyList_Size(gradients); ++t) {
    PyObject* const gradient = PyList_GetItem(gradients, t);
    if (!has_type(gradient, recorded.get())) continue;
    const Object own = owned(PySequence_GetItem(tables, t));
    PyObject* const table = own.get();
    const Object holding = holding_of(python, table);
    if (holding) assign<"looked_up">(holding.get(), Py_True);
    if (!is_late && !(holding && is_true(may_write) && is_unseen(python, table, holding.get()))) {
      continue;
    }
    const Object earlier = attribute<"grad">(table);
    const Object record = attribute<"record">(gradient);
    if (has_type(earlier.get(), recorded.get())) {
      accumulate(attribute<"record">(earlier.get()).get(), record.get());
      append(changed, earlier);
    } else if (earlier.get() == Py_None) {
      if (is_late && holding) assign<"expects_dense">(holding.get(), Py_False);
      if (!is_late && t < PyList_Size(waiting) && flag<"expects_dense">(holding.get())) {
        PyList_SetItem(waiting, t, Py_NewRef(gradient));
        any_waits = true;
      } else {
        assign<"grad">(table, gradient);
      }
    } else if (!is_late) {
      continue;
    } else {
      if (values_of(earlier.get(), "a gradient")) {
        assign<"ordinary">(record.get(), earlier.get());
        assign<"every_row">(record.get(), Py_True);
      } else {
        call_method<"add_">(gradient, earlier.get());
      }
      assign<"grad">(table, gradient);
    }
    PyList_SetItem(gradients, t, Py_NewRef(Py_None));
  }
  if (PyList_Size(changed.get()) != 0) call_method<"increment_version">(python, changed.get());
  return shared(any_waits ? Py_True : Py_False);
}

Object is_due_to_fold(Arguments arguments) {
  return owned(PyBool_FromLong(should_fold(unpack<1>(arguments)[0]) ? 1 : 0));
}

}  // namespace bagjit::python
