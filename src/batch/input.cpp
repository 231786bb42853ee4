#include "batch/input.hpp"

#include <limits>

namespace bagjit {

void fail_for_changing_input() {
  fail(ErrorCode::invalid_argument, "the indices or the offsets changed during the call");
}

void refuse::bags(Name owner, const Bags& bags, std::int64_t indices) {
  if (bags.form == Bags::Form::fixed) {
    require_at_most("bags", bags.count, max_lookups);
    fail(ErrorCode::invalid_argument, "%s: %ld bags of length %ld must fit in %ld indices",
         owner.field(".bags").text().data(), bags.count, bags.length, indices);
  }
  if (bags.form == Bags::Form::offsets) {
    fail(ErrorCode::invalid_argument, "%s.size = 0: must be the number of bags plus 1",
         owner.field(".offsets").text().data());
  }
  fail(ErrorCode::invalid_argument, "%s = %d: must be a Bags::Form",
       owner.field(".bags.form").text().data(), static_cast<int>(bags.form));
}

std::int64_t batch_of(const Name& owner, std::int64_t bags, std::int64_t features) {
  // Both fit in 32 bits, and that division is far quicker on older cores.
  const std::int64_t batch =
      features == 0 ? 0 : static_cast<std::uint32_t>(bags) / static_cast<std::uint32_t>(features);
  if (batch * features == bags) return batch;
  fail(ErrorCode::invalid_argument, "%s: %ld bags must divide evenly among %ld features",
       owner.field(".bags").text().data(), bags, features);
}

void refuse::positions(Name name, std::int64_t weights, std::int64_t features) {
  fail(ErrorCode::invalid_argument,
       "%s.size = %ld: must divide evenly among %ld features, for weights_by_position",
       name.text().data(), weights, features);
}

void require_batch_size_count(const Name& owner, std::span<const std::int64_t> sizes,
                              std::size_t features) {
  require_size(checked(owner.field(".batch_sizes"), sizes), static_cast<std::int64_t>(features),
               "one for each feature");
}

void require_batch_sizes(const Name& owner, std::span<const std::int64_t> sizes,
                         std::int64_t bags) {
  std::int64_t sum = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > max_lookups) {
      fail(ErrorCode::invalid_argument, "batch_sizes holds %ld: each must be in [0, %ld]", size,
           max_lookups);
    }
    sum += size;
  }
  if (sum == bags) return;
  fail(ErrorCode::invalid_argument, "%s: there are %ld, and batch_sizes asks for %ld",
       owner.field(".bags").text().data(), bags, sum);
}

// Without a branch for each bag, so that the compiler can use vectors.
std::int64_t Input::sum_of_lengths(std::int64_t first, std::int64_t last) const {
  std::uint64_t sum = 0;
  std::uint64_t bits = 0;
  with_index_type(bags_.values.type, [&]<class Length>(Length) {
    for (std::int64_t bag = first; bag < last; ++bag) {
      const auto length = static_cast<std::uint64_t>(read<Length>(bags_.values.data, bag));
      sum += length;
      bits |= length;
    }
  });
  if (bits > max_lookups) fail_for_bags();
  return static_cast<std::int64_t>(sum);
}

std::int64_t compare_lengths(const Bags& bags, const BagRange& range) {
  const bool lengths = bags.form == Bags::Form::lengths;
  const void* const values = bags.values.data;
  return with_index_type(bags.values.type, [&]<class Value>(Value) -> std::int64_t {
    using Bits = std::make_unsigned_t<Value>;  // which may wrap
    const std::int64_t second = read<Value>(values, lengths ? range.first : range.first + 1);
    const std::int64_t before = lengths ? 0 : range.position;
    if (second < before || second > range.limit) return -1;
    const std::int64_t length = second - before;
    if (length * range.bags() != range.lookups()) return -1;
    if (!lengths && range.limit - length > std::numeric_limits<Value>::max()) return -1;
    const auto step = static_cast<Bits>(lengths ? 0 : length);
    auto expected = static_cast<Bits>(second);
    Bits differences = 0;
#pragma GCC unroll 4
    for (std::int64_t bag = range.first + 1; bag < range.last; ++bag, expected += step)
      differences |= read<Bits>(values, bag) ^ expected;
    return differences == 0 ? length : -1;
  });
}

// A bag weighs as much as its lookups and one more.
BagRange Input::cut_front(BagRange& rest, std::int64_t pieces) const {
  const std::int64_t goal = rest.position + rest.first + (rest.lookups() + rest.bags()) / pieces;
  BagRange front = range(rest.first, rest.first + 1, rest.position);
  if (bags_.form == Bags::Form::lengths) {
    for (; front.last < rest.last - 1 && front.limit < goal - front.last; ++front.last)
      front.limit += std::clamp<std::int64_t>(read(bags_.values, front.last), 0, max_lookups);
  } else {
    std::int64_t low = front.last;
    for (std::int64_t high = rest.last - 1; low < high;) {
      const std::int64_t middle = (low + high) / 2;
      const bool short_of_goal = start(middle) < goal - middle;
      low = short_of_goal ? middle + 1 : low;
      high = short_of_goal ? high : middle;
    }
    front = range(rest.first, low, rest.position);
  }
  if (front.limit > rest.limit) fail_for_bags();
  rest = {front.last, rest.last, front.limit, rest.limit};
  return front;
}

Input Input::without_lengths(Arena& arena) const {
  if (bags_.form != Bags::Form::lengths) return *this;
  auto* offsets = arena.array<std::int32_t>(count_ + 1);
  offsets[0] = 0;
  for (std::int64_t bag = 0; bag < count_; ++bag) {
    const std::int64_t length = read(bags_.values, bag);
    if (length < 0 || length > indices_.size - offsets[bag]) fail_for_bags();
    offsets[bag + 1] = offsets[bag] + static_cast<std::int32_t>(length);
  }
  return {owner_, indices_, Bags::offsets(std::span<const std::int32_t>(offsets, count_ + 1))};
}

void Input::scan_bags() const {
  if (bags_.form == Bags::Form::lengths) scan_lengths();
  if (bags_.form <= Bags::Form::starts) scan_offsets();
}

void Input::fail_for_bags() const {
  scan_bags();
  fail_for_changing_input();
}

void Input::scan_lengths() const {
  std::int64_t left = indices_.size;
  for (std::int64_t bag = 0; bag < count_; ++bag) {
    const std::int64_t length = read(bags_.values, bag);
    if (length < 0 || length > left) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must be in [0, %ld], the indices left",
           owner_.field(".lengths").text().data(), bag, length, left);
    }
    left -= length;
  }
}

void Input::scan_offsets() const {
  const auto label = [&] { return owner_.field(".offsets").text(); };
  std::int64_t before = 0;
  for (std::int64_t bag = 0; bag < bags_.values.size; ++bag) {
    const std::int64_t offset = read(bags_.values, bag);
    if (bag == 0 && offset != 0) {
      fail(ErrorCode::invalid_argument, "%s[0] = %ld: must be 0", label().data(), offset);
    }
    if (offset < before) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must not be below offsets[%ld] = %ld",
           label().data(), bag, offset, bag - 1, before);
    }
    if (offset > indices_.size) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must not pass the %ld indices",
           label().data(), bag, offset, indices_.size);
    }
    before = offset;
  }
}

void Input::scan_positions(const BagRange& whole, std::int64_t weights) const {
  for (BagRange bag{0, whole.first, 0, whole.position}; bag.last < whole.last;) {
    bag = range(bag.last, bag.last + 1, bag.limit);
    if (bag.lookups() <= weights) continue;
    fail(ErrorCode::invalid_argument,
         "%s[%ld] has %ld lookups: must have at most %ld, its feature's sample_weights by position",
         owner_.field(".bags").text().data(), bag.first, bag.lookups(), weights);
  }
}

std::int64_t Input::scan_indices(const BagRange& range, const CheckedFeature& feature,
                                 std::span<const TableShape> tables, bool skips) const {
  const TableShape& table = tables[feature.table];
  if (table.takes_raw_ids()) return 0;
  const auto is_bad = [&](std::int64_t position) {
    const std::int64_t index = read(indices_, position);
    if (feature.translated && (index == no_row || index == padding_row)) return false;
    if (index < 0 || index >= table.rows) {
      if (skips) return true;
      fail(ErrorCode::bad_index, "%s[%ld] = %ld: must be in [0, %ld), the rows of %s",
           owner_.field(".indices").text().data(), position, index, table.rows,
           one_of("the table", "tables", feature.table, tables.size()).text().data());
    }
    if (table.row_map == nullptr || (index == feature.padding && feature.pooling != Pooling::none))
      return false;
    const auto row = read<std::int32_t>(table.row_map, index);
    if (row >= -1 && row < table.stored_rows) return false;
    if (skips) return true;
    fail(ErrorCode::bad_index,
         "%s[%ld] = %d, for indices[%ld]: must be in [-1, %ld), the stored rows",
         one_of("", "tables", feature.table, tables.size(), ".row_map").text().data(), index, row,
         position, table.stored_rows);
  };
  std::int64_t skipped = 0;
  for (std::int64_t position = range.position; position < range.limit; ++position)
    skipped += is_bad(position) ? 1 : 0;
  return skipped;
}

}  // namespace bagjit
