#include "members.hpp"

#include <algorithm>

#include "../module_layout.hpp"

namespace bagjit::python {
namespace {

struct Names {
  std::array<PyObject*, 4> hooks{interned("_forward_hooks"), interned("_forward_pre_hooks"),
                                 interned("_backward_hooks"), interned("_backward_pre_hooks")};
  PyObject* parameters = interned("_parameters");
  PyObject* buffers = interned("_buffers");
  PyObject* forward = interned("forward");
  PyObject* weight = interned("weight");
  PyObject* row_map = interned("row_map");
  PyObject* mode = interned("mode");
  PyObject* padding_idx = interned("padding_idx");
  PyObject* include_last_offset = interned("include_last_offset");
  PyObject* max_norm = interned("max_norm");
  PyObject* by_freq = interned("scale_grad_by_freq");
  PyObject* layout = interned("layout");
  PyObject* code = interned("_code");
  PyObject* id_map = interned("id_map");
  PyObject* width = interned("embedding_dim");
  PyObject* output_dtype = interned("output_dtype");
};

const Names& known_names() {
  static const Names names;
  return names;
}

// Borrowed. NotImplemented stands for a missing item, and is no valid setting.
PyObject* item(PyObject* dictionary, PyObject* name) {
  PyObject* found = PyDict_GetItemWithError(dictionary, name);
  return found != nullptr ? found : Py_NotImplemented;
}

bool is_empty(PyObject* dictionary) {
  const Py_ssize_t size = PyDict_Size(dictionary);
  if (size < 0) PyErr_Clear();
  return size == 0;
}

ScalarType promote(ScalarType first, ScalarType second) {
  if (first == ScalarType::Undefined || first == second) return second;
  const bool wide = first == ScalarType::Double || second == ScalarType::Double;
  return wide ? ScalarType::Double : ScalarType::Float;
}

}  // namespace

bool Members::read(PyObject* modules, PyObject* kind_of) {
  const Object all = owned(PySequence_Tuple(modules));
  const Py_ssize_t count = PyTuple_Size(all.get());
  tables.reserve(count);
  features.reserve(count);
  offsets_forms.reserve(count);
  alive_.reserve(count);
  PyObject* last_class = nullptr;
  Kind kind = Kind::other;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* module = PyTuple_GetItem(all.get(), i);
    auto* own_class = reinterpret_cast<PyObject*>(Py_TYPE(module));
    if (own_class != last_class) {
      kind = static_cast<Kind>(integer_of(call(kind_of, own_class).get()).value_or(0));
      last_class = own_class;
    }
    if (kind == Kind::other || !add(module, kind)) return false;
  }
  return true;
}

bool Members::add(PyObject* module, Kind kind) {
  const Names& names = known_names();
  const Object attributes = owned(PyObject_GenericGetDict(module, nullptr));
  PyObject* own = attributes.get();
  const auto is = [&](PyObject* name, PyObject* value) { return item(own, name) == value; };
  const auto has_none = [&](PyObject* hooks) { return is_empty(item(own, hooks)); };
  if (!is(names.forward, Py_NotImplemented) || !is(names.weight, Py_NotImplemented) ||
      !std::ranges::all_of(names.hooks, has_none)) {
    return false;
  }

  const bool is_packed = kind == Kind::packed_bags || kind == Kind::packed_rows;
  if (is_packed && !is(names.id_map, Py_NotImplemented)) return false;
  const Object tensors = shared(item(own, is_packed ? names.buffers : names.parameters));
  if (!PyDict_Check(tensors.get())) return false;
  const Object weight = shared(item(tensors.get(), names.weight));
  Operand& stored = alive_.emplace_back();
  if (!stored.read(weight.get())) return false;
  if (is_packed) return add_packed(own, tensors.get(), stored);
  trains = trains || needs_gradient(weight.get());
  return is(names.max_norm, Py_None) && is(names.by_freq, Py_False) &&
         add_floats(own, stored, kind == Kind::bags);
}

bool Members::add_floats(PyObject* own, Operand& weight, bool has_bags) {
  const Names& names = known_names();
  const std::optional<Table> table = float_table_of(weight);
  if (!table) return false;
  Feature& feature = features.emplace_back(Feature{.table = std::ssize(tables)});
  const PyObject* last = has_bags ? item(own, names.include_last_offset) : Py_False;
  if (has_bags) {  // the others read their padding row
    const std::optional<Pooling> pooling = pooling_of(item(own, names.mode));
    if (!pooling || (last != Py_True && last != Py_False) ||
        !read_padding(item(own, names.padding_idx), *table, feature)) {
      return false;
    }
    feature.pooling = *pooling;
  }
  keep(*table, weight.type(), last == Py_True);
  return true;
}

// Its code holds its settings, which spares a search of the attributes for each.
bool Members::add_packed(PyObject* own, PyObject* buffers, Operand& weight) {
  const Names& names = known_names();
  const std::optional<std::int64_t> code = integer_of(item(own, names.code));
  const std::optional<ScalarType> type = float_type_of(item(own, names.output_dtype));
  if (!code || !type) return false;
  const std::optional<Table> table = packed_table_of(
      weight, shared(item(buffers, names.layout)).get(), *code, item(own, names.width));
  if (!table) return false;
  Feature& feature = features.emplace_back(Feature{.table = std::ssize(tables)});
  feature.whole_values = is_unpooled(*code);
  if (!feature.whole_values) {
    feature.pooling = pooling_in(*code);
    feature.padding_idx = padding_in(*code);
  }
  keep(*table, *type, has_last_offset(*code));
  const Object row_map = shared(item(buffers, names.row_map));
  if (row_map.get() == Py_None) return true;
  Operand& map = alive_.emplace_back();
  if (!map.read(row_map.get())) return false;
  tables.back().row_map = map.int32s();
  return true;
}

void Members::keep(const Table& table, ScalarType type, bool includes_last_offset) {
  tables.push_back(table);
  offsets_forms.push_back(includes_last_offset ? Bags::Form::offsets : Bags::Form::starts);
  promoted = promote(promoted, type);
}

}  // namespace bagjit::python
