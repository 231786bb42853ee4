#include "batch/groups.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <type_traits>

#include "batch/repeats.hpp"
#include "batch/side_by_side.hpp"

namespace bagjit {
namespace {

constexpr int bucket_bits = 8;

using Buckets = std::array<std::uint32_t, 1 << bucket_bits>;

struct Piles {
  std::array<std::uint8_t, 1 << bucket_bits> of_bucket;
  Buckets starts;
};

int row_bits(std::int64_t rows) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(std::max(rows, 1L) - 1)));
}

int bucket_shift(const TableGroups& table) {
  return std::max(0, row_bits(table.rows) - bucket_bits);
}

}  // namespace

// Some bags of one source.
struct Groups::Chunk {
  const TableGroups* table;
  const Source* source;
  BagRange range;
  std::int64_t kept = 0;
  std::int64_t status = kernel_done;

  [[nodiscard]] std::int64_t lookup_number(std::int64_t position) const {
    return source->first_lookup + position - source->slice.range.position;
  }
  [[nodiscard]] std::span<Word> words() const {
    return {table->words[0] + lookup_number(range.position), static_cast<std::size_t>(kept)};
  }

  // The words alone, for bags of one length. With no branch on an index, it takes several at a
  // time. Returns false if one of them names no row.
  template <class Index>
  bool pack_evenly(auto length) {
    using Bits = std::make_unsigned_t<Index>;
    const void* const indices =
        advance(source->lookups->indices().data, range.position * std::int64_t{sizeof(Index)});
    const auto last_row = static_cast<Bits>(
        std::min<std::int64_t>(table->rows - 1, std::numeric_limits<Index>::max()));
    const std::int64_t bags = range.bags();
    auto number =
        static_cast<std::uint32_t>(source->first_bag + range.first - source->slice.range.first);
    void* __restrict const made = words().data();
    Bits signs = 0;
#pragma GCC unroll 2
    for (std::int64_t bag = 0; bag < bags; ++bag, ++number) {
      for (std::int64_t i = bag * length; i < (bag + 1) * length; ++i) {
        const Bits row = read<Bits>(indices, i);
        signs |= row | (last_row - row);
        write(made, 2 * i, number);  // by halves, which vectors only interleave
        write(made, 2 * i + 1, static_cast<std::uint32_t>(row));
      }
    }
    kept = bags * length;
    return static_cast<Index>(signs) >= 0;
  }

  // Where `plain`, only the words are wanted.
  template <class Index, bool plain>
  void pack_as() {
    const Lookups& given = source->lookups->given();
    const void* const indices = source->lookups->indices().data;
    const auto rows = static_cast<std::uint64_t>(table->rows);
    const auto padding = static_cast<std::uint64_t>(source->slice.padding);
    const std::int64_t to_number = lookup_number(0);
    const bool weighted = !plain && table->weighted;
    const auto [first, last, start, limit] = range;
    Word* next = words().data();
    std::int64_t position = start;
    std::int64_t number = source->first_bag + first - source->slice.range.first;
    for (std::int64_t bag = first; bag < last; ++bag, ++number) {
      const std::int64_t end = source->lookups->start(bag + 1);  // which may be wrong
      if (end < position || end > limit) {
        status = kernel_stopped;
        return;
      }
      const Word* const before = next;
      std::int64_t without_row = 0;
      for (; position < end; ++position) {
        const auto row = static_cast<std::uint64_t>(std::int64_t{read<Index>(indices, position)});
        if (row >= rows) [[unlikely]] {
          if (source->slice.translated && row >= static_cast<std::uint64_t>(padding_row)) {
            without_row += row == static_cast<std::uint64_t>(no_row) ? 1 : 0;
          } else {
            status = given.skip_bad_indices ? kernel_skipped : kernel_stopped;
          }
          continue;
        }
        if (weighted) table->bag_of_lookup[position + to_number] = number;
        *next = row << 32 | (weighted ? position + to_number : number);
        next += row != padding ? 1 : 0;
      }
      if (plain) continue;
      if (table->source_of_bag != nullptr)
        table->source_of_bag[number] = source - table->sources.data();
      if (table->divided) table->bag_counts[number] = next - before + without_row;
    }
    kept = next - words().data();
  }

  void pack() {
    const CheckedLookups& lookups = *source->lookups;
    with_index_type(lookups.given().indices.type, [&]<class Index>(Index) {
      if (table->weighted || table->divided || table->source_of_bag != nullptr)
        return pack_as<Index, false>();
      const std::int64_t length =
          source->slice.padding < 0 ? common_length(lookups.bags(), range) : -1;
      const bool even = length > 0 && length * range.bags() == range.lookups();
      if (even && (length == 1 ? pack_evenly<Index>(std::integral_constant<int, 1>{})
                               : pack_evenly<Index>(length)))
        return;
      kept = 0;
      pack_as<Index, true>();
    });
  }
};

// Neighbouring chunks of one table that one thread takes, so that short ones share their counts.
struct Groups::Bundle {
  std::span<Chunk> chunks;
  // Null if the table has one small chunk. First its own words in each bucket, then those of the
  // table's earlier bundles.
  Buckets* buckets = nullptr;
  const Piles* piles = nullptr;

  [[nodiscard]] const TableGroups& table() const { return *chunks[0].table; }

  void pack() const {
    const int shift = bucket_shift(table());
    if (buckets != nullptr) buckets->fill(0);
    for (Chunk& chunk : chunks) {
      chunk.pack();
      if (buckets == nullptr) continue;
      const auto bucket_of = [shift](Word word) { return row_of(word) >> shift; };
      for_each_word(chunk.words().data(), chunk.kept, bucket_of,
                    [&](std::uint32_t bucket) { ++(*buckets)[bucket]; });
    }
  }

  void deal() const {
    if (buckets == nullptr) return;
    const int shift = bucket_shift(table());
    Word* const dealt = table().words[1];
    const auto& of_bucket = piles->of_bucket;
    Buckets places = piles->starts;
    for (std::size_t b = 0; b < places.size(); ++b) places[of_bucket[b]] += (*buckets)[b];
    const auto pile_of = [&](Word word) { return of_bucket[row_of(word) >> shift]; };
    for (const Chunk& chunk : chunks)
      deal_words(chunk.words().data(), chunk.kept, pile_of, places.data(), dealt);
  }
};

Groups::Groups(Call& call, std::span<const Rows> targets, Order order)
    : call_(call),
      order_(order),
      shapes_(call.list<TableShape>(targets.size())),
      tables_(call.list<TableGroups>(targets.size())),
      lookups_(&call.arena),
      sources_(&call.arena),
      parts_(&call.arena) {
  for (const Rows& target : targets) {
    shapes_.push_back({target.rows, target.width});
    tables_.push_back({.sources = {},
                       .rows = target.rows,
                       .width = target.width,
                       .fp64 = target.format == Format::fp64});
  }
}

Report Groups::sort(std::span<const Batch> batches, List<Rows>& views) {
  std::size_t features = 0;
  std::size_t arrays = 0;
  for (const Batch& batch : batches) {
    require_at_most("features", std::ssize(batch.lookups.features), max_tables);
    require_at_most("features", std::ssize(batch.lookups.by_feature), max_tables);
    features += std::max<std::size_t>(1, batch.lookups.features.size());
    arrays += side_by_side_count(batch.lookups);
  }
  views.reserve(views.size() + views_per_batch * arrays);
  const WrittenViews written(views);
  sources_.reserve(features);
  lookups_.reserve(arrays);  // the sources point into it
  for (const Batch& batch : batches) {
    const Name name = one_of("", "batches", &batch - batches.data(), batches.size());
    add_sources(
        add_side_by_side(call_, batch.lookups, shapes_, name, batch.grad_output.rows, lookups_),
        name, batch.grad_output, batch.winners, written, views);
  }
  require_all_apart(views);
  return sort();
}

Report Groups::sort(const Lookups& lookups, const Rows& written) {
  require_at_most("features", std::ssize(lookups.by_feature), max_tables);
  lookups_.reserve(side_by_side_count(lookups));
  for (const CheckedLookups& added : add_side_by_side(call_, lookups, shapes_, {""}, 1, lookups_)) {
    for (Slice slice : added.slices()) {
      slice = {{.table = slice.table, .translated = slice.translated}, 0, slice.range};
      sources_.push_back({&added, slice});
    }
    for (const Rows& input : added.arrays()) require_apart(written, input);
  }
  return sort();
}

void Groups::add_sources(std::span<const CheckedLookups> side_by_side, const Name& owner,
                         const Matrix& grad_output, std::span<const std::int32_t> given_winners,
                         const WrittenViews& written, List<Rows>& views) {
  const auto add_view = [&](const Rows& view) {
    if (written.may_touch(view)) views.push_back(view);
  };
  std::int64_t width = 0;
  for (const CheckedLookups& lookups : side_by_side) {
    width += lookups.output_width();
    for (const Rows& array : lookups.arrays()) add_view(array);
  }
  const Rows gradient =
      checked(owner.field(".grad_output"), grad_output, Accepts::floats, max_joined_width);
  require_shape(gradient, side_by_side[0].output_rows(), width);
  const Rows winners = checked(owner.field(".winners"), given_winners);
  add_view(gradient);
  add_view(winners);

  std::int64_t column = 0;
  for (const CheckedLookups& lookups : side_by_side) {
    for (const Slice& slice : lookups.slices()) {
      Source& source = sources_.emplace_back(Source{&lookups, slice});
      source.slice.column += column;
      source.gradient = source.slice.part_of(gradient, shapes_[slice.table].width);
      if (slice.pooling != Pooling::max) continue;
      require_size(winners, gradient.rows * width, "as forward wrote them for max pooling");
      source.winners = given_winners.data() + (winners.width == 0 ? 0 : column + slice.column);
      source.winners_stride = slice.own_stride >= 0 ? slice.own_stride : width;
    }
    column += lookups.output_width();
  }
}

// Gives each table its sources, in the order in which they were added.
void Groups::gather_sources() {
  const auto order = [](const Source& s) {
    return std::tuple(s.slice.table, s.lookups, s.slice.range.first, s.slice.column);
  };
  if (!std::ranges::is_sorted(sources_, {}, order)) std::ranges::sort(sources_, {}, order);
  for (Source& source : sources_) {
    TableGroups& table = tables_[source.slice.table];
    const Source* first = table.sources.empty() ? &source : table.sources.data();
    table.sources = {first, table.sources.size() + 1};
    if (source.gradient.format != first->gradient.format) {
      fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s, as for the same table before",
           source.gradient.name.text().data(), name(source.gradient.format),
           name(first->gradient.format));
    }
    source.first_bag = table.bags;
    source.first_lookup = table.lookups;
    table.bags += source.slice.range.bags();
    table.lookups += source.slice.range.lookups();
    lookup_count_ += source.slice.range.lookups();
    require_at_most("bags for one table", table.bags, max_lookups);
    require_at_most("lookups", lookup_count_, max_lookups);
    table.weighted |= source.slice.weighted;
    table.divided |= source.slice.pooling == Pooling::mean;
    table.masked |= source.slice.pooling == Pooling::max;
    table.fp64 |= source.gradient.format == Format::fp64 ||
                  (source.slice.weighted && source.lookups->weights().format == Format::fp64);
  }
}

void Groups::allocate(TableGroups& table) {
  Arena& arena = call_.arena;
  const auto reals = [&]() -> void* {
    return arena.array<float>(table.lookups << (table.fp64 ? 1 : 0));
  };
  for (Word*& words : table.words) words = arena.array<Word>(table.lookups);
  table.hot = arena.array<std::uint32_t>(table.lookups / run_length);
  if (order_ != Order::ascending && call_.isa != Isa::portable &&
      may_mostly_differ(table.lookups, row_bits(table.rows)))
    table.verdicts = arena.array<std::uint8_t>(table.lookups);
  if (table.sources.size() > 1) table.source_of_bag = arena.array<std::uint32_t>(table.bags);
  if (table.weighted) {
    table.bag_of_lookup = arena.array<std::uint32_t>(table.lookups);
    table.weights = reals();
  }
  if (table.divided) {
    table.bag_counts = arena.array<std::uint32_t>(table.bags);
    table.divisors = reals();
  }
  if (table.masked) {
    table.no_winners = arena.array<std::int32_t>(table.width);
    std::fill_n(table.no_winners, table.width, -1);
    table.winner_rows = arena.array<const std::int32_t*>(table.lookups);
    table.winner_keys = arena.array<std::int32_t>(table.lookups);
  }
}

void Groups::make_chunks(List<Chunk>& chunks, std::int64_t tasks) {
  for (TableGroups& table : tables_) {
    allocate(table);
    for (const Source& source : table.sources) {
      const BagRange& whole = source.slice.range;
      source.lookups->split(whole, share(tasks, whole.lookups(), lookup_count_),
                            [&](const BagRange& range) {
                              chunks.push_back({&table, &source, range});
                            });
    }
  }
}

bool Groups::needs_ranges(const TableGroups& table) const {
  const Tuning& tuning = call_.host.tuning;
  const bool paged = order_ == Order::paged && table.rows >= tuning.paged_rows;
  return table.lookups > (paged ? tuning.paged_lookups : tuning.sorted_lookups);
}

void Groups::make_bundles(std::span<Chunk> chunks, List<Bundle>& bundles) {
  for (auto first = chunks.begin(); first != chunks.end();) {
    const TableGroups& table = *first->table;
    auto last = first + 1;
    for (std::int64_t lookups = first->range.lookups();
         last != chunks.end() && last->table == &table &&
         (lookups += last->range.lookups()) <= call_.host.tuning.bundled_lookups;)
      ++last;
    const bool alone = first->range.bags() == table.bags && !needs_ranges(table);
    bundles.push_back({{first, last}, alone ? nullptr : call_.arena.array<Buckets>(1)});
    first = last;
  }
}

// Takes the bundles of one table. Neighbouring buckets make up parts of about equal size.
void Groups::make_parts(std::span<Bundle> bundles, std::int64_t tasks) {
  const TableGroups& table = bundles[0].table();
  Part part{.table = &table, .table_number = &table - tables_.data()};
  if (bundles[0].buckets == nullptr) {
    part.limit = bundles[0].chunks[0].kept;
    part.row_bits = row_bits(table.rows);
    if (part.limit > 0) parts_.push_back(part);
    return;
  }
  Piles& piles = *new (call_.arena.array<Piles>(1)) Piles{};
  Buckets sizes{};
  for (Bundle& bundle : bundles) {
    Buckets& own = *bundle.buckets;
    for (std::size_t b = 0; b < sizes.size(); ++b) sizes[b] += std::exchange(own[b], sizes[b]);
    bundle.piles = &piles;
  }
  const Tuning& tuning = call_.host.tuning;
  std::int64_t goal =
      std::min<std::int64_t>(tuning.sorted_lookups, divide_up(lookup_count_, tasks));
  if (needs_ranges(table))
    goal = std::min(goal, tuning.range_lookups * std::max(table.width / tuning.range_width, 1L));
  const int shift = bucket_shift(table);
  part.side = 1;
  for (std::uint32_t b = 0; b < sizes.size(); ++b) {
    if (sizes[b] == 0) continue;
    if (part.limit > part.position && part.limit - part.position + sizes[b] / 2 > goal) {
      parts_.push_back(part);
      part.position = part.limit;
    }
    if (part.limit == part.position) part.lowest_row = b << shift;
    // A part is one pile, in the order of its lookups. But where a bucket is one row, dealing each
    // to a pile of its own sorts them.
    piles.of_bucket[b] = shift == 0 ? b : part.lowest_row >> shift;
    piles.starts[b] = part.limit;
    part.limit += sizes[b];
    part.row_bits = shift == 0 ? 0 : row_bits((std::int64_t{b + 1} << shift) - part.lowest_row);
  }
  if (part.limit > part.position) parts_.push_back(part);
}

Report Groups::sort() {
  gather_sources();
  const std::int64_t tasks = call_.team.tasks_for(lookup_count_ * call_.host.tuning.grouping_work);
  const bool shared = tasks > 1;
  List<Chunk> chunks = call_.list<Chunk>(tasks + sources_.size());
  make_chunks(chunks, tasks);
  List<Bundle> bundles = call_.list<Bundle>(chunks.size());
  make_bundles(chunks, bundles);
  call_.team.run(std::ssize(bundles), shared, [&](std::int64_t i) { bundles[i].pack(); });

  Report report;
  std::int64_t status = kernel_done;
  for (const Chunk& chunk : chunks) status |= chunk.status;
  for (const CheckedLookups& lookups : lookups_) {
    if (status != kernel_done || lookups.shared()) report.skipped += lookups.scan();
  }
  if ((status & kernel_stopped) != 0) fail_for_changing_input();

  parts_.reserve(2 * (tasks + lookup_count_ / call_.host.tuning.range_lookups) + tables_.size());
  for (auto first = bundles.begin(); first != bundles.end();) {
    const auto last = std::find_if(first, bundles.end(), [&](const Bundle& bundle) {
      return &bundle.table() != &first->table();
    });
    make_parts({first, last}, tasks);
    first = last;
  }
  call_.team.run(std::ssize(bundles), shared, [&](std::int64_t i) { bundles[i].deal(); });
  call_.team.run(std::ssize(parts_), shared, [&](std::int64_t i) { sort_part(parts_[i]); });
  return report;
}

}  // namespace bagjit
