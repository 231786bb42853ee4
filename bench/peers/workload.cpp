#include "workload.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "bagjit/convert.hpp"
#include "files/mapped_file.hpp"

namespace bench::peers {
namespace {

constexpr std::int64_t lookups_per_sample = 16'384;
constexpr std::int64_t max_calls_per_sample = 64;

// Rank k comes with probability about 1/k, since every doubling of the rank is equally likely.
void draw_zipf(std::int64_t rows, std::span<std::int32_t> indices, Random& random) {
  constexpr std::uint64_t prime = 2'654'435'761;  // scatters the hot ranks over the table
  const double doublings = std::log2(static_cast<double>(rows) + 1);
  for (auto& index : indices) {
    const double uniform = static_cast<double>(random.next() >> 11) * 0x1p-53;
    index = static_cast<std::int32_t>(static_cast<std::uint64_t>(std::exp2(uniform * doublings)) *
                                      prime % rows);
  }
}

float tolerance(bagjit::Format format) {
  if (format == bagjit::Format::bf16) return 0x1p-7F;
  return format == bagjit::Format::fp16 ? 0x1p-10F : 0x1p-13F;
}

std::vector<std::int32_t> read_integers(const bagjit::safetensors::Contents& file,
                                        const std::string& key) {
  const auto found = file.tensors.find(key);
  if (found == file.tensors.end() ||
      (found->second.dtype != "I32" && found->second.dtype != "I64")) {
    throw std::runtime_error("the trace needs an int32 or int64 tensor named " + key);
  }
  const auto& tensor = found->second;
  const auto size = bagjit::safetensors::element_bytes(tensor.dtype);
  std::vector<std::int32_t> values(tensor.elements());
  for (std::size_t i = 0; i < values.size(); ++i) {
    std::uint64_t value = 0;
    std::memcpy(&value, &tensor.data[i * size], size);
    if (value > std::numeric_limits<std::int32_t>::max()) {
      throw std::runtime_error("the trace's " + key + " must be in [0, 2^31)");
    }
    values[i] = static_cast<std::int32_t>(value);
  }
  return values;
}

}  // namespace

Trace read_trace(const std::string& path) {
  const auto file = bagjit::safetensors::map_file(path);
  Trace trace{read_integers(file, "indices"), read_integers(file, "offsets")};
  const auto& offsets = trace.offsets;
  if (offsets.empty() || offsets.front() != 0 || !std::ranges::is_sorted(offsets) ||
      offsets.back() == 0 || offsets.back() > std::ssize(trace.indices)) {
    throw std::runtime_error(
        "the trace's offsets must rise from 0 to at most its count of indices");
  }
  trace.indices.resize(offsets.back());
  return trace;
}

void fill_with_numbers(std::span<std::byte> bytes) {
  static const auto block = [] {
    std::vector<std::byte> values(1'000'003);  // a prime, so that no width repeats its rows soon
    Random random(0);
    for (auto& value : values) value = static_cast<std::byte>((random.next() & 0x87) | 0x38);
    return values;
  }();
  for (std::size_t done = 0; done < bytes.size(); done += block.size()) {
    std::memcpy(&bytes[done], block.data(), std::min(block.size(), bytes.size() - done));
  }
}

OwnedMatrix::OwnedMatrix(bagjit::Format format, std::int64_t rows, std::int64_t width)
    : memory(rows * bagjit::row_bytes(format, width)), view(memory.data(), format, rows, width) {
  fill_with_numbers({static_cast<std::byte*>(memory.data()), memory.bytes()});
}

std::string OwnedMatrix::written_by(const std::function<void()>& work) const {
  std::memset(view.data, 0xff, memory.bytes());
  work();
  return {static_cast<const char*>(view.data), memory.bytes()};
}

Trainee::Trainee(bagjit::Format format, std::int64_t rows, std::int64_t width, bagjit::Rule rule)
    : weight_(format, rows, width),
      size_(bagjit::state_size(rule, rows, width)),
      state_(sizeof(float) * (size_.first_moment + size_.second_moment)) {
  // No page may fault while it is timed.
  std::fill_n(static_cast<std::byte*>(state_.data()), state_.bytes(), std::byte{0});
}

bagjit::TrainedTable Trainee::table() {
  const std::span state(static_cast<float*>(state_.data()),
                        size_.first_moment + size_.second_moment);
  return {.weight = weight_.view,
          .first_moment = state.first(size_.first_moment),
          .second_moment = state.last(size_.second_moment),
          .steps = &steps_};
}

bagjit::Matrix SharedTable::view(bagjit::Format format, std::int64_t rows, std::int64_t width,
                                 std::int64_t first_byte) {
  const auto bytes = first_byte + rows * bagjit::row_bytes(format, width);
  if (bytes > static_cast<std::int64_t>(memory_.bytes())) {
    throw std::runtime_error("the trace needs a table of more than 4 GiB");
  }
  auto* const start = static_cast<std::byte*>(memory_.data());
  if (bytes > filled_) fill_with_numbers({start + filled_, start + bytes});
  filled_ = std::max(filled_, bytes);
  return {start + first_byte, format, rows, width};
}

void draw_indices(Pattern pattern, std::int64_t rows, std::span<std::int32_t> indices,
                  Random& random) {
  if (pattern == Pattern::zipf) return draw_zipf(rows, indices, random);
  for (auto& index : indices) index = static_cast<std::int32_t>(random.below(rows));
}

std::int64_t room_for(double lookups) { return static_cast<std::int64_t>(1.5 * lookups) + 512; }

void draw_offsets(double mean, std::int64_t room, std::span<std::int32_t> offsets, Random& random) {
  const double scale = 1 / std::log(mean / (mean + 1));
  for (std::size_t bag = 1; bag < offsets.size(); ++bag) {
    const double uniform = static_cast<double>((random.next() >> 11) + 1) * 0x1p-53;
    const auto length = static_cast<std::int64_t>(std::log(uniform) * scale);
    offsets[bag] = static_cast<std::int32_t>(std::min(offsets[bag - 1] + length, room));
  }
}

Batches::Batches(const Cell& cell, const Trace& trace) : cell_(cell), random_(cell.id) {
  if (cell.pattern == Pattern::trace) {
    indices_ = trace.indices;
    offsets_ = trace.offsets;
    rows = *std::max_element(indices_.begin(), indices_.end()) + std::int64_t{1};
    bags = std::ssize(offsets_) - 1;
    lookups = std::ssize(indices_);
  } else {
    rows = cell.table_bytes / bagjit::row_bytes(cell.format, cell.width);
    bags = cell.bags;
    const bool geometric = cell.mean_length > 0;
    lookups =
        geometric ? std::llround(static_cast<double>(bags) * cell.mean_length) : bags * cell.length;
    calls = std::clamp<std::int64_t>(lookups_per_sample / lookups, 1, max_calls_per_sample);
    if (geometric) lookups = room_for(static_cast<double>(lookups));
    lengths_.assign(bags, static_cast<std::int32_t>(cell.length));
    for (std::int64_t bag = 0; cell.ragged && bag + 1 < bags; bag += 2) {
      const auto shift = static_cast<std::int32_t>(random_.below(cell.length));
      lengths_[bag] += shift;
      lengths_[bag + 1] -= shift;
    }
    indices_.resize(calls * lookups);
    offsets_.resize(calls * (bags + 1));
  }
  weights_.resize(cell.weighted ? lookups : 0);
  for (auto& weight : weights_) weight = static_cast<float>(1 + random_.below(32)) / 16;
  refresh();
}

void Batches::refresh() {
  if (cell_.pattern == Pattern::trace) return;
  if (cell_.mean_length > 0) {
    for (std::int64_t call = 0; call < calls; ++call) {
      const std::span own(&offsets_[call * (bags + 1)], bags + 1);
      draw_offsets(cell_.mean_length, lookups, own, random_);
      draw_indices(cell_.pattern, rows, std::span(&indices_[call * lookups], own.back()), random_);
    }
    return;
  }
  draw_indices(cell_.pattern, rows, indices_, random_);
  for (std::int64_t call = 0; call < calls; ++call) {
    if (cell_.ragged) random_.shuffle(std::span(lengths_));
    std::partial_sum(lengths_.begin(), lengths_.end(), &offsets_[call * (bags + 1) + 1]);
  }
}

bagjit::Lookups Batches::describe(std::int64_t call) const {
  return {.indices = indices(call),
          .bags = bagjit::Bags::offsets(offsets(call)),
          .pooling = cell_.pooling,
          .sample_weights = {weights(), bagjit::Format::fp32,
                             cell_.weighted ? offsets(call).back() : 0}};
}

std::vector<Arrays> Batches::arrays() const {
  std::vector<Arrays> all(calls);
  for (std::int64_t call = 0; call < calls; ++call) {
    all[call] = {indices(call).data(), offsets(call), weights()};
  }
  return all;
}

std::int64_t Batches::total_lookups() const {
  std::int64_t total = 0;
  for (std::int64_t call = 0; call < calls; ++call) total += offsets(call).back();
  return total;
}

std::vector<float> to_floats(const bagjit::Matrix& matrix) {
  std::vector<float> values(matrix.rows * matrix.width);
  bagjit::convert({matrix.data, matrix.format, std::ssize(values)}, values, {.threads = 1});
  return values;
}

void require_agreement(const bagjit::Matrix& ours, const bagjit::Matrix& theirs,
                       const std::string& who) {
  if (std::memcmp(ours.data, theirs.data, ours.rows * bagjit::row_bytes(ours.format, ours.width)) ==
      0) {
    return;
  }
  const auto expected = to_floats(ours);
  const auto actual = to_floats(theirs);
  for (std::size_t start = 0; start < expected.size(); start += ours.width) {
    const std::size_t end = start + ours.width;
    float largest = 1;
    for (auto i = start; i < end; ++i) largest = std::max(largest, std::abs(expected[i]));
    for (auto i = start; i < end; ++i) {
      if (std::abs(actual[i] - expected[i]) <= tolerance(ours.format) * largest) continue;
      throw std::runtime_error(who + " gives " + std::to_string(actual[i]) + " at element " +
                               std::to_string(i) + ", where bagjit gives " +
                               std::to_string(expected[i]));
    }
  }
}

void require_same_bits(const std::string& ours, const std::string& theirs, const std::string& who) {
  if (ours != theirs) throw std::runtime_error(who + " gives other bits");
}

}  // namespace bench::peers
