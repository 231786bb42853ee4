// The layer of all that depends on the indices: bags, raw ids, grouping by row, and the tasks that
// call kernels. It uses plan/ and what lies under that, and ops/ puts its pieces together.
//
// Indices with their bags and sample weights, as the caller gave them.
//
// Only what costs nothing is checked up front. Kernels check each offset and index as they read
// it; when one stops, a scan finds the first fault and names it.
#pragma once

#include <algorithm>

#include "bagjit/prepared.hpp"
#include "plan/tables.hpp"

namespace bagjit {

// Some bags in a row, and their lookups.
struct BagRange {
  std::int64_t first = 0;
  std::int64_t last = 0;
  std::int64_t position = 0;
  std::int64_t limit = 0;

  [[nodiscard]] std::int64_t bags() const { return last - first; }
  [[nodiscard]] std::int64_t lookups() const { return limit - position; }
};

// For when a kernel stopped, yet a scan finds no fault.
[[noreturn]] void fail_for_changing_input();

namespace refuse {
[[noreturn]] void bags(Name owner, const Bags& bags, std::int64_t indices);
[[noreturn]] void positions(Name name, std::int64_t weights, std::int64_t features);
}  // namespace refuse

// Checks all that does not depend on the arrays' contents, and calls visit(Rows) on each array.
// `owner` starts the names in errors, and may be empty. The sample weights go by position for
// `positioned` features, or by lookup if that is 0.
template <class Visit>
[[gnu::always_inline]] inline void check_arrays(const Name& owner, const FeatureInput& arrays,
                                                std::int64_t positioned, Visit visit) {
  const auto& [indices, bags, weights, shared, choices] = arrays;
  visit(checked(owner.field(".indices"), indices));
  if (choices.size != 0) visit(checked(owner.field(".choices"), choices));
  if (weights.data != nullptr) {
    const Rows array = checked(owner.field(".sample_weights"), weights, Accepts::floats);
    if (positioned == 0) require_size(array, indices.size, "one for each index");
    if (positioned != 0 && weights.size % positioned != 0)
      refuse::positions(array.name, weights.size, positioned);
    visit(array);
  }
  if (bags.form == Bags::Form::fixed) {
    std::int64_t lookups = 0;
    if (bags.count < 0 || bags.count > max_lookups || bags.length < 0 ||
        __builtin_mul_overflow(bags.count, bags.length, &lookups) || lookups > indices.size)
      refuse::bags(owner, bags, indices.size);
    return;
  }
  if (bags.form > Bags::Form::fixed) refuse::bags(owner, bags, indices.size);
  const bool lengths = bags.form == Bags::Form::lengths;
  visit(checked(owner.field(lengths ? ".lengths" : ".offsets"), bags.values));
  if (bags.form == Bags::Form::offsets && bags.values.size == 0)
    refuse::bags(owner, bags, indices.size);
}

// Without pooling, each index is a bag and the given ones are not read.
inline Bags bags_of(const Indices& indices, const Bags& given, Pooling pooling) {
  return pooling == Pooling::none ? Bags::fixed(indices.size, 1) : given;
}

inline std::int64_t count_of(const Bags& bags) {
  if (bags.form == Bags::Form::fixed) return bags.count;
  return bags.values.size - (bags.form == Bags::Form::offsets ? 1 : 0);
}

std::int64_t compare_lengths(const Bags& bags, const BagRange& range);

// The length that all these bags have, or -1.
inline std::int64_t common_length(const Bags& bags, const BagRange& range) {
  if (range.bags() == 1) return range.lookups();
  return bags.form == Bags::Form::fixed ? bags.length : compare_lengths(bags, range);
}

// The bags of each of so many features.
std::int64_t batch_of(const Name& owner, std::int64_t bags, std::int64_t features);

// There must be one batch size for each feature, and those of an array must add up to its bags.
void require_batch_size_count(const Name& owner, std::span<const std::int64_t> sizes,
                              std::size_t features);
void require_batch_sizes(const Name& owner, std::span<const std::int64_t> sizes, std::int64_t bags);

// One feature's part of the sample weights that go by position.
inline Vector positions_of(const Vector& all, std::int64_t feature, std::int64_t features) {
  if (all.data == nullptr) return {};
  const std::int64_t each = all.size / features;
  return {advance(all.data, layout(all.format).bytes(feature * each)), all.format, each};
}

// For a Request or Lookups by feature: it has one input for each, and no arrays of its own.
inline void require_one_layout(const auto& request, std::size_t features) {
  if (request.by_feature.size() != features) {
    fail(ErrorCode::invalid_argument, "by_feature.size = %zu: must be %zu, one for each feature",
         request.by_feature.size(), features);
  }
  if (request.indices.size != 0 || request.bags.values.size != 0 || request.bags.count != 0 ||
      request.sample_weights.size != 0 || request.choices.size != 0) {
    fail(ErrorCode::invalid_argument,
         "by_feature: each has its own indices, bags, sample_weights and choices, so the "
         "request's must not be set");
  }
}

inline void require_same_batch(std::int64_t feature, std::int64_t bags, std::int64_t batch) {
  if (bags == batch) return;
  fail(ErrorCode::invalid_argument,
       "by_feature[%ld] has %ld bags: must have %ld, as by_feature[0] has", feature, bags, batch);
}

// Reads arrays that `check_arrays` has passed.
class Input {
 public:
  Input(const Name& owner, const Indices& indices, const Bags& bags)
      : owner_(owner), indices_(indices), bags_(bags), count_(count_of(bags)), end_(indices.size) {
    if (bags.form > Bags::Form::starts || bags.values.size == 0) return;
    if (bags.form == Bags::Form::offsets) end_ = read(bags.values, count_);
    if (read(bags.values, 0) != 0 || end_ < 0 || end_ > indices.size) fail_for_bags();
  }

  [[nodiscard]] const Indices& indices() const { return indices_; }
  [[nodiscard]] const Bags& bags() const { return bags_; }
  [[nodiscard]] std::int64_t count() const { return count_; }

  // Where a bag starts, as given: it may be wrong. Not for lengths.
  [[nodiscard]] std::int64_t start(std::int64_t bag) const {
    if (bags_.form == Bags::Form::fixed) return bag * bags_.length;
    return bag == count_ ? end_ : read(bags_.values, bag);
  }

  // The bags [first, last), which start at `position`. Throws if they end outside the indices.
  [[nodiscard]] BagRange range(std::int64_t first, std::int64_t last, std::int64_t position) const {
    if (first == last) return {first, last, position, position};
    const std::int64_t limit =
        bags_.form == Bags::Form::lengths ? position + sum_of_lengths(first, last) : start(last);
    if (limit < position || limit > end_) fail_for_bags();
    return {first, last, position, limit};
  }

  // Calls take(range) on each of the next `count` ranges of `batch` bags after `before`.
  template <class Take>
  [[gnu::always_inline]] BagRange for_ranges(BagRange before, std::int64_t count,
                                             std::int64_t batch, Take take) const {
    // Most of a small request's ranges end at an offset, and their loop decides nothing else.
    const bool at_offsets = bags_.form <= Bags::Form::starts && batch != 0;
    if (at_offsets) {
      with_index_type(
          bags_.values.type, [&]<class Offset>(Offset) __attribute__((always_inline)) {
            const void* const offsets = bags_.values.data;
            const std::int64_t end = end_;
            for (; count > 1; --count) {
              const std::int64_t last = before.last + batch;
              before = {before.last, last, before.limit, read<Offset>(offsets, last)};
              if (before.limit < before.position || before.limit > end) fail_for_bags();
              take(before);
            }
          });
    }
    for (; count > 0; --count) take(before = range(before.last, before.last + batch, before.limit));
    return before;
  }

  // Calls take(range) on at most `pieces` ranges of about equal work, which cover `whole`.
  template <class Take>
  void split(const BagRange& whole, std::int64_t pieces, Take take) const {
    BagRange rest = whole;
    for (; pieces > 1 && rest.bags() > 1; --pieces) take(cut_front(rest, pieces));
    if (rest.bags() > 0) take(rest);
  }

  // The same bags, with lengths turned into offsets in `arena`.
  [[nodiscard]] Input without_lengths(Arena& arena) const;

  // Throws at the first bad offset or length.
  void scan_bags() const;
  // Throws at the first of these bags that has more lookups than its feature has weights.
  void scan_positions(const BagRange& whole, std::int64_t weights) const;
  // Throws at the first bad index of a feature. If they may be skipped, it counts them instead.
  [[nodiscard]] std::int64_t scan_indices(const BagRange& range, const CheckedFeature& feature,
                                          std::span<const TableShape> tables, bool skips) const;
  [[noreturn]] void fail_for_bags() const;

 private:
  [[nodiscard]] std::int64_t sum_of_lengths(std::int64_t first, std::int64_t last) const;
  BagRange cut_front(BagRange& rest, std::int64_t pieces) const;
  void scan_lengths() const;
  void scan_offsets() const;

  Name owner_;
  Indices indices_;
  Bags bags_;
  std::int64_t count_;
  std::int64_t end_;  // no bag may pass it
};

// The share of `tasks` that a part of the work deserves.
inline std::int64_t share(std::int64_t tasks, std::int64_t part, std::int64_t whole) {
  return tasks <= 1 ? 1 : std::max<std::int64_t>(1, divide_up(part, divide_up(whole, tasks)));
}

}  // namespace bagjit
