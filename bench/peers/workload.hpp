// Tables and batches to time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bagjit/runtime.hpp"
#include "bagjit/train.hpp"
#include "cells.hpp"
#include "split_mix.hpp"
#include "version.hpp"

namespace bench::peers {

struct Trace {
  std::vector<std::int32_t> indices;
  std::vector<std::int32_t> offsets;
};

// From a safetensors file with `indices` and `offsets`.
Trace read_trace(const std::string& path);

// Fills memory with bytes that read as moderate numbers in every format, at any alignment.
void fill_with_numbers(std::span<std::byte> bytes);

// A matrix of such numbers, on huge pages.
struct OwnedMatrix {
  OwnedMatrix(bagjit::Format format, std::int64_t rows, std::int64_t width);

  // Its bytes after `work`, which finds it filled with NaN.
  [[nodiscard]] std::string written_by(const std::function<void()>& work) const;

  bagjit::TableMemory memory;
  bagjit::MutableMatrix view;
};

// A table with its optimizer's state.
class Trainee {
 public:
  Trainee(bagjit::Format format, std::int64_t rows, std::int64_t width, bagjit::Rule rule);

  bagjit::TrainedTable table();

 private:
  OwnedMatrix weight_;
  bagjit::StateSize size_;
  bagjit::TableMemory state_;
  std::int64_t steps_ = 0;
};

// The one allocation that every read-only table is a part of.
class SharedTable {
 public:
  bagjit::Matrix view(bagjit::Format format, std::int64_t rows, std::int64_t width,
                      std::int64_t first_byte = 0);

 private:
  bagjit::TableMemory memory_{4 * gib};
  std::int64_t filled_ = 0;
};

void draw_indices(Pattern pattern, std::int64_t rows, std::span<std::int32_t> indices,
                  Random& random);

// Room for bags of geometric lengths that are expected to hold so many lookups.
std::int64_t room_for(double lookups);

// Fills the offsets after the first with bags of geometric lengths, empty ones included. They are
// cut off at `room`, which is very rare with that of `room_for`.
void draw_offsets(double mean, std::int64_t room, std::span<std::int32_t> offsets, Random& random);

// The batches of one timed sample. Small calls are timed several in a row.
class Batches {
 public:
  Batches(const Cell& cell, const Trace& trace);

  // Draws new indices and reorders or redraws the bags, so that neither the caches nor the branch
  // predictor remember the sample before. A trace stays as it is.
  void refresh();

  [[nodiscard]] std::span<const std::int32_t> indices(std::int64_t call) const {
    return std::span(indices_).subspan(call * lookups, offsets(call).back());
  }
  [[nodiscard]] std::span<const std::int32_t> offsets(std::int64_t call) const {
    return std::span(offsets_).subspan(call * (bags + 1), bags + 1);
  }
  // Null without sample weights. Each is exact in 16 bits.
  [[nodiscard]] const float* weights() const {
    return weights_.empty() ? nullptr : weights_.data();
  }
  [[nodiscard]] bagjit::Lookups describe(std::int64_t call) const;
  [[nodiscard]] std::vector<Arrays> arrays() const;
  [[nodiscard]] std::int64_t total_lookups() const;

  std::int64_t rows = 0;  // of the table
  std::int64_t calls = 1;
  std::int64_t bags = 0;     // of one call
  std::int64_t lookups = 0;  // of one call; with geometric lengths, its room

 private:
  Cell cell_;
  Random random_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> indices_;
  std::vector<std::int32_t> offsets_;
  std::vector<float> weights_;
};

std::vector<float> to_floats(const bagjit::Matrix& matrix);

// Throws unless the two agree to the precision of their format, relative to each row's largest
// value.
void require_agreement(const bagjit::Matrix& ours, const bagjit::Matrix& theirs,
                       const std::string& who);

void require_same_bits(const std::string& ours, const std::string& theirs, const std::string& who);

}  // namespace bench::peers
