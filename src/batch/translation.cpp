#include "batch/translation.hpp"

#include <algorithm>

#include "batch/stored_rows.hpp"
#include "ids/id_table.hpp"
#include "ids/overlay.hpp"

namespace bagjit {
namespace {

using Block = std::span<const std::int64_t>;

constexpr std::int64_t bad_row = -3;

// Some lookups of one feature.
struct Job {
  const FeaturePlan* feature;
  const Indices* indices;
  std::int64_t* rows;  // for all of those indices
  std::int64_t first;
  std::int64_t last;
  std::int64_t times;        // that the caller repeats them
  std::int64_t unknown = 0;  // receives the ids without a row
};

// Says whether all lie in [0, count). It has no branch for each, so that the compiler can use
// vectors.
bool copy_if_within(Block indices, std::uint64_t count, std::int64_t* __restrict rows) {
  std::uint64_t signs = 0;
  for (const std::uint64_t index : indices) {
    signs |= index | (count - 1 - index);
    *rows++ = static_cast<std::int64_t>(index);
  }
  return signs >> 63 == 0;
}

void follow_row_map(const TableShape& table, Block indices, std::int64_t* rows) {
  if (table.row_map == nullptr && copy_if_within(indices, table.rows, rows)) return;
  for (std::int64_t row : indices) {
    if (row < 0 || row >= table.rows) {
      row = bad_row;
    } else if (table.row_map != nullptr) {
      row = read<std::int32_t>(table.row_map, row);
      if (row < no_row || row >= table.stored_rows) row = bad_row;
    }
    *rows++ = row;
  }
}

std::int64_t address_in(const Overlay& overlay, const void* row) {
  return reinterpret_cast<std::int64_t>(row) + (overlay.store != nullptr ? RowStore::settled : 0);
}

// From rows to their addresses, in the overlay or else in the table. A store finds its own later.
void find_addresses(const Rows& table, const Keys& keys, Block indices, std::int64_t* rows) {
  const Overlay& overlay = *keys.overlay;
  if (overlay.is_empty) return;
  std::array<std::int64_t, IdIndex::block> places;  // NOLINT(*-member-init): written first
  overlay.places.find(keys.ids != nullptr ? indices : Block(rows, indices.size()), places.data());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (places[i] == overlay.count) {
      rows[i] = no_row;
    } else if (places[i] >= 0) {
      rows[i] = address_in(overlay, overlay.rows) + places[i] * table.row_bytes;
    } else if (rows[i] >= 0 && overlay.store == nullptr) {
      rows[i] = address_in(overlay, table.at(rows[i]));
    }
  }
}

// The last row, or with an overlay its address.
std::int64_t default_row_of(const Rows& table, const Overlay* overlay) {
  if (overlay == nullptr) return table.rows - 1;
  const void* const own = overlay->default_row;
  return address_in(*overlay, own != nullptr ? own : table.at(table.rows - 1));
}

// A served model counts by feature, in place of its maps.
void tally(const ForwardPlan& plan, std::span<const Job> jobs) {
  FeatureTallies::Tally* const all = plan.served().tallies->of_this_core();
  for (const Job& job : jobs) {
    const Keys* const keys = plan.tables().shapes()[job.feature->feature.table].keys;
    if (keys == nullptr || keys->ids == nullptr) continue;
    auto& own = all[plan.served().each[job.feature - plan.features().data()].position];
    own.ids += job.times * (job.last - job.first);
    if (job.unknown != 0) own.unknown += job.unknown;
  }
}

void run(const ForwardPlan& plan, Job& job) {
  const CheckedFeature& feature = job.feature->feature;
  const TableShape& table = plan.tables().shapes()[feature.table];
  const Keys* const keys = table.keys;
  // Without pooling, a padding row is read as stored.
  const bool pads = table.takes_raw_ids() || feature.pooling != Pooling::none;
  const auto padding = pads ? plan.padding_of(*job.feature) : std::nullopt;
  for_id_blocks(*job.indices, job.first, job.last, [&](Block indices, std::int64_t position) {
    std::int64_t* const rows = job.rows + position;
    if (keys == nullptr) return static_cast<void>(std::ranges::copy(indices, rows));
    job.unknown += translate_block(plan.tables().weights()[feature.table], table, padding, indices,
                                   rows, job.times, plan.served().tallies == nullptr);
  });
}

// All of a request's lookups go to the store together, so that it can overlap its misses.
void find_stored_rows(const ForwardPlan& plan, std::span<const Job> jobs, bool on_team,
                      Purpose purpose, Arena& arena) {
  const RowStore* store = nullptr;
  List<RowStore::Lookups> all(&arena);
  for (const Job& job : jobs) {
    const TableShape& table = plan.tables().shapes()[job.feature->feature.table];
    if (store_of(table) == nullptr) continue;
    if (std::exchange(store, store_of(table)) == nullptr) all.reserve(jobs.size());
    all.push_back({table.keys->overlay->table, {job.rows + job.first, job.rows + job.last}});
  }
  if (store == nullptr) return;
  if (on_team) {
    plan.call().team.run(std::ssize(all), [&](std::int64_t i) { store->find({&all[i], 1}); });
  } else {
    store->find(all);
  }
  purpose == Purpose::run ? store->fetch(all, arena) : store->ask_for(all, arena);
}

// The kernels check no address, so they must see the very bags that were translated.
std::span<FeatureInput> with_own_bags(std::span<const FeatureInput> given, Arena& arena) {
  const std::span copies(arena.array<FeatureInput>(std::ssize(given)), given.size());
  std::ranges::uninitialized_copy(given, copies);
  for (FeatureInput& arrays : copies) {
    Indices& values = arrays.bags.values;
    if (arrays.bags.form == Bags::Form::fixed) continue;
    const std::int64_t bytes = values.size << size_shift(integer(values.type));
    auto* const copy = arena.array<std::byte>(bytes);
    std::copy_n(static_cast<const std::byte*>(values.data), bytes, copy);
    values.data = copy;
  }
  return copies;
}

}  // namespace

std::int64_t translate_block(const Rows& weight, const TableShape& table,
                             std::optional<std::int64_t> padding, Block indices, std::int64_t* rows,
                             std::int64_t times, bool map_counts) {
  const Keys* const keys = table.keys;
  if (keys->ids != nullptr) {
    IdTable::of(*keys->ids).index().find(indices, rows);
  } else if (keys->hashed) {
    hash_block(indices, table.rows, rows);
  } else {
    follow_row_map(table, indices, rows);
  }
  if (keys->overlay != nullptr) find_addresses(weight, *keys, indices, rows);
  mark_padding(indices, padding, rows);
  if (keys->ids == nullptr) return 0;
  const std::span found(rows, indices.size());
  const std::int64_t unknown = map_counts ? IdTable::of(*keys->ids).count(found, times)
                                          : times * std::ranges::count(found, no_row);
  if (keys->default_row && unknown != 0)
    std::ranges::replace(found, no_row, default_row_of(weight, keys->overlay));
  return unknown;
}

std::int64_t translate(const ForwardPlan& plan, CheckedRequest& request, Arena& arena,
                       Purpose purpose) {
  const std::span<const FeatureInput> given = request.arrays();
  const std::span<FeatureInput> own = with_own_bags(given, arena);
  request.replace_arrays(own);
  request.keep_repeats(arena);
  std::int64_t lookups = 0;
  for (FeatureInput& arrays : own) {
    lookups += arrays.indices.size;
    arrays.indices.data = arena.array<std::int64_t>(arrays.indices.size);
    arrays.indices.type = IndexType::int64;
  }

  const Team& team = plan.call().team;
  const std::int64_t tasks = team.tasks_for(lookups * plan.call().host.tuning.id_work);
  List<Job> jobs(&arena);
  jobs.reserve(tasks + plan.features().size());
  request.for_each_feature([&](const Piece& piece, const Input& input) {
    const Indices& indices = given[piece.arrays - own.data()].indices;
    auto* const rows = static_cast<std::int64_t*>(const_cast<void*>(piece.arrays->indices.data));
    request.for_stretches(piece, input, [&](const BagRange& range, std::int64_t times) {
      const std::int64_t count = range.lookups();
      for (std::int64_t i = 0, parts = share(tasks, count, lookups); i < parts; ++i) {
        jobs.push_back({piece.feature, &indices, rows, range.position + count * i / parts,
                        range.position + count * (i + 1) / parts, times});
      }
    });
    const std::int64_t first = piece.range.position;
    const std::int64_t count = piece.range.lookups();
    const Keys* const keys = plan.tables().shapes()[piece.feature->feature.table].keys;
    if (keys == nullptr || keys->ids == nullptr || count > plan.call().host.tuning.ids_up_front)
      return;
    for (std::int64_t i = 0; i < count; ++i)
      IdTable::of(*keys->ids).index().prefetch(read(indices, first + i));
  });
  team.run(std::ssize(jobs), tasks > 1, [&](std::int64_t i) { run(plan, jobs[i]); });
  if (plan.tables().have_overlays()) find_stored_rows(plan, jobs, tasks > 1, purpose, arena);
  if (plan.served().tallies != nullptr && purpose == Purpose::run) tally(plan, jobs);
  std::int64_t unknown = 0;
  for (const Job& job : jobs) unknown += job.unknown;
  return unknown;
}

}  // namespace bagjit
