// Lookups grouped by the row that they name: what backward and training start from.
//
// Grouping checks every index and offset and changes nothing of the caller's. It takes three
// parallel steps: pack each lookup into a word, deal the words into ranges of rows, and sort each
// range, or only its repeated rows. The order within a row is always that of the lookups.
#pragma once

#include <span>
#include <utility>

#include "bagjit/backward.hpp"
#include "batch/bags.hpp"
#include "batch/radix_sort.hpp"

namespace bagjit {

// A row with more lookups than this is summed in runs of this length.
inline constexpr std::int64_t run_length = 512;

// The lookups of one feature of one batch, and where their gradients are.
struct Source {
  const CheckedLookups* lookups = nullptr;
  Slice slice;
  Rows gradient{};  // one row for each bag
  const std::int32_t* winners = nullptr;
  std::int64_t winners_stride = 0;  // in elements
  // Each table numbers the bags and the lookups of its sources in order.
  std::int64_t first_bag = 0;
  std::int64_t first_lookup = 0;
};

struct TableGroups {
  std::span<const Source> sources;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t bags = 0;
  std::int64_t lookups = 0;  // padding included
  bool fp64 = false;
  bool weighted = false;
  bool divided = false;
  bool masked = false;

  std::array<Word*, 2> words{};
  std::uint32_t* bag_of_lookup = nullptr;  // if weighted, as the words then hold lookups
  std::uint32_t* source_of_bag = nullptr;  // if there are several
  std::uint32_t* bag_counts = nullptr;     // if divided
  std::int32_t* no_winners = nullptr;      // if masked: a row of -1
  std::uint32_t* hot = nullptr;
  std::uint8_t* verdicts = nullptr;  // if its rows may come in any order
  // The kernel's arrays, in sorted order.
  void* weights = nullptr;
  void* divisors = nullptr;
  const std::int32_t** winner_rows = nullptr;
  std::int32_t* winner_keys = nullptr;
};

// A range of one table's rows. Its segments are the distinct rows.
struct Part {
  const TableGroups* table = nullptr;
  std::int64_t table_number = 0;
  std::int64_t position = 0;  // its lookups, in the table's sorted order
  std::int64_t limit = 0;
  std::uint32_t lowest_row = 0;
  int row_bits = 0;  // that its sort must look at
  int side = 0;      // which of the table's `words` holds it before the sort

  std::int64_t segments = 0;
  std::int64_t lone = 0;                 // so many come first that have one lookup, and no `starts`
  const void* addresses = nullptr;       // of each lookup's gradient row
  const void* rows = nullptr;            // uint32, for each segment
  const void* starts = nullptr;          // uint32, for each segment
  std::span<const std::uint32_t> hot{};  // the segments that are longer than a run

  [[nodiscard]] std::int64_t row(std::int64_t segment) const {
    return read<std::uint32_t>(rows, segment);
  }
  [[nodiscard]] std::int64_t start(std::int64_t segment) const {
    if (segment < lone) return position + segment;
    return segment == segments ? limit : read<std::uint32_t>(starts, segment);
  }
};

class Groups {
 public:
  // `targets` are what the gradients go to: they give each table's shape and arithmetic.
  // `paged` is any order, for rows that lie in several arrays and so on several pages each.
  enum class Order : std::uint8_t { any, paged, ascending };  // of a part's rows
  Groups(Call& call, std::span<const Rows> targets, Order order = Order::any);

  // Call one of these once. `views` holds what the call writes, and receives what the batches
  // read.
  static constexpr std::size_t views_per_batch = 6;
  Report sort(std::span<const Batch> batches, List<Rows>& views);
  // For lookups with no gradient, whose padding counts as any row does.
  Report sort(const Lookups& lookups, const Rows& written);

  [[nodiscard]] std::span<const TableGroups> tables() const { return tables_; }
  // In order of table and range of rows.
  [[nodiscard]] std::span<const Part> parts() const { return parts_; }

 private:
  struct Chunk;
  struct Bundle;

  void add_sources(std::span<const CheckedLookups> side_by_side, const Name& owner,
                   const Matrix& grad_output, std::span<const std::int32_t> given_winners,
                   const WrittenViews& written, List<Rows>& views);
  Report sort();
  void gather_sources();
  void allocate(TableGroups& table);
  void make_chunks(List<Chunk>& chunks, std::int64_t tasks);
  [[nodiscard]] bool needs_ranges(const TableGroups& table) const;
  void make_bundles(std::span<Chunk> chunks, List<Bundle>& bundles);
  void make_parts(std::span<Bundle> bundles, std::int64_t tasks);

  Call& call_;
  Order order_;
  List<TableShape> shapes_;
  List<TableGroups> tables_;
  List<CheckedLookups> lookups_;
  List<Source> sources_;
  List<Part> parts_;
  std::int64_t lookup_count_ = 0;
};

// Sorts a part, finds its segments and fills in the kernel's arrays.
void sort_part(Part& part);

}  // namespace bagjit
