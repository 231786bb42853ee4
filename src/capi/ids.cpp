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

// `method` is `admit` or `assign`.
bagjit_status give_rows(decltype(&bagjit::IdMap::admit) method, bagjit_id_map* map,
                        const bagjit_indices* ids, int64_t* rows, const int64_t* padding_id,
                        const bagjit_execution* execution, const int64_t** fresh,
                        int64_t* fresh_count) {
  return translate(ids, rows, execution, [&](const auto& read, auto room, const auto& how) {
    auto& list = required(fresh, "fresh");
    auto& count = required(fresh_count, "fresh_count");
    const auto admitted = (required(map, "map").*method)(read, room, options_of(padding_id), how);
    list = admitted.data();
    count = std::ssize(admitted);
  });
}

// Stores what body(arguments) returns.
template <class Body>
bagjit_status report_moves(bagjit_row_moves* moves, Body body) {
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    const bagjit::capi::Output output(moves, "moves");
    const auto [from, to, used_before, used_after] = body(in);
    output.store({0, from.data(), to.data(), std::ssize(from), used_before, used_after});
  });
}

void lend_list(std::span<const int64_t> list, const int64_t** ids, int64_t* count) {
  required(ids, "ids") = list.data();
  required(count, "count") = std::ssize(list);
}

std::optional<bagjit::Admission> admission_of(const bagjit_admission* admission) {
  if (admission == nullptr) return std::nullopt;
  const bagjit_admission given = bagjit::capi::load(admission, "admission");
  if (given.after < 0 || given.after > 255)
    bagjit::capi::refuse("admission.after", given.after, "must be in [0, 255]");
  if (given.eviction < 0 || given.eviction > BAGJIT_EVICTION_FREQUENCY)
    bagjit::capi::refuse("admission.eviction", given.eviction, "must be one of its enumerators");
  bagjit::Admission rules{.after = std::max(1, static_cast<int>(given.after)),
                          .eviction = static_cast<bagjit::Eviction>(given.eviction)};
  if (given.counters != 0) rules.counters = given.counters;
  if (given.half_life != 0) rules.half_life = given.half_life;
  return rules;
}

}  // namespace

bagjit_status bagjit_id_map_create(int64_t capacity, const bagjit_admission* admission,
                                   bagjit_id_map** map) {
  if (map != nullptr) *map = nullptr;
  return guarded([&] {
    auto& result = required(map, "map");
    const auto rules = admission_of(admission).value_or(bagjit::Admission{});
    result = new bagjit_id_map{bagjit::IdMap(capacity, rules)};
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
  return give_rows(&bagjit::IdMap::admit, map, ids, rows, padding_id, execution, fresh,
                   fresh_count);
}

bagjit_status bagjit_id_map_assign(bagjit_id_map* map, const bagjit_indices* ids, int64_t* rows,
                                   const int64_t* padding_id, const bagjit_execution* execution,
                                   const int64_t** fresh, int64_t* fresh_count) {
  return give_rows(&bagjit::IdMap::assign, map, ids, rows, padding_id, execution, fresh,
                   fresh_count);
}

bagjit_status bagjit_id_map_remove(bagjit_id_map* map, const bagjit_indices* ids,
                                   bagjit_row_moves* moves) {
  return report_moves(
      moves, [&](Arguments& in) { return required(map, "map").remove(in.one(ids, "ids")); });
}

bagjit_status bagjit_id_map_expire(bagjit_id_map* map, int64_t steps, bagjit_row_moves* moves) {
  return report_moves(moves, [&](Arguments& /*in*/) { return required(map, "map").expire(steps); });
}

bagjit_status bagjit_id_map_resize(bagjit_id_map* map, int64_t capacity,
                                   const bagjit_admission* admission, bagjit_row_moves* moves) {
  return report_moves(moves, [&](Arguments& /*in*/) {
    return required(map, "map").resize(capacity, admission_of(admission));
  });
}

bagjit_status bagjit_move_rows(const bagjit_trained_table* table, const bagjit_row_moves* moves) {
  return run(nullptr, [&](Arguments& in, const bagjit::Execution& /*how*/) {
    const bagjit_row_moves given = bagjit::capi::load(moves, "moves");
    bagjit::move_rows(in.one(table, "table"), {read_span(given.from, given.count, "moves.count"),
                                               read_span(given.to, given.count, "moves.count"),
                                               given.used_before, given.used_after});
  });
}

bagjit_status bagjit_id_map_evicted(const bagjit_id_map* map, const int64_t** ids, int64_t* count) {
  return guarded([&] { lend_list(required(map, "map").evicted(), ids, count); });
}

bagjit_status bagjit_id_map_usage(const bagjit_id_map* map, int64_t* last_steps, int64_t* counts,
                                  int64_t size, int64_t* step) {
  return guarded([&] {
    const auto list = [&](int64_t* data) {
      return read_span(data, data == nullptr ? 0 : size, "size");
    };
    const int64_t now = required(map, "map").usage(list(last_steps), list(counts));
    if (step != nullptr) *step = now;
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
  return guarded([&] { lend_list(required(map, "map").ids(), ids, count); });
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
