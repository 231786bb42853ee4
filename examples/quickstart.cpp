#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <vector>

int main() {
  const std::vector<float> weight{1, 2, 3, 4, 5, 6, 7, 8};  // 4 rows of 2
  const std::vector<bagjit::Table> tables{bagjit::Matrix(weight.data(), 4, 2)};
  // Once: checks the tables and generates their kernels. By default each table is summed.
  const bagjit::PreparedForward pool(tables, {}, {.index_type = bagjit::IndexType::int32});

  // For each request, from any thread.
  const std::vector<int> indices{0, 1, 3, 2};
  const std::vector<int> offsets{0, 3, 4};  // two bags: rows 0, 1 and 3, then row 2
  std::vector<float> sums(4);
  pool.run({.indices = indices, .bags = bagjit::Bags::offsets(offsets)}, {sums.data(), 2, 2});

  std::printf("%g %g, %g %g\n", sums[0], sums[1], sums[2], sums[3]);  // 11 14, 5 6
}
