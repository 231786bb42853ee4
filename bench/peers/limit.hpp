// The memory limit: a loop that only touches each cache line of the rows that a batch looks up.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "bagjit/execution.hpp"
#include "bagjit/views.hpp"

namespace bench::peers {

// Every setting that the limit is tried with.
std::vector<bagjit::Prefetch> prefetch_settings();

// As BAGJIT_PREFETCH spells it.
std::string name(const bagjit::Prefetch& prefetch);

// Reads 16 bytes of each line.
void read_rows(const bagjit::Matrix& table, std::span<const std::int32_t> indices,
               const bagjit::Prefetch& prefetch);

// Reads 16 bytes of each line and writes them back.
void rewrite_rows(const bagjit::MutableMatrix& table, std::span<const std::int32_t> indices,
                  const bagjit::Prefetch& prefetch);

// One of `parts` nearly equal pieces.
inline std::span<const std::int32_t> piece(std::span<const std::int32_t> indices, int part,
                                           int parts) {
  const auto begin = indices.size() * part / parts;
  return indices.subspan(begin, indices.size() * (part + 1) / parts - begin);
}

}  // namespace bench::peers
