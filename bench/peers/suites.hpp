// The suites, and what they share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "entry.hpp"
#include "report.hpp"
#include "workload.hpp"

namespace bench::peers {

// Which cells to run. An empty list allows every value, and a cell that lacks a listed property is
// left out.
struct Filter {
  std::vector<int> ids;
  std::vector<std::string> formats;
  std::vector<std::int64_t> widths;
  std::vector<std::int64_t> table_bytes;
  std::vector<std::string> patterns;
  std::vector<int> threads;
  std::vector<int> tables;
  std::vector<std::int64_t> batches;
  std::vector<std::string> lengths;
  int every = 1;  // keeps one cell in so many

  [[nodiscard]] bool allows(const Cell& cell) const;
  [[nodiscard]] bool allows(const RequestCell& cell) const;  // leaves `every` to the caller

 private:
  static bool among(const auto& values, const auto& value) {
    return values.empty() || std::find(values.begin(), values.end(), value) != values.end();
  }
};

struct Session {
  Filter filter;
  double effort = 1;       // scales the rounds
  std::uint64_t seed = 0;  // 0 gives the fixed suites
  bool try_prefetch = false;
  bool tuned = false;
  std::int64_t dlrm_rows = 500'000;
  Trace trace;  // empty if none was given
  const Guests* guests = nullptr;
  SharedTable table;
  Report report;
};

// forward.cpp
std::vector<Cell> selected_cells(Session& session, const std::string& suite);
void compare_cells(Session& session, const std::string& suite);
void measure_scaling(Session& session, const std::string& suite);
// fp8.cpp
void compare_fp8(Session& session, const std::string& suite);
// ragged.cpp
void compare_ragged(Session& session, const std::string& suite);
// ranking.cpp
void compare_ranking(Session& session, const std::string& suite);
// serving.cpp
void compare_requests(Session& session, const std::string& suite);
void measure_sharing(Session& session, const std::string& suite);
// single.cpp
void measure_latency(Session& session, const std::string& suite);
void compare_quantize(Session& session, const std::string& suite);
// training.cpp
void measure_backward(Session& session, const std::string& suite);
void compare_adagrad(Session& session, const std::string& suite);
// dlrm.cpp
void measure_parallelism(Session& session, const std::string& suite);

}  // namespace bench::peers
