// The last step of grouping: from a part's words to the arrays that a kernel reads.
#include <algorithm>
#include <utility>

#include "batch/groups.hpp"
#include "batch/repeats.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// Branch-free: every word is written to the next free slot, which only a new row keeps.
std::int64_t find_segments(const Word* words, const Part& part, void* rows, void* starts) {
  std::int64_t segments = part.lone;
  std::uint32_t position = part.position + part.lone;
  std::uint32_t previous = ~row_of(words[position]);
  for_each_word(words + position, part.limit - position, row_of, [&](std::uint32_t row) {
    write(rows, segments, row);
    write(starts, segments, position++);
    segments += row != previous ? 1 : 0;
    previous = row;
  });
  return segments;
}

// A part's share of the table's list has room, since each hot row has over a run of lookups.
void find_hot_rows(Part& part) {
  if (part.limit - part.position - part.segments < run_length) return;
  std::uint32_t* hot = part.table->hot + part.position / run_length;
  std::size_t count = 0;
  for (std::int64_t segment = part.lone; segment < part.segments; ++segment) {
    if (part.start(segment + 1) - part.start(segment) > run_length) hot[count++] = segment;
  }
  part.hot = {hot, count};
}

Word address_of(const void* row) { return reinterpret_cast<std::uintptr_t>(row); }

// Where sources of one table differ in pooling, each gets a weight of 1, a divisor of 1 or a mask
// of all columns for what it lacks, and none of these changes its bits.
template <class Real>
void describe_lookups(const Part& part, Word* words) {
  const TableGroups& table = *part.table;
  Word previous = ~Word{0};
  for (std::int64_t i = part.position; i < part.limit; ++i) {
    const auto origin = static_cast<std::uint32_t>(words[i]);
    const std::int64_t bag = table.weighted ? table.bag_of_lookup[origin] : origin;
    const Source& source = table.sources[table.sources.size() > 1 ? table.source_of_bag[bag] : 0];
    const std::int64_t own_bag = bag - source.first_bag;
    if (table.weighted) {
      const Vector& weights = source.lookups->weights();
      const std::int64_t position = origin - source.first_lookup + source.slice.range.position;
      Real weight = 1;
      if (source.slice.weighted) {
        weight = weights.format == Format::fp32
                     ? read<float>(weights.data, position)
                     : portable::load_one<Real>(weights.format, weights.data, position);
      }
      write(table.weights, i, weight);
    }
    if (table.divided) {
      const bool mean = source.slice.pooling == Pooling::mean;
      write(table.divisors, i, static_cast<Real>(mean ? table.bag_counts[bag] : 1));
    }
    if (table.masked) {
      // Winners name rows, so a row that a bag holds twice must take its gradient once.
      const bool max = source.slice.pooling == Pooling::max;
      const Word row_and_bag = Word{row_of(words[i])} << 32 | bag;
      const bool repeated = std::exchange(previous, row_and_bag) == row_and_bag;
      table.winner_rows[i] =
          max && !repeated ? source.winners + own_bag * source.winners_stride : table.no_winners;
      table.winner_keys[i] = max ? static_cast<std::int32_t>(row_of(words[i])) : -1;
    }
    words[i] = address_of(source.gradient.data) + own_bag * source.gradient.stride;
  }
}

// Only where nothing but the address of its gradient describes a lookup.
std::optional<GradientRows> plain_gradient(const TableGroups& table) {
  const Rows& gradient = table.sources[0].gradient;
  if (table.sources.size() > 1 || table.weighted || table.divided || table.masked ||
      !std::in_range<std::uint32_t>(gradient.stride))
    return {};
  return GradientRows{address_of(gradient.data), static_cast<std::uint32_t>(gradient.stride)};
}

// Brings each row's words together. Returns whichever of the two arrays then holds them.
Word* group_by_row(Part& part, Word* words, Word* spare) {
  const TableGroups& table = *part.table;
  const std::int64_t count = part.limit - part.position;
  if (table.verdicts == nullptr || !may_mostly_differ(count, part.row_bits))
    return sort_by_row(words, spare, count, part.lowest_row, part.row_bits);
  part.lone =
      split_off_repeats(words, spare, count, table.verdicts + part.position, plain_gradient(table));
  Word* const others = words + part.lone;
  const std::int64_t left = count - part.lone;
  const Word* sorted = sort_by_row(others, spare + part.lone, left, part.lowest_row, part.row_bits);
  if (sorted != others) std::copy_n(sorted, left, others);
  return words;
}

}  // namespace

void sort_part(Part& part) {
  const TableGroups& table = *part.table;
  const std::int64_t count = part.limit - part.position;
  Word* words = table.words[part.side];
  Word* spare = table.words[1 - part.side];
  if (group_by_row(part, words + part.position, spare + part.position) != words + part.position)
    std::swap(words, spare);
  // The rows and the starts share the spare words, and the addresses replace the sorted ones.
  void* rows = spare + part.position;
  void* starts = advance(rows, count * 4);
  part.segments = find_segments(words, part, rows, starts);
  part.rows = rows;
  part.starts = starts;
  part.addresses = words;
  find_hot_rows(part);

  if (const std::optional<GradientRows> gradient = plain_gradient(table)) {
    const std::span others(words + part.position + part.lone, words + part.limit);
    std::ranges::transform(others, others.begin(), *gradient);
  } else {
    table.fp64 ? describe_lookups<double>(part, words) : describe_lookups<float>(part, words);
  }
}

}  // namespace bagjit
