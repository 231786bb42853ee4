#include "plan/tables.hpp"

#include <algorithm>

#include "ids/id_table.hpp"

namespace bagjit {
namespace {

[[gnu::noinline]] const Keys* checked_keys(Arena& arena, const Name& name, const Table& table,
                                           const Overlay* overlay) {
  if (int{table.ids != nullptr} + int{table.hashed} + int{table.row_map.has_value()} > 1) {
    fail(ErrorCode::invalid_argument, "%s: must have at most one of ids, hashed and row_map",
         name.text().data());
  }
  const std::int64_t rows = table.weight.rows;
  if (table.ids != nullptr && IdTable::of(*table.ids).capacity() != rows) {
    fail(ErrorCode::invalid_argument, "%s has %ld rows: must have %ld, the capacity of its ids",
         name.text().data(), rows, IdTable::of(*table.ids).capacity());
  }
  if (table.default_row && table.ids == nullptr)
    fail(ErrorCode::invalid_argument, "%s: must have ids to have a default_row",
         name.text().data());
  if (table.hashed && rows == 0)
    fail(ErrorCode::invalid_argument, "%s has no rows: must have some to be hashed",
         name.text().data());
  return new (arena.array<Keys>(1)) Keys{table.ids, table.hashed, overlay, table.default_row};
}

}  // namespace

void refuse::table(Name name, std::int64_t table, std::size_t tables) {
  fail(ErrorCode::invalid_argument, "%s = %ld: must be in [0, %zu), the call's tables",
       name.field(".table").text().data(), table, tables);
}

void refuse::pooling(Name name, Pooling pooling) {
  fail(ErrorCode::invalid_argument, "%s = %d: must be sum, mean, max or, without features, none",
       name.field(".pooling").text().data(), static_cast<int>(pooling));
}

void refuse::padding(Name name, std::int64_t padding, std::int64_t rows) {
  fail(ErrorCode::invalid_argument, "%s = %ld: must be in [0, %ld), the rows of the table",
       name.field(".padding_idx").text().data(), padding, rows);
}

void refuse::weighted_pooling(Name name) {
  fail(ErrorCode::invalid_argument, "%s: must be sum where there are sample_weights",
       name.field(".pooling").text().data());
}

void refuse::translated(Name name) {
  fail(ErrorCode::invalid_argument,
       "%s: must not be set with a padding_idx, nor for a table with a row_map or raw ids",
       name.field(".translated").text().data());
}

void refuse::own_weights(Name name) {
  fail(ErrorCode::invalid_argument,
       "%s: only forward takes them; give them as sample_weights with weights_by_position",
       name.field(".position_weights").text().data());
}

void require_one_description(const Lookups& lookups, const Name& owner) {
  require_at_most("features", std::ssize(lookups.features), max_tables);
  require_at_most("features", std::ssize(lookups.by_feature), max_tables);
  const auto has_indices = [](const auto& arrays) { return arrays.indices.size != 0; };
  if (lookups.weights_by_position && some_weights(lookups).data == nullptr &&
      (has_indices(lookups) || std::ranges::any_of(lookups.by_feature, has_indices))) {
    fail(ErrorCode::invalid_argument, "%s: must not be set without sample_weights",
         owner.field(".weights_by_position").text().data());
  }
  if (lookups.features.empty()) return;
  if (lookups.pooling == Pooling::sum && !lookups.padding_idx && lookups.table == 0 &&
      !lookups.translated)
    return;
  fail(ErrorCode::invalid_argument,
       "%s: each has its own table, pooling, padding_idx and translated, so the call's must not be "
       "set",
       owner.field(".features").text().data());
}

const Signature& checked(const Signature& signature) {
  require_format({"signature.output"}, signature.output, Accepts::floats);
  if (signature.sample_weights)
    require_format({"signature.sample_weights"}, *signature.sample_weights, Accepts::floats);
  if (signature.index_type > IndexType::int64)
    refuse::index_type({"signature.index_type"}, signature.index_type);
  if (signature.bags_type > IndexType::int64)
    refuse::index_type({"signature.bags_type"}, *signature.bags_type);
  if (signature.weights_by_position && !signature.sample_weights) {
    fail(ErrorCode::invalid_argument,
         "signature.weights_by_position: must not be set without signature.sample_weights");
  }
  return signature;
}

std::vector<Feature> features_for(std::int64_t tables, std::span<const Feature> given) {
  require_at_most("tables", tables, max_tables);
  require_at_most("features", std::ssize(given), max_tables);
  if (tables == 0) fail(ErrorCode::invalid_argument, "tables: must not be empty");
  std::vector<Feature> features(given.begin(), given.end());
  for (std::int64_t table = 0; given.empty() && table < tables; ++table)
    features.push_back({table});
  return features;
}

CheckedTables::CheckedTables(Arena& arena, std::span<const Table> tables,
                             std::span<const Overlay* const> overlays)
    : extents_(&arena) {
  require_at_most("tables", std::ssize(tables), max_tables);
  weights_ = {arena.array<Rows>(std::ssize(tables)), tables.size()};
  shapes_ = {arena.array<TableShape>(std::ssize(tables)), tables.size()};
  for (std::int64_t i = 0; i < std::ssize(tables); ++i) {
    const Table& table = tables[i];
    const Name name = one_of("table", "tables", i, tables.size());
    // Made in place: copying what was just written field by field stalls the core.
    const Rows& weight = *new (&weights_[i]) Rows(checked(name, table.weight, Accepts::any));
    TableShape& shape =
        *new (&shapes_[i]) TableShape{weight.rows, weight.width, nullptr, weight.rows,
                                      checked_scale(name, weight.format, table.scale)};
    if (table.row_map) {
      const Rows map = checked(name.field(".row_map"), *table.row_map);
      require_at_most("rows in a row map", map.width, max_rows);
      shape.rows = map.width;
      shape.row_map = map.data;
    }
    const Overlay* const overlay = overlays.empty() ? nullptr : overlays[i];
    if (table.ids != nullptr || table.hashed || table.default_row || overlay != nullptr)
        [[unlikely]] {
      shape.keys = checked_keys(arena, name, table, overlay);
      have_keys_ = true;
      have_overlays_ |= overlay != nullptr;
    }
    bytes_ = std::min(bytes_ + weight.bytes(), max_bytes);
  }
}

template <class Visit>
void CheckedTables::for_each_view(Visit visit) const {
  for (const Rows& weight : weights_) visit(weight);
  for (const TableShape& shape : shapes_) {
    if (shape.row_map != nullptr)
      visit(checked_array({"row_map"}, shape.row_map, shape.rows, 4, false));
  }
}

void CheckedTables::sort_extents() {
  extents_.reserve(2 * weights_.size());
  for_each_view([&](const Rows& view) {
    extents_.push_back({view.address(), view.address() + view.bytes()});
  });
  std::ranges::sort(extents_, {}, &Extent::begin);
  for (std::size_t i = 1; i < extents_.size(); ++i)
    extents_[i].end = std::max(extents_[i].end, extents_[i - 1].end);
}

void CheckedTables::require_apart_from(const Rows& written) const {
  if (!extents_.empty()) {
    const auto later =
        std::ranges::lower_bound(extents_, written.address() + written.bytes(), {}, &Extent::begin);
    if (later == extents_.begin() || later[-1].end <= written.address()) return;
  }
  for_each_view([&](const Rows& view) { require_apart(written, view); });
}

}  // namespace bagjit
