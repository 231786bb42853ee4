// Makes recorded gradients in backward, and brings them to `.grad`. `python` has what
// bagjit/_gradients/_deposit.py lists.
#include "../backward.hpp"
#include "../eager/given_tensors.hpp"
#include "../eager/sole_backward.hpp"
#include "calls.hpp"
#include "terms.hpp"

namespace bagjit::python {
namespace {

Object holding_of(PyObject* held, PyObject* table) {
  PyObject* const holding = value_at(held, id_of(table).get());
  return holding == nullptr ? nullptr : shared(holding);
}

class Recorder {
 public:
  explicit Recorder(PyObject* python) : python_(python) {}

  // Null unless the table gets a record.
  [[nodiscard]] Object holding_for(PyObject* table) const {
    Object holding = holding_of(held_.get(), table);
    if (!holding || flag<"averaged">(holding.get())) return nullptr;
    const std::optional<ScalarType> type = float_type_of(dtype_of(table).get());
    return type && type != ScalarType::Double ? std::move(holding) : nullptr;
  }

  // Each batch is one feature of the table.
  Object gradient_of(PyObject* table, PyObject* holding, std::array<std::int64_t, 2> sizes,
                     std::span<const Batch> batches, bool by_freq) {
    auto [gradient, record] = empty_gradient(table, holding, sizes);
    const Object parts = attribute<"parts">(record.get());
    if (by_freq) {  // the counts are this call's, not the whole step's
      Terms terms;
      for (const Batch& batch : batches) terms.add(batch, 0);
      auto [rows, sums] = terms.sums(sizes[0], sizes[1], true);
      append(parts, new_part(batch_of_rows(indices_of(rows, "rows"), matrix_of(sums, "sums"))));
    } else {
      for (const Batch& batch : batches) append(parts, parts_.add(batch));
    }
    assign<"table_id">(record.get(), id_of(table).get());
    if (PyObject* const shard = shard_of(table)) assign<"shard">(record.get(), shard);
    return std::move(gradient);
  }

  void finish() { parts_.finish(); }

 private:
  // With its record. The spare one serves if it fits, since a new one costs more than a small step.
  std::pair<Object, Object> empty_gradient(PyObject* table, PyObject* holding,
                                           std::array<std::int64_t, 2> sizes) const {
    const Object type = gradient_type_of(table);
    if (Object spare = attribute<"spare">(holding); spare.get() != Py_None) {
      assign<"spare">(holding, Py_None);
      Object record = attribute<"record">(spare.get());
      const Object shape = attribute<"shape">(record.get());
      const auto size = [&](int dim) {
        return required_integer(PyTuple_GetItem(shape.get(), dim));
      };
      if (sizes == std::array{size(0), size(1)} && dtype_of(spare.get()) == type)
        return {std::move(spare), std::move(record)};
    }
    const Object shape = attribute<"shape">(table);
    // Its class has the other fields' defaults, so its constructor is not needed.
    Object record = owned(
        PyType_GenericNew(reinterpret_cast<PyTypeObject*>(record_class_.get()), nullptr, nullptr));
    assign<"shape">(record.get(), shape.get());
    assign<"parts">(record.get(), owned(PyList_New(0)).get());
    // With a field of its own it never becomes a spare, which a later step could not change.
    if (is_true(call_method<"in_inference_mode">(python_).get()))
      assign<"folded">(record.get(), Py_False);
    Object gradient = tensor_without_memory(shape.get(), type.get());
    assign<"record">(gradient.get(), record.get());
    return {std::move(gradient), std::move(record)};
  }

  // Only a leaf has a `grad_dtype`, which may be None, and not in older PyTorch.
  Object gradient_type_of(PyObject* table) const {
    Object type(has_grad_dtype_ ? PyObject_GetAttr(table, key<"grad_dtype">()) : nullptr);
    if (!type && PyErr_ExceptionMatches(PyExc_RuntimeError) != 0) PyErr_Clear();
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return type && type.get() != Py_None ? std::move(type) : dtype_of(table);
  }

  // As its namesake in Python.
  Object tensor_without_memory(PyObject* shape, PyObject* type) const {
    const Object owner = attribute<"private">(python_);
    PyObject* const pytorch = owner.get();
    Object tensor = call_method<"make_wrapper">(
        pytorch, attribute<"RecordedGradient">(python_).get(), shape, Py_None, Py_None, Py_None,
        type, attribute<"STRIDED">(pytorch).get(), attribute<"CPU">(pytorch).get());
    const Object storage = call_method<"storage_address">(pytorch, tensor.get());
    call_method<"forbid_access">(pytorch, storage.get(), attribute<"NO_MEMORY">(pytorch).get());
    return tensor;
  }

  PyObject* python_;
  PartMaker parts_;
  bool has_grad_dtype_ = flag<"has_grad_dtype">(python_);
  Object held_ = attribute<"held">(python_);
  Object record_class_ = attribute<"Record">(python_);
};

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

bool is_unseen(PyObject* python, PyObject* hooks_of, PyObject* epoch, PyObject* table,
               PyObject* holding) {
  const Object hooks = call(hooks_of, table);
  if (std::ranges::any_of(items_of(hooks.get()), is_true)) return false;
  if (!flag<"requires_grad">(table)) return false;
  if (required_integer(attribute<"unwatched_in">(holding).get()) == required_integer(epoch))
    return true;
  if (is_true(call_method<"is_watched">(python, table).get())) return false;
  assign<"unwatched_in">(holding, epoch);
  return true;
}

struct Deposit {
  Py_ssize_t at;
  Object table;
  Object gradient;
  Object holding;
  Object earlier;  // a recorded `.grad` that it is to join
};

// The records that nobody expects from autograd. Those that have waited were examined before.
std::vector<Deposit> unseen_records(PyObject* python, PyObject* tables, PyObject* gradients,
                                    bool may_write, bool is_late) {
  const Object recorded = attribute<"RecordedGradient">(python);
  const Object held = attribute<"held">(python);
  const Object hooks_of = attribute<"gradient_hooks">(attribute<"private">(python).get());
  const Object epoch = call_method<"hook_epoch">(python);
  std::vector<Deposit> unseen;
  unseen.reserve(PyList_Size(gradients));
  for (Py_ssize_t at = 0; at < PyList_Size(gradients); ++at) {
    PyObject* const gradient = PyList_GetItem(gradients, at);
    if (!has_type(gradient, recorded.get())) continue;
    Object table = owned(PySequence_GetItem(tables, at));
    Object holding = holding_of(held.get(), table.get());
    if (holding) assign<"looked_up">(holding.get(), Py_True);
    if (is_late || (holding && may_write &&
                    is_unseen(python, hooks_of.get(), epoch.get(), table.get(), holding.get()))) {
      unseen.push_back({at, std::move(table), shared(gradient), std::move(holding), nullptr});
    }
  }
  return unseen;
}

// Takes each record out of `gradients`, unless autograd must add it. True if any now waits.
bool place(PyObject* python, std::span<Deposit> deposits, PyObject* gradients, PyObject* waiting) {
  const Object recorded = attribute<"RecordedGradient">(python);
  const Object pytorch = attribute<"private">(python);
  const SoleBackward sole(pytorch.get());
  if (!sole.holds()) return false;
  const bool is_late = waiting == Py_None;
  bool any_waits = false;
  for (auto& [at, table, gradient, holding, joined] : deposits) {
    Object earlier = attribute<"grad">(table.get());
    if (has_type(earlier.get(), recorded.get())) {
      joined = std::move(earlier);
    } else if (earlier.get() == Py_None) {
      if (is_late && holding) assign<"expects_dense">(holding.get(), Py_False);
      if (!is_late && at < PyList_Size(waiting) && flag<"expects_dense">(holding.get())) {
        PyList_SetItem(waiting, at, Py_NewRef(gradient.get()));
        any_waits = true;
      } else {
        assign<"grad">(table.get(), gradient.get());
      }
    } else if (is_late && values_of(earlier.get(), "a gradient")) {
      const Object record = attribute<"record">(gradient.get());
      assign<"ordinary">(record.get(), earlier.get());
      assign<"every_row">(record.get(), Py_True);
      assign<"grad">(table.get(), gradient.get());
    } else {
      continue;
    }
    PyList_SetItem(gradients, at, Py_NewRef(Py_None));
  }
  return any_waits;
}

// Whether `object` is the only way to it, and it has this many attributes.
bool is_unshared(const Object& object, Py_ssize_t references, Py_ssize_t attributes) {
  return Py_REFCNT(object.get()) == references &&
         attribute<"__weakref__">(object.get()).get() == Py_None &&
         PyDict_Size(owned(PyObject_GenericGetDict(object.get(), nullptr)).get()) == attributes;
}

// Empties a gradient that is still as `Recorder` made it, and that nobody can see again.
bool make_spare(const Object& gradient) {
  if (!is_unshared(gradient, 1, 1)) return false;
  TORCH_ERROR_CODE_CHECK(torch_set_requires_grad(Handle(gradient.get()).get(), false));
  const Object record = attribute<"record">(gradient.get());
  const Object parts = attribute<"parts">(record.get());
  return is_unshared(record, 2, 3) && Py_REFCNT(parts.get()) == 2 &&
         PyList_SetSlice(parts.get(), 0, PY_SSIZE_T_MAX, nullptr) == 0;
}

}  // namespace

Object record(Arguments arguments) {
  const auto [python, plans, given_tensors, given_grads, given_needed] = unpack<5>(arguments);
  const Object objects = owned(PySequence_Tuple(given_tensors));
  std::vector<bool> needed = flags_in(given_needed);
  const Object gradients = owned(PyList_New(std::ssize(needed)));
  // A graph that is being traced has no table that an optimizer holds, and no values to read.
  std::optional<GivenTensors> tensors;
  std::optional<GivenTensors> grads;
  std::optional<Backward> backward;
  Recorder recorder(python);
  std::vector<Batch> batches;
  for (Py_ssize_t at = 0; at < std::ssize(needed); ++at) {
    PyObject* const table = PyTuple_GetItem(objects.get(), at);
    if (table == nullptr) throw PythonError{};
    const Object holding = needed[at] ? recorder.holding_for(table) : nullptr;
    if (holding && !backward) {
      backward.emplace(text_in(plans), tensors.emplace(objects.get(), true).readers,
                       grads.emplace(given_grads, true).readers);
    }
    const bool by_freq = holding && backward.value().batches_of(at, batches);
    if (holding && !batches.empty()) {  // sample weights have none
      const Shape sizes = tensors.value().readers[at].sizes();
      PyList_SetItem(
          gradients.get(), at,
          recorder.gradient_of(table, holding.get(), {sizes[0], sizes[1]}, batches, by_freq)
              .release());
      needed[at] = false;
    } else {
      PyList_SetItem(gradients.get(), at, Py_NewRef(Py_None));
    }
  }
  recorder.finish();
  const Object left = tuple_of(
      std::ssize(needed), [&](Py_ssize_t at) { return shared(needed[at] ? Py_True : Py_False); });
  return owned(PyTuple_Pack(2, gradients.get(), left.get()));
}

// Autograd takes a dense gradient into an empty `.grad` with no copy. So the record of a table that
// expects one goes to `waiting`, and comes here again, with None for that, when the pass has ended.
Object deposit(Arguments arguments) {
  const auto [python, tables, gradients, may_write, waiting] = unpack<5>(arguments);
  std::vector<Deposit> deposits =
      unseen_records(python, tables, gradients, is_true(may_write), waiting == Py_None);
  const bool any_waits = !deposits.empty() && place(python, deposits, gradients, waiting);
  const Object changed = owned(PyList_New(0));
  for (const Deposit& each : deposits) {  // only now, since this may call Python
    if (!each.earlier) continue;
    accumulate(attribute<"record">(each.earlier.get()).get(),
               attribute<"record">(each.gradient.get()).get());
    append(changed, each.earlier);
  }
  if (PyList_Size(changed.get()) != 0) call_method<"increment_version">(python, changed.get());
  return shared(any_waits ? Py_True : Py_False);
}

Object clear_gradients(Arguments arguments) {
  const auto [python, groups] = unpack<2>(arguments);
  const Object recorded = attribute<"RecordedGradient">(python);
  const Object held = attribute<"held">(python);
  for (PyObject* group : items_of(groups)) {
    const Object listed = owned(PyObject_GetItem(group, key<"params">()));
    const Object parameters = owned(PySequence_Tuple(listed.get()));
    for (PyObject* parameter : items_of(parameters.get())) {
      const Object gradient = attribute<"grad">(parameter);
      const Py_ssize_t references = Py_REFCNT(gradient.get());
      assign<"grad">(parameter, Py_None);
      // PyTorch gives up its reference to the object when C++ has no more use for the tensor.
      if (!has_type(gradient.get(), recorded.get()) || Py_REFCNT(gradient.get()) == references)
        continue;
      const Object holding = holding_of(held.get(), parameter);
      if (holding && make_spare(gradient)) assign<"spare">(holding.get(), gradient.get());
    }
  }
  return nullptr;
}

Object is_due_to_fold(Arguments arguments) {
  return owned(PyBool_FromLong(should_fold(unpack<1>(arguments)[0]) ? 1 : 0));
}

}  // namespace bagjit::python
