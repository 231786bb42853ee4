// One version of bagjit as a rival. version.cpp is compiled once for the present code and once for
// the release, so that both are called alike. No type of theirs crosses here, as those may differ.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace bench::peers {

// A dense matrix.
struct Rows {
  template <class Matrix>
  Rows(const Matrix& matrix)
      : data(const_cast<void*>(static_cast<const void*>(matrix.data))),
        format(static_cast<int>(matrix.format)),
        count(matrix.rows),
        width(matrix.width) {}

  void* data;
  int format;  // the C interface fixes these numbers
  std::int64_t count;
  std::int64_t width;
};

// One call's arrays. Their contents may change between runs: the last offset counts the indices.
struct Arrays {
  const std::int32_t* indices = nullptr;
  std::span<const std::int32_t> offsets;
  const float* weights = nullptr;
};

struct RowwiseAdagrad {
  Rows table;
  std::span<float> sums;
  std::int64_t* steps = nullptr;
  double lr = 0;
  bool stochastic = false;
};

// Each returns work that makes all the calls in turn, on one thread.
struct Version {
  // Prepared beforehand, with one summed feature for each table.
  std::function<void()> (*forward)(std::span<const Rows> tables, std::span<const Arrays> calls,
                                   Rows output);
  // With a reused workspace.
  std::function<void()> (*train)(const RowwiseAdagrad& trained, std::span<const Arrays> calls,
                                 Rows gradient);
};

// The version that this binary links.
extern "C" [[gnu::visibility("default")]] const Version bagjit_peers_version;

}  // namespace bench::peers
