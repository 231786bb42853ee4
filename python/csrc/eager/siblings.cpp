// A module's whole forward, and the work for each table of a node that siblings share.
// bagjit/_operations/_siblings.py describes rounds and calls, and has what `python` lists.
#include <deque>
#include <functional>
#include <numeric>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "../forward.hpp"
#include "../owned/calls.hpp"
#include "attributes.hpp"
#include "calls.hpp"
#include "given_tensors.hpp"
#include "watchers.hpp"

namespace bagjit::python {
namespace {

constexpr Py_ssize_t tensors_of_call = 4;
constexpr std::int64_t most_output_values = 1 << 20;  // since a node's are all made at once
constexpr std::int64_t most_brief_values = 1 << 13;
constexpr const char* round_kind = "bagjit.Round";

// Null if there is none. A tool's own dictionary may fetch a parameter when it is read.
Object weight_in(PyObject* own) {
  PyObject* const parameters = value_at(own, key<"_parameters">());
  PyObject* const weight = parameters == nullptr ? nullptr : value_at(parameters, key<"weight">());
  if (weight == nullptr) return nullptr;
  if (PyDict_CheckExact(parameters)) return shared(weight);
  return owned(PyObject_GetItem(parameters, key<"weight">()));
}

// Null if the module has settings that only `bagjit.functional` follows.
Object plan_of_module(PyObject* python, PyObject* own, bool pools, bool has_bags) {
  const auto setting = [&](PyObject* name) { return PyDict_GetItemWithError(own, name); };
  const std::array settings{pools ? setting(key<"mode">()) : Py_Ellipsis,
                            has_bags ? Py_True : Py_False,
                            pools ? setting(key<"include_last_offset">()) : Py_False,
                            setting(key<"padding_idx">()),
                            setting(key<"sparse">()),
                            setting(key<"scale_grad_by_freq">())};
  if (setting(key<"max_norm">()) != Py_None || std::ranges::count(settings, nullptr) != 0)
    return nullptr;
  // Neighbours are mostly alike. `kept` keeps the other two alive.
  static std::array<PyObject*, 6> last_settings{};
  static PyObject *last_plan = nullptr, *kept = nullptr;
  if (settings == last_settings) return shared(last_plan);
  const Object given =
      tuple_of(settings.size(), [&](Py_ssize_t at) { return shared(settings[at]); });
  Object plan =
      owned(PyObject_Call(attribute<"plan_of_table">(python).get(), given.get(), nullptr));
  if (plan.get() == Py_None) return nullptr;
  const Object former(
      std::exchange(kept, owned(PyTuple_Pack(2, plan.get(), given.get())).release()));
  last_settings = settings;
  last_plan = plan.get();
  return plan;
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

// A module's place in the rounds of one thread.
struct Seat {
  PyObject* address;        // its module's
  Seat* next = nullptr;     // the one whose call last followed its own
  Object module = nullptr;  // a weak reference, or null if no call is expected
  Integers shape{};
  ScalarType type = ScalarType::Undefined;
  // These are set while the node has an output for it that no call has filled.
  Object output = nullptr, calls = nullptr;
  OptionalTensor values = std::nullopt;
  PyObject* table = nullptr;
  Py_ssize_t number = 0;

  Object take() {
    values.reset();
    calls.reset();
    return std::move(output);
  }
  // Notes the call that has filled the output, and returns that.
  Object take_for(PyObject* plan, PyObject* tensors, std::int64_t version) {
    Object noted = owned(PyTuple_Pack(3, plan, tensors, owned(PyLong_FromLongLong(version)).get()));
    PyList_SetItem(calls.get(), number, noted.release());
    return take();
  }
  void withdraw_if_free() {
    if (take()) module.reset();
  }
};

class Round {
 public:
  // Null if the call needs a node of its own. Its output has this shape and type.
  Seat* seat_for(PyObject* python, PyObject* rounds, PyObject* module, const GivenTensors& tensors,
                 Shape shape, ScalarType type) {
    PyObject* const table = tensors.object(0);
    // While its node lives, autograd expects a table's former shape.
    if (const auto known = place_of(table); known != tables_.end() && known->address == table &&
                                            !tensors.readers[0].sizes().equals(known->shape)) {
      close(false);
    }
    Seat& seat = seat_of(module);
    if (!std::exchange(is_open_, true) && is_true(call_method<"begin">(python, rounds).get())) {
      if (seat.module && !shape.equals(seat.shape)) resize(Integers(seat.shape), shape);
      make_node(python, rounds);
    }
    if (seat.output && seat.table == table && seat.type == type && shape.equals(seat.shape))
      return &seat;
    seat.withdraw_if_free();
    if ((!seat.module || call(seat.module.get()).get() != module) &&
        is_true(call_method<"is_small">(python, module, table).get())) {
      seat.module = owned(PyWeakref_NewRef(module, nullptr));
      seat.shape.assign(shape.begin(), shape.end());
      seat.type = type;
    }
    return nullptr;
  }

  void close(bool forgets) {
    for (Seat& seat : seats_) {
      seat.withdraw_if_free();
      if (forgets) seat.module.reset();
    }
    is_open_ = false;
    tables_.clear();
  }

 private:
  struct NodeTable {
    PyObject* address;
    std::array<std::int64_t, 2> shape;
  };

  std::vector<NodeTable>::iterator place_of(PyObject* table) {
    return std::ranges::lower_bound(tables_, table, {}, &NodeTable::address);
  }

  // Calls mostly come in the last round's order, which spares a search.
  Seat& seat_of(PyObject* module) {
    Seat* seat = last_ != nullptr ? last_->next : nullptr;
    if (seat == nullptr || seat->address != module) {
      Seat*& own = by_module_[module];
      seat = own = own != nullptr ? own : &seats_.emplace_back(Seat{module});
      if (last_ != nullptr) last_->next = seat;
    }
    return *(last_ = seat);
  }

  // The batch has changed, so the others' outputs will change as the first one has.
  void resize(const Integers& former, Shape now) {
    for (Seat& seat : seats_) {
      const std::size_t dims = std::min({former.size(), now.size(), seat.shape.size()});
      for (std::size_t dim = 0; dim + 1 < dims; ++dim) {
        if (seat.shape[dim] == former[dim]) seat.shape[dim] = now[dim];
      }
    }
  }

  // Null if the node can have no output for it.
  static Object table_of(const Seat& seat, PyObject* hooked) {
    const double values =
        std::accumulate(seat.shape.begin(), seat.shape.end(), 1.0, std::multiplies{});
    const Object module = call(seat.module.get());
    if (module.get() == Py_None || values > most_output_values) return nullptr;
    Object weight = weight_in(owned(PyObject_GenericGetDict(module.get(), nullptr)).get());
    PyObject* const table = weight.get();
    // Autograd would run whatever made a table that is no leaf, even if nothing used it. A hook
    // that follows a table's gradient may count on its coming early.
    const bool fits = table != nullptr && is_plain_tensor(table) && flag<"requires_grad">(table) &&
                      flag<"is_leaf">(table) && !flag<"_post_accumulate_grad_hooks">(table);
    const bool is_hooked = PySet_Size(hooked) != 0 &&
                           PySet_Contains(hooked, owned(PyLong_FromVoidPtr(table)).get()) != 0;
    return fits && !is_hooked ? std::move(weight) : nullptr;
  }

  void make_node(PyObject* python, PyObject* rounds) {
    std::vector<std::pair<Seat*, Object>> chosen;
    chosen.reserve(seats_.size());
    const Object hooked = attribute<"with_hooked_lookups">(python);
    for (Seat& seat : seats_) {
      Object table = seat.module ? table_of(seat, hooked.get()) : nullptr;
      if (!table) {
        seat.module.reset();
      } else if (auto known = place_of(table.get());
                 known == tables_.end() || known->address != table.get()) {
        const Handle own(table.get());
        const Shape sizes = sizes_of(own.get());
        known = tables_.insert(known, {table.get(), {}});
        std::copy_n(sizes.begin(), std::min(sizes.size(), 2UL), known->shape.begin());
        chosen.emplace_back(&seat, std::move(table));
      }  // otherwise it is tied to an earlier one
    }
    if (chosen.size() < 2) return tables_.clear();
    std::vector<Tensor> values;
    values.reserve(chosen.size());
    const Object outputs = tuple_of(std::ssize(chosen), [&](Py_ssize_t at) {
      return to_python(
          values.emplace_back(allocate(chosen[at].first->shape, chosen[at].first->type)));
    });
    const Object tables =
        tuple_of(std::ssize(chosen), [&](Py_ssize_t at) { return std::move(chosen[at].second); });
    const Object calls = call_method<"new_node">(python, rounds, outputs.get(), tables.get());
    for (Py_ssize_t at = 0; at < std::ssize(chosen); ++at) {
      Seat& seat = *chosen[at].first;
      seat.output = shared(PyTuple_GetItem(outputs.get(), at));
      seat.calls = shared(calls.get());
      seat.values = std::move(values[at]);
      seat.table = PyTuple_GetItem(tables.get(), at);
      seat.number = at;
    }
  }

  bool is_open_ = false;
  std::deque<Seat> seats_;
  std::unordered_map<PyObject*, Seat*> by_module_;
  Seat* last_ = nullptr;
  std::vector<NodeTable> tables_;  // sorted by address
};

// Not while hooks take saved tensors, as a checkpoint's do, in backward, or under a wrapper.
bool may_share_node(PyObject* obstacles) {
  return obstacles != Py_None && call(PyTuple_GetItem(obstacles, 0), Py_False).get() == Py_None &&
         required_integer(call(PyTuple_GetItem(obstacles, 1)).get()) < 0 &&
         attribute<"_active_ddp_module">(PyTuple_GetItem(obstacles, 2)).get() == Py_None;
}

// A copy of a model has only a placeholder for its rounds.
Object rounds_in(PyObject* python, PyObject* siblings) {
  Object rounds = owned(PySequence_GetItem(siblings, 0));
  if (!PyAnySet_CheckExact(rounds.get())) return rounds;
  rounds = call_method<"Rounds">(python);
  if (PySequence_SetItem(siblings, 0, rounds.get()) != 0) throw PythonError{};
  return rounds;
}

}  // namespace

Object look_up(Arguments arguments) {
  const auto [python, watchers, obstacles, module, pools, indices, bags, weights] =
      unpack<8>(arguments);
  if (has_watcher(watchers)) return nullptr;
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
                      hooks != nullptr && !is_true(hooks) && may_share_node(obstacles);
  const std::optional version = shares ? version_of_inputs(tensors.tuple.get()) : std::nullopt;
  const Object rounds = version ? rounds_in(python, siblings) : nullptr;
  const Object capsule = rounds ? attribute<"round">(rounds.get()) : nullptr;
  Round* const round = capsule ? &inside<Round>(capsule.get(), round_kind) : nullptr;

  Seat* seat = nullptr;
  bool is_brief = false;  // giving up the interpreter's lock would take longer
  const auto output_for = [&, python = python, module = module](Shape shape, ScalarType type) {
    is_brief = (tensors.readers[1].count() + shape[0]) * shape.back() <= most_brief_values;
    if (round != nullptr)
      seat = round->seat_for(python, rounds.get(), module, tensors, shape, type);
    return seat != nullptr ? seat->values.value() : allocate(shape, type);
  };
  Forward forward(*plan, tensors.readers, trains, std::cref(output_for));
  std::vector<Tensor> found;
  if (is_brief) {
    found = forward.run();
  } else {
    without_gil([&] { found = forward.run(); });
  }
  if (!trains) return to_python(found[0]);
  if (seat != nullptr && seat->output)  // a signal's handler may have ended the round
    return seat->take_for(text.get(), tensors.tuple.get(), version.value());
  const Object results = tensors.results(text.get(), found, attribute<"attach">(python).get());
  return shared(PyTuple_GetItem(results.get(), 0));
}

Object new_round(Arguments /*none*/) { return capsule_of(Round(), round_kind); }

Object close_round(Arguments arguments) {
  const auto [round, forgets] = unpack<2>(arguments);
  inside<Round>(round, round_kind).close(is_true(forgets));
  return nullptr;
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
