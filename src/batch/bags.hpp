// A call's lookups, with every form of bags reduced to one.
//
// Only what costs nothing is checked up front. Kernels check each offset and index as they read
// it; when one stops, `scan` finds the first fault and names it.
#pragma once

#include <span>

#include "bagjit/lookups.hpp"
#include "plan/call.hpp"

namespace bagjit {

// What the lookups need to know of a table.
struct TableShape {
  std::int64_t rows = 0;  // that an index may name
  std::int64_t width = 0;
  const void* row_map = nullptr;
  std::int64_t stored_rows = 0;
};

// Some bags in a row, and their lookups.
struct BagRange {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::int64_t position = 0;
  std::int64_t limit = 0;

  [[nodiscard]] std::int64_t bags() const { return last - first; }
  [[nodiscard]] std::int64_t lookups() const { return limit - position; }
};

// One feature's part of a call.
struct Slice {
  std::int64_t table = 0;
  Pooling pooling = Pooling::sum;
  std::int64_t padding = -1;
  bool weighted = false;
  std::int64_t column = 0;  // where it starts in the output
  BagRange range;
};

class CheckedLookups {
 public:
  // `owner` starts the names in errors, and may be empty.
  CheckedLookups(Call& call, const Lookups& lookups, std::span<const TableShape> tables,
                 const Name& owner = {""});

  [[nodiscard]] const Lookups& given() const { return lookups_; }
  [[nodiscard]] std::span<const Slice> slices() const { return slices_; }
  [[nodiscard]] std::int64_t output_rows() const { return batch_; }
  [[nodiscard]] std::int64_t output_width() const { return width_; }
  // The indices, the bags and the sample weights.
  [[nodiscard]] std::span<const Rows> arrays() const { return arrays_; }
  [[nodiscard]] Name name(const char* field) const { return {owner_.head, owner_.index, field}; }

  // Where a bag starts, as given: it may be wrong.
  [[nodiscard]] std::int64_t start(std::int64_t bag) const {
    if (bag == bag_count_) return end_;
    return offsets_type_ == Integer::absent ? bag * length_ : read(offsets_type_, offsets_, bag);
  }
  void describe_bags(GatherKey& key, KernelArgs& args) const;

  // Calls take(range) on at most `pieces` ranges of about equal work, which cover `whole`.
  template <class Take>
  void split(const BagRange& whole, std::int64_t pieces, Take take) const {
    BagRange rest = whole;
    for (; pieces > 1 && rest.bags() > 1; --pieces) take(cut_front(rest, pieces));
    if (rest.bags() > 0) take(rest);
  }

  // Throws at the first bad offset, or bad index that may not be skipped. Returns the skipped.
  [[nodiscard]] std::int64_t scan() const;
  // From the statuses of the kernels that ran, or'ed together.
  [[nodiscard]] Report conclude(std::int64_t status) const;

 private:
  void read_bags(Call& call);
  void sum_lengths(Call& call);
  void add_slice(const Feature& feature, const Name& name);
  [[nodiscard]] BagRange range(std::int64_t first, std::int64_t last) const;
  BagRange cut_front(BagRange& rest, std::int64_t pieces) const;
  [[nodiscard]] bool is_bad(const Slice& slice, std::int64_t position) const;
  void scan_offsets() const;

  const Lookups& lookups_;
  std::span<const TableShape> tables_;
  Name owner_;
  std::array<Rows, 3> arrays_;
  List<Slice> slices_;
  Integer offsets_type_ = Integer::absent;
  const void* offsets_ = nullptr;
  std::int64_t length_ = 0;
  std::int64_t bag_count_ = 0;
  std::int64_t end_ = 0;  // of the last bag
  std::int64_t batch_ = 0;
  std::int64_t width_ = 0;
};

// For when a kernel stopped, yet a scan finds no fault.
[[noreturn]] void fail_for_changing_input();

// The share of `tasks` that a part of the work deserves.
inline std::int64_t share(std::int64_t tasks, std::int64_t part, std::int64_t whole) {
  return tasks <= 1 ? 1 : std::max<std::int64_t>(1, divide_up(part, divide_up(whole, tasks)));
}

}  // namespace bagjit
