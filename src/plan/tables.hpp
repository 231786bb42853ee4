// A call's tables and features, checked.
#pragma once

#include <span>
#include <vector>

#include "bagjit/prepared.hpp"
#include "plan/checks.hpp"
#include "runtime/arena.hpp"

namespace bagjit {

struct Overlay;

// How a table's indices become rows before its kernels see them.
struct Keys {
  const IdMap* ids = nullptr;
  bool hashed = false;
  const Overlay* overlay = nullptr;  // with one, they become the addresses of rows
  bool default_row = false;

  [[nodiscard]] bool raw() const { return ids != nullptr || hashed; }
  [[nodiscard]] bool by_address() const { return overlay != nullptr; }
};

// What the lookups need to know of a table.
struct TableShape {
  std::int64_t rows = 0;  // that an index may name
  std::int64_t width = 0;
  const void* row_map = nullptr;
  std::int64_t stored_rows = 0;
  float scale = 1;  // for its kernels
  const Keys* keys = nullptr;

  [[nodiscard]] bool takes_raw_ids() const { return keys != nullptr && keys->raw(); }
};

struct CheckedFeature {
  std::int64_t table = 0;
  Pooling pooling = Pooling::sum;
  std::int64_t padding = -1;
  bool weighted = false;
  bool translated = false;
  bool whole_values = false;
  bool by_position = false;      // only if weighted
  bool has_own_weights = false;  // by position
};

// What the call around a feature allows.
struct FeatureRules {
  bool has_weights = false;
  bool may_be_unpooled = false;
  bool by_position = false;  // all its weights
  bool may_have_own_weights = false;
};

namespace refuse {
[[noreturn]] void table(Name name, std::int64_t table, std::size_t tables);
[[noreturn]] void pooling(Name name, Pooling pooling);
[[noreturn]] void padding(Name name, std::int64_t padding, std::int64_t rows);
[[noreturn]] void weighted_pooling(Name name);
[[noreturn]] void translated(Name name);
[[noreturn]] void own_weights(Name name);
}  // namespace refuse

inline CheckedFeature checked(const Name& name, const Feature& feature,
                              std::span<const TableShape> tables, const FeatureRules& rules) {
  if (feature.table < 0 || feature.table >= std::ssize(tables))
    refuse::table(name, feature.table, tables.size());
  if (feature.pooling > (rules.may_be_unpooled ? Pooling::none : Pooling::max))
    refuse::pooling(name, feature.pooling);
  const TableShape& table = tables[feature.table];
  const bool pads_a_row = feature.padding_idx && !table.takes_raw_ids();
  const std::int64_t padding = pads_a_row ? *feature.padding_idx : -1;
  if (pads_a_row && (padding < 0 || padding >= table.rows))
    refuse::padding(name, padding, table.rows);
  if (feature.translated &&
      (feature.padding_idx || table.row_map != nullptr || table.keys != nullptr))
    refuse::translated(name);
  const bool has_own_weights = !feature.position_weights.empty();
  const bool weighted = has_own_weights || (feature.weighted && rules.has_weights);
  if (weighted && feature.pooling != Pooling::sum) refuse::weighted_pooling(name);
  if (has_own_weights && !rules.may_have_own_weights) refuse::own_weights(name);
  return {feature.table,
          feature.pooling,
          padding,
          weighted,
          feature.translated,
          false,
          has_own_weights || (weighted && rules.by_position),
          has_own_weights};
}

// The feature of a call that lists none.
inline Feature lone_feature(const Lookups& lookups) {
  return {lookups.table, lookups.pooling, lookups.padding_idx, true, lookups.translated};
}

// The call's sample weights, or those of the first feature that has its own.
inline Vector some_weights(const Lookups& lookups) {
  for (const FeatureInput& input : lookups.by_feature) {
    if (input.sample_weights.data != nullptr) return input.sample_weights;
  }
  return lookups.sample_weights;
}

// Refuses lookups that set both their own table, pooling or padding, and features, or that say how
// to read sample weights and have none.
void require_one_description(const Lookups& lookups, const Name& owner);

// What a prepared operation checks besides.
const Signature& checked(const Signature& signature);
// The features of a prepared operation: those given, or else a sum for each of so many tables.
std::vector<Feature> features_for(std::int64_t tables, std::span<const Feature> given);

// The tables that forward reads.
class CheckedTables {
 public:
  // `overlays` is empty, or has a pointer or a null for each table.
  CheckedTables(Arena& arena, std::span<const Table> tables,
                std::span<const Overlay* const> overlays = {});

  [[nodiscard]] std::span<const Rows> weights() const { return weights_; }
  [[nodiscard]] std::span<const TableShape> shapes() const { return shapes_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] bool have_keys() const { return have_keys_; }
  [[nodiscard]] bool have_overlays() const { return have_overlays_; }

  void require_apart_from(const Rows& written) const;
  // Makes that a binary search, for tables that serve many calls.
  void sort_extents();

 private:
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;  // once sorted, the furthest of any extent so far
  };

  template <class Visit>
  void for_each_view(Visit visit) const;

  std::span<Rows> weights_;
  std::span<TableShape> shapes_;
  List<Extent> extents_;
  std::int64_t bytes_ = 0;
  bool have_keys_ = false;
  bool have_overlays_ = false;
};

}  // namespace bagjit
