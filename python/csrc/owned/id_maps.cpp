// Id maps. Whatever changes one keeps the interpreter's lock, which makes it the only caller.
#include <deque>

#include "../raw_ids.hpp"
#include "../runtime.hpp"
#include "calls.hpp"

namespace bagjit::python {
namespace {

IdMap& map_in(PyObject* capsule) { return inside<IdMap>(capsule, id_map_kind); }

std::span<std::int64_t> integers_in(const Tensor& tensor) {
  return elements_of<std::int64_t>(tensor, ScalarType::Long, "integers");
}

Object tensor_of(std::span<const std::int64_t> values) {
  const Tensor tensor = allocate({std::ssize(values)}, ScalarType::Long);
  std::ranges::copy(values, integers_in(tensor).begin());
  return to_python(tensor);
}

// One table's part in a call. Its features are admitted as one, so that none evicts another's id.
class MappedTable {
 public:
  MappedTable(PyObject* request, const FeatureIds& all) : all_(&all) {
    const auto [map, padding, features, weight, seed, deviation] = unpack<6>(items_of(request));
    map_ = &map_in(map);
    options_.padding_id = optional_integer(padding);
    for (PyObject* feature : items_of(features)) features_.push_back(required_integer(feature));
    if (weight != Py_None) {
      table_.weight = read_required(weight_, weight, "weight").writable_matrix();
      if (table_.weight.rows != map_->capacity())
        refuse("weight: must have contiguous rows, as many as the capacity");
      start_ = {PyLong_AsUnsignedLongLongMask(seed), PyFloat_AsDouble(deviation)};
      if (PyErr_Occurred() != nullptr) throw PythonError{};
      start_rows(table_, *map_, {}, start_);  // checks the table before any id is admitted
    }
    if (features_.size() == 1) return;
    for (const std::int64_t feature : features_) {
      const std::size_t before = joined_.size();
      joined_.resize(before + all.rows(feature).size());
      all.copy(feature, joined_.data() + before);
    }
  }

  [[nodiscard]] bool admits() const { return static_cast<bool>(weight_); }
  void require_room() const { map_->require_room(ids(), options_); }

  void find() const {
    for (const std::int64_t feature : features_)
      map_->find(all_->ids(feature), all_->rows(feature), options_, execution());
  }

  // Returns the rows that it has started.
  [[nodiscard]] Object admit() const {
    Integers rows(joined_.size());
    const std::span target = features_.size() == 1 ? all_->rows(features_[0]) : std::span(rows);
    const std::span fresh = map_->admit(ids(), target, options_, execution());
    if (auto next = rows.begin(); !rows.empty()) {
      for (const std::int64_t feature : features_) {
        const std::span own = all_->rows(feature);
        next = std::ranges::copy_n(next, std::ssize(own), own.begin()).in;
      }
    }
    if (fresh.empty()) return shared(Py_None);
    start_rows(table_, *map_, fresh, start_, execution());
    return tensor_of(fresh);
  }

 private:
  [[nodiscard]] Indices ids() const {
    return features_.size() == 1 ? all_->ids(features_[0]) : Indices(joined_);
  }

  const FeatureIds* all_;
  IdMap* map_;
  IdOptions options_;
  Integers features_;
  Integers joined_;
  Operand weight_;
  TrainedTable table_;
  RowStart start_;
};

// `limits` has a count of rows for each feature, or -1 if it needs no check. None is mapped.
void copy_unmapped(const FeatureIds& all, std::span<PyObject* const> limits) {
  for (std::int64_t f = 0; f < std::ssize(limits); ++f) {
    const std::optional<std::int64_t> limit = optional_integer(limits[f]);
    if (!limit) continue;
    all.copy(f, all.rows(f).data());
    if (*limit < 0) continue;
    for (const std::int64_t index : all.rows(f)) {
      if (index >= 0 && index < *limit) continue;
      throw Error(ErrorCode::bad_index, "feature " + std::to_string(f) + " has the index " +
                                            std::to_string(index) + ": must be in [0, " +
                                            std::to_string(*limit) + "), the rows of its table");
    }
  }
}

}  // namespace

Tensor state_of(const IdMap& map) {
  Tensor state = allocate({map.state_size()}, ScalarType::Long);
  map.save(integers_in(state));
  return state;
}

Object new_id_map(Arguments arguments) {
  const auto [capacity, after, counters] = unpack<3>(arguments);
  const auto times = std::clamp<std::int64_t>(required_integer(after), INT32_MIN, INT32_MAX);
  return capsule_of(
      IdMap(required_integer(capacity), {static_cast<int>(times), optional_integer(counters)}),
      id_map_kind);
}

Object load_id_map(Arguments arguments) {
  Operand state;
  read_required(state, unpack<1>(arguments)[0], "the id map's state");
  if (state.type() != ScalarType::Long) refuse("the id map's state: must be int64");
  const Indices values = state.indices();
  return capsule_of(IdMap::load({static_cast<const std::int64_t*>(values.data),
                                 static_cast<std::size_t>(values.size)}),
                    id_map_kind);
}

Object id_map_state(Arguments arguments) {
  return to_python(state_of(map_in(unpack<1>(arguments)[0])));
}

Object id_map_state_size(Arguments arguments) {
  return owned(PyLong_FromLongLong(map_in(unpack<1>(arguments)[0]).state_size()));
}

Object id_map_ids(Arguments arguments) { return tensor_of(map_in(unpack<1>(arguments)[0]).ids()); }

Object id_map_counts(Arguments arguments) {
  const auto [hits, misses, admissions, evictions] = map_in(unpack<1>(arguments)[0]).counts();
  return owned(Py_BuildValue("llll", hits, misses, admissions, evictions));
}

Object end_step(Arguments arguments) {
  map_in(unpack<1>(arguments)[0]).end_step();
  return shared(Py_None);
}

Object translate(Arguments arguments) {
  const auto [given_ids, given_bags, form, limits, requests, only_checks] = unpack<6>(arguments);
  Operand ids;
  Operand values;
  std::optional<Bags> bags;
  if (given_bags != Py_None) {
    bags = {static_cast<Bags::Form>(required_integer(form)),
            read_required(values, given_bags, "offsets").indices()};
  }
  const Indices raw = read_required(ids, given_ids, "input").indices();
  const std::vector<PyObject*> each_limit = items_of(limits);
  const FeatureIds all(raw, bags, std::ssize(each_limit), ids.sizes());
  copy_unmapped(all, each_limit);
  std::deque<MappedTable> tables;
  for (PyObject* request : items_of(requests)) tables.emplace_back(request, all);

  // A table's own `admit` checks it, which suffices only if no other has changed by then.
  if (is_true(only_checks) || tables.size() > 1) {
    for (const MappedTable& table : tables) {
      if (table.admits()) table.require_room();
    }
  }
  const Object started = owned(PyList_New(0));
  if (is_true(only_checks)) tables.clear();
  for (const MappedTable& table : tables)
    append(started, table.admits() ? table.admit() : shared(Py_None));
  if (!std::ranges::all_of(tables, &MappedTable::admits)) {
    without_gil([&] {
      for (const MappedTable& table : tables) {
        if (!table.admits()) table.find();
      }
    });
  }
  return owned(PyTuple_Pack(2, to_python(all.result()).get(), started.get()));
}

}  // namespace bagjit::python
