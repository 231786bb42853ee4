// A module's whole forward, and the work for each table of a node that siblings share.
// bagjit/_operations/_siblings.py describes rounds, slots and calls, and has what `python` lists.
#include <string>
#include <vector>

#include "../forward.hpp"
#include "../owned/calls.hpp"
#include "attributes.hpp"
#include "calls.hpp"
#include "given_tensors.hpp"

namespace bagjit::python {
namespace {

constexpr Py_ssize_t tensors_of_call = 4;

// Null if there is none. A tool's own dictionary may fetch a parameter when it is read.
Object weight_in(PyObject* own) {
  PyObject* const parameters = value_at(own, key<"_parameters">());
  if (parameters == nullptr || value_at(parameters, key<"weight">()) == nullptr) return nullptr;
  return owned(PyObject_GetItem(parameters, key<"weight">()));
}

// Null if the module has settings that only `bagjit.functional` follows.
Object plan_of_module(PyObject* python, PyObject* own, bool pools, bool has_bags) {
  const auto setting = [&](PyObject* name) { return PyDict_GetItem(own, name); };
  const std::array settings{pools ? setting(key<"mode">()) : Py_Ellipsis,
                            has_bags ? Py_True : Py_False,
                            pools ? setting(key<"include_last_offset">()) : Py_False,
                            setting(key<"padding_idx">()),
                            setting(key<"sparse">()),
                            setting(key<"scale_grad_by_freq">())};
  if (setting(key<"max_norm">()) != Py_None || std::ranges::count(settings, nullptr) != 0)
    return nullptr;
  const Object given =
      tuple_of(settings.size(), [&](Py_ssize_t at) { return shared(settings[at]); });
  Object plan =
      owned(PyObject_Call(attribute<"plan_of_table">(python).get(), given.get(), nullptr));
  return plan.get() == Py_None ? nullptr : std::move(plan);
}

// The sum over a call's inputs. Empty if one was made in inference mode, and so has no version.
std::optional<std::int64_t> version_of_inputs(PyObject* tensors) {
  std::int64_t sum = 0;
  for (Py_ssize_t at = 1; at < tensors_of_call; ++at) {
    PyObject* const input = PyTuple_GetItem(tensors, at);
    if (input == Py_None) continue;
    const Object version{PyObject_GetAttr(input, key<"_version">())};
    if (!version) {
      if (PyErr_ExceptionMatches(PyExc_RuntimeError) == 0) throw PythonError{};
      PyErr_Clear();
      return std::nullopt;
    }
    sum += PyLong_AsLongLong(version.get());
  }
  return sum;
}

// A copy of a model has only a placeholder for its rounds.
Object round_in(PyObject* python, PyObject* siblings) {
  Object rounds = owned(PySequence_GetItem(siblings, 0));
  if (const Object kind = attribute<"Rounds">(python); !has_type(rounds.get(), kind.get())) {
    rounds = call(kind.get());
    if (PySequence_SetItem(siblings, 0, rounds.get()) != 0) throw PythonError{};
  }
  return attribute<"round">(rounds.get());
}

// A module's place in the round that is under way in this thread.
class Seat {
 public:
  Seat(PyObject* python, PyObject* module, PyObject* siblings, const GivenTensors& tensors)
      : module_(module), tensors_(&tensors), round_(round_in(python, siblings)) {}

  // The node's output for the module if that fits, and otherwise a new one.
  Tensor output_for(Shape shape, ScalarType type) {
    if (PyObject* const slot = value_at(attribute<"free">(round_.get()).get(), id_.get())) {
      slot_ = shared(slot);
      if (has_same_table()) {
        Tensor output = tensor_of(item(1));
        if (output.sizes().equals(shape) && output.scalar_type() == type) return output;
      }
    }
    Tensor own = allocate(shape, type);
    slot_ =
        call_method<"slot_for">(round_.get(), module_, tensors_->object(0), to_python(own).get());
    return slot_.get() == Py_None ? own : tensor_of(item(1));
  }

  // Notes the call that has filled the node's output, and returns that. Null if it got a new one.
  Object take(PyObject* plan, std::int64_t version) {
    if (slot_.get() == Py_None) return nullptr;
    const Object noted = owned(
        PyTuple_Pack(3, plan, tensors_->tuple.get(), owned(PyLong_FromLongLong(version)).get()));
    if (PyDict_DelItem(attribute<"free">(round_.get()).get(), id_.get()) != 0 ||
        PyObject_SetItem(attribute<"calls">(round_.get()).get(), item(0), noted.get()) != 0) {
      throw PythonError{};
    }
    return shared(item(1));
  }

 private:
  [[nodiscard]] PyObject* item(Py_ssize_t at) const { return PyTuple_GetItem(slot_.get(), at); }

  [[nodiscard]] bool has_same_table() const {
    const Shape sizes = tensors_->readers[0].sizes();
    const auto has_size = [&](Py_ssize_t dim) {
      return integer_of(PyTuple_GetItem(item(3), dim)) == sizes[dim];
    };
    return item(2) == tensors_->object(0) && PyTuple_Size(item(3)) == 2 && has_size(0) &&
           has_size(1);
  }

  PyObject* module_;
  const GivenTensors* tensors_;
  Object round_;
  Object id_ = id_of(module_);
  Object slot_;
};

}  // namespace

Object look_up(Arguments arguments) {
  const auto [python, module, pools, indices, bags, weights] = unpack<6>(arguments);
  const Object own = owned(PyObject_GenericGetDict(module, nullptr));
  const Object text = plan_of_module(python, own.get(), is_true(pools), bags != Py_None);
  const Object table = text ? weight_in(own.get()) : nullptr;
  if (!table) return nullptr;
  GivenTensors tensors(
      owned(PyTuple_Pack(tensors_of_call, table.get(), indices, bags, weights)).get());
  if (!tensors.are_plain) return nullptr;
  const std::shared_ptr<const Plan> plan = plan_of(text_in(text.get()));

  const bool trains = tensors.need_gradients();
  PyObject* const siblings = trains ? value_at(own.get(), key<"_siblings">()) : nullptr;
  PyObject* const hooks = value_at(own.get(), key<"_backward_hooks">());
  const bool shares = siblings != nullptr && !plan->blocks[0].has_max && !needs_gradient(weights) &&
                      hooks != nullptr && !is_true(hooks) &&
                      is_true(call_method<"may_share_node">(python).get());
  const std::optional version = shares ? version_of_inputs(tensors.tuple.get()) : std::nullopt;
  std::optional<Seat> seat;
  if (version) seat.emplace(python, module, siblings, tensors);

  Forward forward(*plan, tensors.readers, trains, [&](Shape shape, ScalarType type) {
    return seat ? seat->output_for(shape, type) : allocate(shape, type);
  });
  std::vector<Tensor> found;
  without_gil([&] { found = forward.run(); });
  if (!trains) return to_python(found[0]);
  if (Object output = seat ? seat->take(text.get(), version.value()) : nullptr) return output;
  const Object results = tensors.results(text.get(), found, attribute<"attach">(python).get());
  return shared(PyTuple_GetItem(results.get(), 0));
}

Object new_slots(Arguments arguments) {
  PyObject* const expected = unpack<1>(arguments)[0];
  const Object pairs = owned(PyDict_Items(expected));
  const Object free = owned(PyDict_New());
  const Object shapes = owned(PyDict_New());
  const Object outputs = owned(PyList_New(0));
  const Object tables = owned(PyList_New(0));
  Integers sizes;
  for (Py_ssize_t at = 0; at < PyList_Size(pairs.get()); ++at) {
    PyObject* const id = PyTuple_GetItem(PyList_GetItem(pairs.get(), at), 0);
    PyObject* const known = PyTuple_GetItem(PyList_GetItem(pairs.get(), at), 1);
    const Object module = call(PyTuple_GetItem(known, 0));
    const Object weight =
        module.get() == Py_None
            ? nullptr
            : weight_in(owned(PyObject_GenericGetDict(module.get(), nullptr)).get());
    PyObject* const table = weight.get();
    // Autograd would run whatever made a table that is no leaf, even if nothing used it, and
    // likewise the hooks that follow a table's gradient.
    if (table == nullptr || !flag<"requires_grad">(table) || !flag<"is_leaf">(table) ||
        flag<"_post_accumulate_grad_hooks">(table)) {
      if (PyDict_DelItem(expected, id) != 0) throw PythonError{};
      continue;
    }
    const Object table_id = id_of(table);
    if (value_at(shapes.get(), table_id.get()) != nullptr)
      continue;  // it is tied to an earlier one
    const Object shape = attribute<"shape">(table);
    PyObject* const foreseen = PyTuple_GetItem(known, 1);
    sizes.resize(PyTuple_Size(foreseen));
    for (Py_ssize_t dim = 0; std::int64_t & size : sizes)
      size = integer_of(PyTuple_GetItem(foreseen, dim++)).value();
    const Object output =
        to_python(allocate(sizes, float_type_of(PyTuple_GetItem(known, 2)).value()));
    const Object number = owned(PyLong_FromSsize_t(PyList_Size(tables.get())));
    const Object slot = owned(PyTuple_Pack(4, number.get(), output.get(), table, shape.get()));
    if (PyDict_SetItem(free.get(), id, slot.get()) != 0 ||
        PyDict_SetItem(shapes.get(), table_id.get(), shape.get()) != 0) {
      throw PythonError{};
    }
    append(outputs, output);
    append(tables, shared(table));
  }
  return owned(PyTuple_Pack(4, free.get(), shapes.get(), outputs.get(), tables.get()));
}

// Autograd would free every call's inputs at once, so the node keeps and checks them itself.
Object reached_calls(Arguments arguments) {
  const auto [calls, grads, keeps_graph] = unpack<3>(arguments);
  std::string plans;
  std::vector<Py_ssize_t> reached;
  const Object tensors = owned(PyList_New(0));
  const Object own_grads = owned(PyList_New(0));
  for (Py_ssize_t number = 0; number < PyList_Size(calls); ++number) {
    const Object grad = owned(PySequence_GetItem(grads, number));
    if (grad.get() == Py_None) continue;
    const Object noted = shared(PyList_GetItem(calls, number));
    if (noted.get() == Py_None) {
      refuse(
          "Trying to backward through the graph a second time: a lookup's saved tensors have "
          "been freed. Specify retain_graph=True in the first call.");
    }
    PyObject* const own = PyTuple_GetItem(noted.get(), 1);
    if (version_of_inputs(own) != integer_of(PyTuple_GetItem(noted.get(), 2))) {
      refuse(
          "one of the variables needed for gradient computation has been modified by an "
          "inplace operation: the indices, offsets or sample weights of a lookup");
    }
    plans.append(plans.empty() ? "" : ";").append(text_in(PyTuple_GetItem(noted.get(), 0)));
    for (Py_ssize_t at = 0; at < tensors_of_call; ++at)
      append(tensors, shared(PyTuple_GetItem(own, at)));
    append(own_grads, grad);
    reached.push_back(number);
  }
  if (is_true(keeps_graph)) reached.clear();
  for (const Py_ssize_t number : reached) PyList_SetItem(calls, number, Py_NewRef(Py_None));
  const Object text = owned(PyUnicode_FromStringAndSize(plans.data(), std::ssize(plans)));
  return owned(PyTuple_Pack(3, text.get(), tensors.get(), own_grads.get()));
}

}  // namespace bagjit::python
