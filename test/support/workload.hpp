// Seeded tables and batches, held twice: as the model's numbers, and in read-only guarded memory.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "bagjit/backward.hpp"
#include "bagjit/forward.hpp"
#include "model/bags.hpp"
#include "support/array.hpp"

namespace bagjit::test {

struct TableSpec {
  std::int64_t rows = 23;
  std::int64_t width = 19;  // rounded up to one that the format can pack
  Format format = Format::fp32;
  bool pruned = false;
};

// How long one feature's bags are, unless they are `fixed`.
enum class Lengths : std::uint8_t {
  random,          // up to the longest
  ones,            // one-hot
  equal,           // each feature has a length of its own
  one_odd,         // equal, but for one bag
  nearly_one_hot,  // as many lookups as bags, with a bag of 0 and a bag of 2 among them
  mixed,           // each feature draws one of the above
  mostly_short,    // half are empty, and one has each length from 3 to just past the longest
};

struct WorkloadSpec {
  std::uint64_t seed = 0;
  std::vector<TableSpec> tables{{}};
  std::vector<Feature> features{};  // without any, the call has one table and the next two fields
  Pooling pooling = Pooling::sum;
  std::optional<std::int64_t> padding_idx{};
  std::int64_t bags = 7;
  std::int64_t longest_bag = 6;
  Lengths lengths = Lengths::random;
  Bags::Form form = Bags::Form::offsets;
  IndexType index_type = IndexType::int64;
  IndexType bag_type = IndexType::int64;  // widened where the values need it
  std::optional<Format> sample_weights{};
  Format output = Format::fp32;  // and the format of its gradient
  int batches = 1;
  double hot_share = 0;             // of the lookups, that go to the last row
  bool bad_indices = false;         // which the call is asked to skip
  bool stray_indices = false;       // past the last bag
  bool special_values = false;      // in tables and gradients
  bool broadcast_gradient = false;  // with a stride of 0
  Layout layout{};
  bool translated = false;  // every feature, in place of its padding; no table may be pruned
};

std::string describe(const WorkloadSpec& spec);

class Workload {
 public:
  explicit Workload(const WorkloadSpec& spec);
  Workload(const Workload&) = delete;  // the views point into the object
  Workload& operator=(const Workload&) = delete;

  // Replaces the batches with fresh ones.
  void draw_batches();

  WorkloadSpec spec;
  Random random;

  model::Tables model_tables;
  std::vector<model::Batch> model_batches;
  std::vector<model::Pooled> pooled;  // the model's forward result for each batch
  std::int64_t skipped = 0;           // in all the batches

  std::vector<Array> arrays;  // of the tables
  std::vector<Table> tables;
  std::vector<Batch> batches;

 private:
  void add_table(const TableSpec& table);
  void add_batch();
  std::int64_t draw_index(std::int64_t rows);
  std::vector<std::int64_t> draw_lengths();
  model::Batch draw_lookups();
  Bags bags_view(const model::Batch& batch);
  std::span<const std::int32_t> winners_view(const model::Pooled& result);

  std::vector<Buffer> row_maps_;
  std::vector<Buffer> batch_buffers_;
  std::vector<IndexArray> batch_indices_;
  std::vector<Array> batch_arrays_;
};

// The least width from `width` up that the format can pack.
std::int64_t packable_width(Format format, std::int64_t width);

}  // namespace bagjit::test
