// Id maps. Whatever changes one keeps the interpreter's lock, which makes it the only caller.
#include <bit>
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

Object tensor_holding(std::span<const std::int64_t> values) {
  const Tensor tensor = allocate({std::ssize(values)}, ScalarType::Long);
  std::ranges::copy(values, integers_in(tensor).begin());
  return to_python(tensor);
}

// The map in a capsule that also keeps the tensor in which it works.
void delete_attached(PyObject* capsule) {
  delete static_cast<IdMap*>(PyCapsule_GetPointer(capsule, id_map_kind));
  Py_DecRef(static_cast<PyObject*>(PyCapsule_GetContext(capsule)));
}

// The tensor's own memory. A write to it does not count as a new version.
std::span<std::int64_t> writable_integers(PyObject* tensor, const std::string& name) {
  Operand operand;
  if (read_required(operand, tensor, name).type() != ScalarType::Long)
    refuse(name + ": must be int64");
  const Indices values = operand.indices();
  return {static_cast<std::int64_t*>(operand.writable(name)),
          static_cast<std::size_t>(values.size)};
}

// From the fields of Rules in bagjit/_ids/_state.py.
std::pair<std::int64_t, Admission> capacity_and_rules(PyObject* rules) {
  const auto [capacity, after, counters, by_frequency, half_life] = unpack<5>(items_of(rules));
  const auto times = std::clamp<std::int64_t>(required_integer(after), INT32_MIN, INT32_MAX);
  return {required_integer(capacity),
          {static_cast<int>(times), optional_integer(counters),
           is_true(by_frequency) ? Eviction::frequency : Eviction::recency,
           optional_integer(half_life)}};
}

Object tuple_of_moves(const RowMoves& moves, const IdMap& map) {
  return owned(Py_BuildValue("OOllO", tensor_holding(moves.from).get(),
                             tensor_holding(moves.to).get(), moves.used_before, moves.used_after,
                             tensor_holding(map.evicted()).get()));
}

Object moves_or_none(const RowMoves& moves, const IdMap& map) {
  return moves.used_after == moves.used_before ? shared(Py_None) : tuple_of_moves(moves, map);
}

// One table's part in a call. Its features are admitted as one, so that none evicts another's id.
class MappedTable {
 public:
  MappedTable(PyObject* request, const FeatureIds& all) : all_(&all) {
    const auto [map, padding, features, admission] = unpack<4>(items_of(request));
    map_ = &map_in(map);
    options_.padding_id = optional_integer(padding);
    for (PyObject* feature : items_of(features)) features_.push_back(required_integer(feature));
    if (admission != Py_None) {
      const auto [weight, evicts, seed, deviation, starts_free] = unpack<5>(items_of(admission));
      options_.evicts = is_true(evicts);
      starts_free_rows_ = is_true(starts_free);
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

  // Returns the rows that got a new id, how many of the first were free, the bytes of a few of
  // the others before and after, and the ids that those had.
  [[nodiscard]] Object admit() const {
    Integers rows(joined_.size());
    const std::span target = features_.size() == 1 ? all_->rows(features_[0]) : std::span(rows);
    const std::size_t used = map_->ids().size();
    const std::span fresh = map_->admit(ids(), target, options_, execution());
    if (auto next = rows.begin(); !rows.empty()) {
      for (const std::int64_t feature : features_) {
        const std::span own = all_->rows(feature);
        next = std::ranges::copy_n(next, std::ssize(own), own.begin()).in;
      }
    }
    if (fresh.empty()) return shared(Py_None);
    const std::size_t were_free = map_->ids().size() - used;
    const std::span reused = fresh.subspan(were_free);
    const std::span sample = reused.first(std::min(reused.size(), most_sampled));
    const Object before = bytes_of_rows(sample);
    start_rows(table_, *map_, starts_free_rows_ ? fresh : reused, start_, execution());
    return owned(Py_BuildValue("OkOOO", tensor_holding(fresh).get(), were_free, before.get(),
                               bytes_of_rows(sample).get(), tensor_holding(map_->evicted()).get()));
  }

 private:
  static constexpr std::size_t most_sampled = 16;

  [[nodiscard]] Object bytes_of_rows(std::span<const std::int64_t> rows) const {
    const ScalarType type = weight_.type();
    const std::int64_t each = type == ScalarType::Double ? 8 : type == ScalarType::Float ? 4 : 2;
    const std::int64_t size = table_.weight.width * each;
    const std::int64_t stride = weight_.memory().strides[0] * each;
    Object bytes = owned(PyByteArray_FromStringAndSize(nullptr, std::ssize(rows) * size));
    char* target = PyByteArray_AsString(bytes.get());
    for (const std::int64_t row : rows)
      target =
          std::copy_n(static_cast<const char*>(table_.weight.data) + row * stride, size, target);
    return bytes;
  }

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
  bool starts_free_rows_ = true;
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

Object new_id_state(Arguments arguments) {
  const auto [capacity, admission] = capacity_and_rules(unpack<1>(arguments)[0]);
  return to_python(state_of(IdMap(capacity, admission)));
}

Object convert_id_state(Arguments arguments) {
  const auto [state, rules] = unpack<2>(arguments);
  const auto [capacity, admission] = capacity_and_rules(rules);
  IdMap map = IdMap::attach(writable_integers(state, "the id map's state"));
  const Object moves = tuple_of_moves(map.resize(capacity, admission), map);
  return owned(PyTuple_Pack(2, to_python(state_of(map)).get(), moves.get()));
}

Object assign_ids(Arguments arguments) {
  const auto [given_map, given_ids, padding] = unpack<3>(arguments);
  IdMap& map = map_in(given_map);
  Operand operand;
  const Indices ids = read_required(operand, given_ids, "ids").indices();
  const Tensor rows = allocate({ids.size}, ScalarType::Long);
  const auto fresh = map.assign(ids, integers_in(rows), {optional_integer(padding)}, execution());
  return owned(Py_BuildValue("OkO", to_python(rows).get(), fresh.size(),
                             tensor_holding(map.evicted()).get()));
}

Object remove_ids(Arguments arguments) {
  const auto [given_map, ids] = unpack<2>(arguments);
  IdMap& map = map_in(given_map);
  Operand operand;
  return moves_or_none(map.remove(read_required(operand, ids, "ids").indices()), map);
}

Object expire_ids(Arguments arguments) {
  const auto [given_map, steps] = unpack<2>(arguments);
  IdMap& map = map_in(given_map);
  return moves_or_none(map.expire(required_integer(steps)), map);
}

Object attach_id_map(Arguments arguments) {
  PyObject* const state = unpack<1>(arguments)[0];
  Object capsule =
      capsule_of(IdMap::attach(writable_integers(state, "the id map's state")), id_map_kind);
  PyCapsule_SetContext(capsule.get(), Py_NewRef(state));
  PyCapsule_SetDestructor(capsule.get(), delete_attached);
  return capsule;
}

Object save_id_map(Arguments arguments) {
  const auto [map, state] = unpack<2>(arguments);
  map_in(map).save(writable_integers(state, "the id map's state"));
  return shared(Py_None);
}

Object id_map_ids(Arguments arguments) {
  return tensor_holding(map_in(unpack<1>(arguments)[0]).ids());
}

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
  const Object bounds = owned(PyList_New(0));
  for (const std::int64_t bound : all.bounds()) append(bounds, owned(PyLong_FromLongLong(bound)));
  return owned(PyTuple_Pack(3, to_python(all.result()).get(), bounds.get(), started.get()));
}

Object renumber_rows(Arguments arguments) {
  const auto [given_lookups, given_rows, given_new_rows] = unpack<3>(arguments);
  const std::span rows = writable_integers(given_rows, "rows");
  std::span<std::int64_t> new_rows;
  if (given_new_rows != Py_None) new_rows = writable_integers(given_new_rows, "new_rows");
  if (!new_rows.empty() && new_rows.size() != rows.size()) refuse("new_rows: one for each row");
  // Nearly every lookup is of another row, which one bit shows.
  std::vector<bool> filter(std::bit_ceil(64 * rows.size()));
  const auto bit_of = [&](std::int64_t row) { return filter[row & (filter.size() - 1)]; };
  for (const std::int64_t row : rows) bit_of(row) = true;
  Integers sorted;
  for (std::int64_t& row : writable_integers(given_lookups, "lookups")) {
    if (!bit_of(row)) continue;
    if (sorted.empty()) {
      sorted.assign(rows.begin(), rows.end());
      std::ranges::sort(sorted);
    }
    const auto found = std::ranges::lower_bound(sorted, row);
    if (found == sorted.end() || *found != row) continue;
    row = new_rows.empty() ? no_row : new_rows[found - sorted.begin()];
  }
  return shared(Py_None);
}

}  // namespace bagjit::python
