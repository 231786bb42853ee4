// The id map of bagjit.h.
#include <algorithm>

#include "capi/arguments.hpp"

using bagjit::capi::Arguments;
using bagjit::capi::guarded;
using bagjit::capi::read_span;
using bagjit::capi::required;
using bagjit::capi::run;

namespace {

bagjit::IdOptions options_of(const int64_t* padding_id) {
  return padding_id == nullptr ? bagjit::IdOptions{} : bagjit::IdOptions{*padding_id};
}

// Runs body(ids, rows, execution).
template <class Body>
bagjit_status translate(const bagjit_indices* ids, int64_t* rows, const bagjit_execution* execution,
                        Body body) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    const bagjit::Indices read = in.one(ids, "ids");
    body(read, read_span(rows, read.size, "the size of ids and rows"), how);
  });
}

}  // namespace

bagjit_status bagjit_id_map_create(int64_t capacity, const bagjit_admission* admission,
                                   bagjit_id_map** map) {
  if (map != nullptr) *map = nullptr;
  return guarded([&] {
    auto& result = required(map, "map");
    bagjit::Admission rule;
    if (admission != nullptr) {
      const bagjit_admission given = bagjit::capi::load(admission, "admission");
      if (given.after < 0 || given.after > 255)
        bagjit::capi::refuse("admission.after", given.after, "must be in [0, 255]");
      rule.after = std::max(1, static_cast<int>(given.after));
      if (given.counters != 0) rule.counters = given.counters;
    }
    result = new bagjit_id_map{bagjit::IdMap(capacity, rule)};
  });
}

void bagjit_id_map_destroy(bagjit_id_map* map) { delete map; }

bagjit_status bagjit_id_map_find(const bagjit_id_map* map, const bagjit_indices* ids, int64_t* rows,
                                 const int64_t* padding_id, const bagjit_execution* execution) {
  return translate(ids, rows, execution, [&](const auto& read, auto room, const auto& how) {
    required(map, "map").find(read, room, options_of(padding_id), how);
  });
}

bagjit_status bagjit_id_map_admit(bagjit_id_map* map, const bagjit_indices* ids, int64_t* rows,
                                  const int64_t* padding_id, const bagjit_execution* execution,
                                  const int64_t** fresh, int64_t* fresh_count) {
  return translate(ids, rows, execution, [&](const auto& read, auto room, const auto& how) {
    auto& list = required(fresh, "fresh");
    auto& count = required(fresh_count, "fresh_count");
    const auto admitted = required(map, "map").admit(read, room, options_of(padding_id), how);
    list = admitted.data();
    count = std::ssize(admitted);
  });
}

bagjit_status bagjit_id_map_require_room(const bagjit_id_map* map, const bagjit_indices* ids,
                                         const int64_t* padding_id) {
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    required(map, "map").require_room(in.one(ids, "ids"), options_of(padding_id));
  });
}

void bagjit_id_map_end_step(bagjit_id_map* map) {
  if (map != nullptr) map->end_step();
}

bagjit_status bagjit_id_map_counts(const bagjit_id_map* map, bagjit_id_counts* counts) {
  return guarded([&] {
    const auto [hits, misses, admissions, evictions] = required(map, "map").counts();
    bagjit::capi::Output(counts, "counts").store({0, hits, misses, admissions, evictions});
  });
}

bagjit_status bagjit_id_map_ids(const bagjit_id_map* map, const int64_t** ids, int64_t* count) {
  return guarded([&] {
    const auto all = required(map, "map").ids();
    required(ids, "ids") = all.data();
    required(count, "count") = std::ssize(all);
  });
}

int64_t bagjit_id_map_state_size(const bagjit_id_map* map) {
  return map == nullptr ? 0 : map->state_size();
}

bagjit_status bagjit_id_map_save(const bagjit_id_map* map, int64_t* state, int64_t size) {
  return guarded([&] { required(map, "map").save(read_span(state, size, "size")); });
}

bagjit_status bagjit_id_map_load(const int64_t* state, int64_t size, bagjit_id_map** map) {
  if (map != nullptr) *map = nullptr;
  return guarded([&] {
    auto& result = required(map, "map");
    result = new bagjit_id_map{bagjit::IdMap::load(read_span(state, size, "size"))};
  });
}

bagjit_status bagjit_start_rows(const bagjit_trained_table* table, const bagjit_id_map* map,
                                const int64_t* rows, int64_t row_count, uint64_t seed,
                                double deviation, const bagjit_execution* execution) {
  return run(execution, [&](Arguments& in, const bagjit::Execution& how) {
    bagjit::start_rows(in.one(table, "table"), required(map, "map"),
                       read_span(rows, row_count, "row_count"), {seed, deviation}, how);
  });
}

bagjit_status bagjit_hash_ids(const bagjit_indices* ids, int64_t table_rows, int64_t* rows,
                              const int64_t* padding_id, const bagjit_execution* execution) {
  return translate(ids, rows, execution, [&](const auto& read, auto room, const auto& how) {
    bagjit::hash_ids(read, table_rows, room, options_of(padding_id), how);
  });
}
