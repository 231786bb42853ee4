// One step of a fused optimizer. `python` is a Step of bagjit/optim/_step.py.
#include <cmath>
#include <deque>
#include <list>
#include <unordered_map>

#include "bagjit/error.hpp"
#include "calls.hpp"
#include "table_group.hpp"

namespace bagjit::python {
namespace {

static_assert(state_version == 2, "raise STATE_VERSION in bagjit/optim/_settings.py too");

Rule rule_named(PyObject* wanted) {
  for (int code = 0; code <= static_cast<int>(Rule::ftrl); ++code) {
    if (is_text(wanted, name(static_cast<Rule>(code)))) return static_cast<Rule>(code);
  }
  refuse("rule: is not an optimizer");
}

struct GroupSettings {
  Optimizer optimizer;
  std::optional<double> max_grad_norm;
  bool splits = false;
  Object given;  // equal for groups with the same settings
};

// From what `_settings.for_library` gives. A setting that is absent or None keeps its default.
GroupSettings settings_of(Object given) {
  const auto value = [&](PyObject* name) {
    PyObject* const found = value_at(given.get(), name);
    return found == nullptr ? Py_None : found;
  };
  const auto read = [&](PyObject* name, auto& real) {
    if (PyObject* const found = value(name); found != Py_None) real = real_of(found);
  };
  GroupSettings settings;
  Optimizer& own = settings.optimizer;
  own.rule = rule_named(value(key<"rule">()));
  read(key<"lr">(), own.lr);
  read(key<"eps">(), own.eps);
  read(key<"beta">(), own.eps);
  read(key<"beta1">(), own.beta1);
  read(key<"beta2">(), own.beta2);
  read(key<"eta">(), own.eta);
  read(key<"momentum">(), own.momentum);
  read(key<"weight_decay">(), own.weight_decay);
  read(key<"clip">(), own.clip);
  read(key<"max_row_norm">(), own.max_row_norm);
  read(key<"dampening">(), own.dampening);
  read(key<"initial_accumulator_value">(), own.initial_accumulator_value);
  read(key<"lr_decay">(), own.lr_decay);
  read(key<"l1">(), own.l1);
  read(key<"l2">(), own.l2);
  read(key<"max_grad_norm">(), settings.max_grad_norm);
  own.decay = is_text(value(key<"decay">()), "decoupled") ? Decay::decoupled : Decay::l2;
  own.rounding =
      is_text(value(key<"rounding">()), "stochastic") ? Rounding::stochastic : Rounding::nearest;
  own.seed = PyLong_AsUnsignedLongLongMask(value(key<"seed">()));
  own.nesterov = is_true(value(key<"nesterov">()));
  own.maximize = is_true(value(key<"maximize">()));
  own.eps_before_correction = is_true(value(key<"eps_before_correction">()));
  settings.splits = is_text(value(key<"rounding">()), "split");
  settings.given = std::move(given);
  return settings;
}

struct Update {
  const GroupSettings* settings;
  PyObject* parameter;
  Handle weight;
  TrainedTable table{};
  std::array<std::optional<Handle>, 4> state{};  // what `table` views
  Object new_state = nullptr;                    // replaces the parameter's, if it does step
  Object record = nullptr;                       // null for an ordinary dense gradient
  Object parts = nullptr;                        // null for none
  Object dense = nullptr;                        // null for none
  double scale = 1;
  bool clamps = false;
  bool is_undamped = false;  // as in PyTorch, a momentum starts as the whole gradient
};

// False if the parameter or its state is not as these settings need it.
bool read_state(Update& update, PyObject* state, bool trusts) {
  if (state == nullptr) return false;
  const std::optional<ScalarType> own_type = float_type_of(dtype_of(update.parameter).get());
  const std::optional<Format> format = float_format(own_type.value_or(ScalarType::Double));
  const bool splits = update.settings->splits;
  std::int32_t device = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(update.weight.get(), &device));
  if (device != aoti_torch_device_type_cpu() || format == Format::fp64 ||
      (splits && format == Format::fp16))
    return false;
  auto* next = update.state.data();
  bool fits = true;
  // Two columns tell a value for each row from one for each weight.
  const auto read = [&]<class Element>(std::span<Element>& view, PyObject* given, const char* name,
                                       ScalarType type, std::int64_t of_two_columns) {
    if (of_two_columns == 0) return;
    fits = fits && given != nullptr;
    if (!fits) return;
    const Handle& array = next++->emplace(given);
    if (!trusts && of_two_columns > 0) {
      const Shape sizes = sizes_of(array.get());
      const Shape wanted = sizes_of(update.weight.get());
      fits = of_two_columns == 2 ? sizes.equals(wanted)
                                 : product(sizes) == rows_and_width(wanted).first;
    }
    if (fits) view = elements_of<Element>(array, type, name);
  };
  const StateSize size = state_size(update.settings->optimizer.rule, 1, 2);
  PyObject* const halves = value_at(state, key<"low_half">());
  const bool has_halves = splits && format == Format::bf16;
  TrainedTable& table = update.table;
  std::span<std::int64_t> steps;
  read(steps, value_at(state, key<"step">()), "step", ScalarType::Long, -1);
  read(table.first_moment, value_at(state, key<"first_moment">()), "first_moment",
       ScalarType::Float, size.first_moment);
  read(table.second_moment, value_at(state, key<"second_moment">()), "second_moment",
       ScalarType::Float, size.second_moment);
  read(table.low_halves, halves, "low_half", ScalarType::Short, has_halves ? 2 : 0);
  if (fits && steps.size() != 1) refuse("step: must hold one number");
  table.steps = steps.data();
  return fits && has_halves == (halves != nullptr);
}

struct WithoutGradients {
  bool were_enabled = aoti_torch_grad_mode_is_enabled();
  WithoutGradients() { aoti_torch_grad_mode_set_enabled(false); }
  ~WithoutGradients() { aoti_torch_grad_mode_set_enabled(were_enabled); }
};

class OptimizerStep {
 public:
  explicit OptimizerStep(PyObject* python) : python_(python) {
    // A tensor's hash is a call of Python.
    for (PyObject* item : items_of(state_items_.get()))
      states_[PyTuple_GetItem(item, 0)] = PyTuple_GetItem(item, 1);
  }

  void add_group(PyObject* group, PyObject* given) {
    const GroupSettings& settings = settings_.emplace_back(settings_of(shared(given)));
    const Object listed = owned(PyObject_GetItem(group, key<"params">()));
    for (PyObject* parameter :
         items_of(kept_.emplace_back(owned(PySequence_Tuple(listed.get()))).get())) {
      const std::int64_t position = positions_++;
      const Object gradient = attribute<"grad">(parameter);
      if (gradient.get() == Py_None) continue;
      Update& update = updates_.emplace_back(Update{&settings, parameter, Handle(parameter)});
      PyObject* const state = states_[parameter];
      if (!read_state(update, state, false)) {
        update.new_state = call_method<"state_for">(python_, parameter, group);
        if (!read_state(update, update.new_state.get(), true)) refuse("the state is incomplete");
        update.is_undamped = state == nullptr || value_at(state, key<"first_moment">()) == nullptr;
      }
      update.table.id = position;
      PyObject* const shard = shard_of(parameter);
      if (shard != nullptr) {
        update.table.id = optional_integer(attribute<"table_id">(shard).get()).value_or(position);
        update.table.first_row = required_integer(attribute<"first_row">(shard).get());
      }
      read_gradient(update, gradient.get(), shard != nullptr);
    }
  }

  void take() {
    if (dense_table_ != nullptr) call_method<"note_dense">(python_, dense_table_);
    const bool clips = std::ranges::any_of(settings_, [](const GroupSettings& settings) {
      return settings.max_grad_norm.has_value();
    });
    double norm = 0;
    for (std::size_t u = 0; clips && u < updates_.size(); ++u)
      norm = std::hypot(norm, norm_of(updates_[u]));
    const Object skipped = attribute<"skipped">(python_);
    for (Update& update : updates_) {
      if (PySet_Contains(skipped.get(), id_of(update.parameter).get()) != 1) place(update, norm);
    }
    // The largest first, so that the others find their working memory there.
    calls_.sort(
        [](const Call& a, const Call& b) { return a.tables.lookups() > b.tables.lookups(); });
    for (Call& call : calls_) {
      call.tables.list_dense_rows();
      if (&call != &calls_.front()) without_gil([&] { call.tables.check(); });
    }
    const Object stepped = attribute<"stepped">(python_);
    for (Call& call : calls_) {
      without_gil([&] { call.tables.step(); });
      for (const Update* update : call.updates) append(stepped, shared(update->parameter));
      for (const Update* update : call.updates) {
        if (update->new_state)
          call_method<"__setitem__">(all_states_.get(), update->parameter, update->new_state.get());
      }
    }
  }

 private:
  struct Call {
    TableGroup tables;
    std::vector<const Update*> updates{};
  };

  void read_gradient(Update& update, PyObject* gradient, bool is_shard) {
    const Object id = id_of(update.parameter);
    PyObject* const found = value_at(held_.get(), id.get());
    const Object holding = found == nullptr ? nullptr : shared(found);
    const bool is_agreed = PyDict_GetItem(agreed_.get(), id.get()) != nullptr;
    update.clamps = update.settings->optimizer.clip.has_value();
    if (!is_agreed && has_type(gradient, recorded_.get())) {
      update.record = attribute<"record">(gradient);
      update.scale = real_of(attribute<"scale">(update.record.get()).get());
      if (update.scale < 0 || attribute<"dense">(update.record.get()).get() != Py_None)
        update.record = nullptr;
    } else if (!is_agreed && !is_shard && holding && !flag<"averaged">(holding.get())) {
      const std::optional<Values> values = values_of(gradient, "a gradient");
      const std::optional<Format> format =
          values ? float_format(values->memory.type) : std::nullopt;
      if (format && format != Format::fp64) update.dense = shared(gradient);
    }
    if (!update.record && !update.dense) {
      update.record = call_method<"record_of">(python_, update.parameter, gradient);
      update.scale = real_of(attribute<"scale">(update.record.get()).get());
    }
    if (update.record) read_record(update, update.record.get());
    if (update.dense && holding && update.settings->optimizer.lr != 0 &&
        flag<"looked_up">(holding.get())) {
      dense_table_ = update.parameter;
      assign<"expects_dense">(holding.get(), Py_True);
    }
  }

  static void read_record(Update& update, PyObject* record) {
    update.clamps =
        update.clamps && update.scale != 0 && !flag<"clamped">(attribute<"shard">(record).get());
    if (update.clamps && flag<"folded">(record)) {
      const Object message = owned(PyUnicode_FromFormat(
          "clip = %S: must be set before backward, since the accumulated gradients of the bags "
          "have been summed",
          value_at(update.settings->given.get(), key<"clip">())));
      PyErr_SetObject(PyExc_RuntimeError, message.get());
      throw PythonError{};
    }
    if (Object parts = attribute<"parts">(record); is_true(parts.get()))
      update.parts = std::move(parts);
    if (Object dense = attribute<"ordinary">(record); dense.get() != Py_None)
      update.dense = std::move(dense);
    if (!update.parts || !update.dense || update.clamps) return;
    // A table with a dense term alone is stepped in one sweep, with no sorting.
    const Tensor dense = tensor_of(update.dense.get());
    if (dense.scalar_type() != ScalarType::Float) return;
    Terms(update.parts.get()).add_to(dense);
    assign<"parts">(record, owned(PyList_New(0)).get());
    assign<"old_parts">(record, owned(PyLong_FromLong(0)).get());
    update.parts = nullptr;
  }

  double norm_of(const Update& update) const {
    if (update.dense) values_of(update.dense.get(), "a gradient");
    if (shard_of(update.parameter) != nullptr || !update.parts == !update.dense) {
      const Object order = owned(PyLong_FromLong(2));
      return real_of(call_method<"norm">(update.record.get(), order.get()).get());
    }
    const auto [rows, width] = rows_and_width(sizes_of(update.weight.get()));
    const Object values = update.dense
                              ? shared(update.dense.get())
                              : to_python(Terms(update.parts.get()).sums(rows, width).second);
    return update.scale * real_of(call_method<"norm">(python_, values.get()).get());
  }

  // The library takes all parameters that share their settings at once.
  void place(Update& update, double norm) {
    const GroupSettings& settings = *update.settings;
    Optimizer own = settings.optimizer;
    own.grad_scale = update.scale;
    if (settings.max_grad_norm)
      own.grad_scale *= std::min(*settings.max_grad_norm / (norm + 1e-6), 1.0);
    if (!std::isfinite(own.grad_scale * norm))
      refuse("the gradients' norm is not finite, so it cannot be clipped");
    // The kernel clamps before it scales.
    own.clip = update.clamps ? std::optional(*own.clip / update.scale) : std::nullopt;
    if (update.is_undamped) own.dampening = 0;
    const bool sweeps =
        update.dense && !update.parts && can_sweep(own, tensor_of(update.parameter));
    auto call = std::ranges::find_if(calls_, [&](const Call& other) {
      const Optimizer& theirs = other.tables.optimizer();
      return sweeps == other.tables.sweeps() && std::ssize(other.updates) < max_tables / 2 &&
             own.lr == theirs.lr && own.grad_scale == theirs.grad_scale &&
             own.clip == theirs.clip && own.dampening == theirs.dampening &&
             PyObject_RichCompareBool(settings.given.get(), other.updates[0]->settings->given.get(),
                                      Py_EQ) == 1;
    });
    if (call == calls_.end()) call = calls_.insert(call, Call{TableGroup(own, sweeps)});
    if (calls_.size() == 1) call->tables.reserve(updates_.size());
    call->updates.push_back(&update);
    call->tables.add(update.weight, update.table, update.parts.get(),
                     update.dense ? OptionalTensor(tensor_of(update.dense.get())) : std::nullopt);
  }

  PyObject* python_;
  Object held_ = attribute<"held">(python_);
  Object recorded_ = attribute<"recorded_class">(python_);
  Object agreed_ = attribute<"agreed_tables">(python_);
  Object all_states_ = attribute<"states">(python_);
  Object state_items_ = owned(PySequence_Tuple(call_method<"items">(all_states_.get()).get()));
  std::unordered_map<PyObject*, PyObject*> states_;
  std::vector<Object> kept_;
  std::list<GroupSettings> settings_;
  std::deque<Update> updates_;
  std::list<Call> calls_;
  std::int64_t positions_ = 0;
  PyObject* dense_table_ = nullptr;  // one that was looked up, and has a dense gradient
};

}  // namespace

Object moments_of(Arguments arguments) {
  const StateSize size = state_size(rule_named(unpack<1>(arguments)[0]), 1, 2);
  return owned(Py_BuildValue("ll", size.first_moment, size.second_moment));
}

Object step(Arguments arguments) {
  const auto [python, groups, settings] = unpack<3>(arguments);
  const WithoutGradients guard;
  try {
    OptimizerStep step(python);
    const std::vector own = items_of(settings);
    for (std::size_t g = 0; PyObject * group : items_of(groups)) step.add_group(group, own.at(g++));
    step.take();
  } catch (const Error& error) {  // as from an operator
    if (error.code() == ErrorCode::bad_index) throw;
    refuse(error.what());
  }
  return nullptr;
}

}  // namespace bagjit::python
