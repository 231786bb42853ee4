// Saving and opening model files, for bagjit/serving/.
#include <sys/mman.h>
#include <unistd.h>

#include <deque>

#include "../runtime.hpp"
#include "bagjit/model.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

constexpr const char* exporter_kind = "bagjit.ModelExporter";

Object text_of(const std::string& text) {
  return owned(PyUnicode_FromStringAndSize(text.data(), std::ssize(text)));
}

Object number_or_none(std::optional<std::int64_t> number) {
  return number ? owned(PyLong_FromLongLong(*number)) : shared(Py_None);
}

// Takes (the table's count of rows, a function that copies some to an address).
void stream_rows(ModelTable& named, PyObject* stream) {
  const auto fields = unpack<2>(items_of(stream));
  named.table.weight.data = nullptr;
  named.table.weight.rows = required_integer(fields[0]);
  named.read_rows = [copy = fields[1]](std::int64_t first, const MutableMatrix& rows) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* const result = PyObject_CallFunction(copy, "lll", first, rows.rows,
                                                   std::bit_cast<std::int64_t>(rows.data));
    Py_DecRef(result);
    PyGILState_Release(state);
    if (result == nullptr) throw PythonError{};
  };
}

// The tensors' views live as long as `operands`.
ModelTable table_from(PyObject* fields, std::deque<Operand>& operands) {
  const auto [name, weight, packing, width, row_map, ids, hashed, saved_as, listed_ids, default_row,
              stream] = unpack<11>(items_of(fields));
  ModelTable named{bytes_in(name)};
  Table& table = named.table;
  Operand& rows = read_required(operands.emplace_back(), weight, "table " + named.name);
  const std::int64_t code = required_integer(packing);
  table =
      code < 0 ? Table(rows.matrix()) : rows.packed_table(Packing(code), required_integer(width));
  if (row_map != Py_None)
    table.row_map = read_required(operands.emplace_back(), row_map, "row_map").int32s();
  if (ids != Py_None) table.ids = &inside<IdMap>(ids, id_map_kind);
  table.hashed = is_true(hashed);
  if (const auto format = optional_integer(saved_as)) named.saved_as = static_cast<Format>(*format);
  if (listed_ids != Py_None) {
    const Indices list = read_required(operands.emplace_back(), listed_ids, "ids").indices();
    if (list.type != IndexType::int64) refuse("the ids of table " + named.name + ": must be int64");
    named.ids.emplace(static_cast<const std::int64_t*>(list.data), list.size);
  }
  table.default_row = is_true(default_row);
  if (stream != Py_None) stream_rows(named, stream);
  return named;
}

ModelFeature feature_from(PyObject* fields, std::deque<Operand>& operands) {
  const auto [name, table, pooling, padding_idx, weighted, last_offset, positions, sequence] =
      unpack<8>(items_of(fields));
  ModelFeature named{bytes_in(name),
                     {required_integer(table), static_cast<Pooling>(required_integer(pooling)),
                      optional_integer(padding_idx), is_true(weighted)},
                     is_true(last_offset),
                     is_true(sequence)};
  if (positions == Py_None) return named;
  const std::string what = "the position weights of feature " + named.name;
  const Vector weights = read_required(operands.emplace_back(), positions, what).vector();
  if (weights.format != Format::fp32 || weights.size == 0) refuse(what + ": must be some of fp32");
  named.feature.position_weights = {static_cast<const float*>(weights.data),
                                    static_cast<std::size_t>(weights.size)};
  return named;
}

// PyTorch has no read-only tensors. A page that is written becomes the process's own.
void allow_writes(const void* start, std::size_t bytes) {
  const std::size_t before = std::bit_cast<std::uintptr_t>(start) % getpagesize();
  char* const page = static_cast<char*>(const_cast<void*>(start)) - before;
  if (bytes != 0 && mprotect(page, before + bytes, PROT_READ | PROT_WRITE) != 0)
    throw Error(ErrorCode::out_of_memory, "cannot make the mapped tables writable");
}

void allow_writes(const Model& model) {
  for (const ModelTable& named : model.tables) {
    const Table& table = named.table;
    allow_writes(table.weight.data, table.weight.rows * table.weight.stride_bytes);
    if (table.row_map) allow_writes(table.row_map->data(), table.row_map->size_bytes());
  }
}

Object fields_of(const ModelTable& named) {
  const Table& table = named.table;
  const Matrix& weight = table.weight;
  Object map = shared(Py_None);
  if (table.row_map) {
    map = owned(Py_BuildValue("ll", std::bit_cast<std::int64_t>(table.row_map->data()),
                              std::ssize(*table.row_map)));
  }
  const Object ids = table.ids != nullptr ? to_python(state_of(*table.ids)) : shared(Py_None);
  // Python makes a map of its own, and keeps the file only for its rows.
  if (table.ids != nullptr) const_cast<IdMap&>(*table.ids) = IdMap(1);
  return owned(Py_BuildValue("OsllldOOOO", text_of(named.name).get(), name(weight.format),
                             std::bit_cast<std::int64_t>(weight.data), weight.rows, weight.width,
                             double{table.scale}, map.get(), ids.get(),
                             table.hashed ? Py_True : Py_False,
                             table.default_row ? Py_True : Py_False));
}

Object fields_of(const ModelFeature& named) {
  const Feature& feature = named.feature;
  const Object weights = owned(PyList_New(0));
  for (const float weight : feature.position_weights)
    append(weights, owned(PyFloat_FromDouble(weight)));
  return owned(Py_BuildValue(
      "OliOOOOO", text_of(named.name).get(), feature.table, static_cast<int>(feature.pooling),
      number_or_none(feature.padding_idx).get(), feature.weighted ? Py_True : Py_False,
      named.include_last_offset ? Py_True : Py_False, weights.get(),
      named.sequence ? Py_True : Py_False));
}

template <class Item>
Object list_of(const std::vector<Item>& items) {
  Object list = owned(PyList_New(0));
  for (const Item& item : items) append(list, fields_of(item));
  return list;
}

}  // namespace

Object dictionary_of(const Attachments& attachments) {
  Object all = owned(PyDict_New());
  for (const auto& [name, bytes] : attachments) {
    const Object copy = owned(PyBytes_FromStringAndSize(bytes.data(), std::ssize(bytes)));
    if (PyDict_SetItem(all.get(), text_of(name).get(), copy.get()) != 0) throw PythonError{};
  }
  return all;
}

void raise_if_misplaced(const Error& error) {
  if (error.exact_code() == error.code()) return;
  const Object serving = owned(PyImport_ImportModule("bagjit.serving"));
  const char* const name =
      error.exact_code() == ErrorCode::too_early ? "TooEarly" : "AlreadyApplied";
  PyErr_SetObject(owned(PyObject_GetAttrString(serving.get(), name)).get(),
                  owned(PyUnicode_DecodeFSDefault(error.what())).get());
  throw PythonError{};
}

Object new_exporter(Arguments /*arguments*/) { return capsule_of(ModelExporter(), exporter_kind); }

Object save_model_file(Arguments arguments) {
  const auto [given_exporter, given_path, tables, features, encoded, attachments, delta] =
      unpack<7>(arguments);
  std::deque<Operand> operands;
  Model model;
  for (PyObject* table : items_of(tables)) model.tables.push_back(table_from(table, operands));
  for (PyObject* feature : items_of(features))
    model.features.push_back(feature_from(feature, operands));
  for (PyObject* attachment : items_of(encoded)) {
    const auto [name, bytes] = unpack<2>(items_of(attachment));
    model.attachments[bytes_in(name)] = view_of(bytes);
  }
  const std::string path = bytes_in(given_path);
  const bool has_exporter = given_exporter != Py_None;
  const Object handle =
      has_exporter ? owned(PyObject_GetAttrString(given_exporter, "_handle")) : shared(Py_None);
  auto* const exporter =
      has_exporter ? &inside<ModelExporter>(handle.get(), exporter_kind) : nullptr;
  const bool is_delta = is_true(delta);

  std::uint64_t version = 0;
  std::int64_t rows = 0;
  without_gil([&] {
    if (exporter == nullptr) {
      version = save_model(path, model, execution());
      return;
    }
    if (is_delta) {
      rows = exporter->save_delta(path, model, execution());
    } else {
      exporter->save(path, model, execution());
    }
    version = exporter->version();
  });
  // Here, since Ctrl-C may be raised before Python has stored a result.
  if (has_exporter && (PyObject_SetAttrString(given_exporter, "version",
                                              owned(PyLong_FromUnsignedLong(version)).get()) != 0 ||
                       PyObject_SetAttrString(given_exporter, "_attachments", attachments) != 0))
    throw PythonError{};
  return owned(Py_BuildValue("kl", version, rows));
}

Object open_model_file(Arguments arguments) {
  const auto [given_paths, huge_pages] = unpack<2>(arguments);
  std::vector<std::string> paths;
  for (PyObject* path : items_of(given_paths)) paths.push_back(bytes_in(path));
  const Loading loading = is_true(huge_pages) ? Loading::huge_pages : Loading::mapped;
  std::unique_ptr<ModelFile> file;
  try {
    without_gil([&] {
      file = std::make_unique<ModelFile>(paths.at(0), loading);
      for (const std::string& delta : std::span(paths).subspan(1)) file->apply(delta);
    });
  } catch (const Error& error) {
    raise_if_misplaced(error);
    throw;
  }
  if (loading == Loading::mapped) allow_writes(file->model());
  const Object tables = list_of(file->model().tables);
  const Object features = list_of(file->model().features);
  const Object attachments = dictionary_of(file->model().attachments);
  const std::uint64_t version = file->version();
  const Object owner = capsule_of(std::move(*file), "bagjit.ModelFile");
  return owned(Py_BuildValue("OkOOO", owner.get(), version, tables.get(), features.get(),
                             attachments.get()));
}

}  // namespace bagjit::python
