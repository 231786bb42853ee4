// The tables and lookups of forward, request, backward and train.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bagjit/lookups.hpp"
#include "random.hpp"
#include "report.hpp"
#include "source.hpp"

namespace bagjit::cli {

class Workload {
 public:
  explicit Workload(const Source& source);

  [[nodiscard]] std::size_t tables() const { return rows_.size(); }
  [[nodiscard]] Shape table_shape(std::size_t table) const { return {rows_[table], width_}; }
  [[nodiscard]] Format dtype() const { return dtype_; }
  // The file's table, or generated ones.
  [[nodiscard]] std::vector<Array> load_tables() const;
  // `base` itself, or `base.N` among several tables.
  [[nodiscard]] std::string tensor_name(const std::string& base, std::size_t table) const;

  [[nodiscard]] Lookups lookups() const;
  [[nodiscard]] std::int64_t lookup_count() const { return lookup_count_; }
  [[nodiscard]] Shape output_shape() const;
  [[nodiscard]] Record describe() const;

  // Draws generated indices again. A file's stay as they are.
  void redraw();

 private:
  std::vector<std::int64_t> plan_tables();
  void generate_lookups();
  void require_room() const;
  void read_lookups();
  void read_bags();
  void read_lengths();
  void read_table_shape();

  const Source* source_;
  const Settings* settings_;
  Random random_;
  std::vector<std::int64_t> rows_;
  std::int64_t width_;
  Format dtype_;
  Array stored_table_;
  Integers indices_;
  Integers offsets_;
  Array sample_weights_;
  Bags bags_;
  std::vector<Feature> features_;
  std::int64_t bag_count_ = 0;  // of one feature
  std::int64_t lookup_count_ = 0;
};

// The rows that a table needs for the first `count` indices and the padding row.
std::int64_t rows_needed(const Source& source, const Integers& indices, std::int64_t count);

}  // namespace bagjit::cli
