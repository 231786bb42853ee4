// The tables of a request, and the fastest loop over FBGEMM's kernels that serves it.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "requests.hpp"
#include "timing.hpp"
#include "workload.hpp"

namespace bench::peers {

// Tables one after another in the session's memory, each with one feature.
struct ServedTables {
  ServedTables(SharedTable& memory, bagjit::Format format, std::vector<FeatureShape> given);

  [[nodiscard]] bagjit::PreparedForward prepare() const;

  bagjit::Format output;
  std::vector<FeatureShape> shapes;
  std::vector<bagjit::Table> tables;
  std::vector<bagjit::Feature> features;
  std::int64_t width = 0;
};

// What the loop reads and writes. `refresh` changes the arrays in place.
struct LoopArrays {
  const std::int32_t* indices;
  std::vector<std::span<const std::int32_t>> offsets;  // for each table, into `indices`
  bagjit::MutableMatrix output;
  Action refresh;
  int turn;  // how many requests a rival serves in a row
};

// The offsets of so many features with equally many bags.
std::vector<std::span<const std::int32_t>> offsets_by_table(std::span<const std::int32_t> flat,
                                                            std::int64_t batch);

// Returns its prefetch setting too.
std::pair<std::string, Action> fastest_loop(const ServedTables& model, const LoopArrays& client,
                                            double effort);

}  // namespace bench::peers
