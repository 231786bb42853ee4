#include "batch/bags.hpp"

namespace bagjit {

void fail_for_changing_input() {
  fail(ErrorCode::invalid_argument, "the indices or the offsets changed during the call");
}

CheckedLookups::CheckedLookups(Call& call, const Lookups& lookups,
                               std::span<const TableShape> tables, const Name& owner)
    : lookups_(lookups), tables_(tables), owner_(owner), slices_(&call.arena) {
  require_at_most("tables", std::ssize(tables), max_tables);
  require_at_most("features", std::ssize(lookups.features), max_tables);
  arrays_[0] = checked(name(".indices"), lookups.indices);
  if (lookups.sample_weights.data != nullptr) {
    arrays_[2] = checked(name(".sample_weights"), lookups.sample_weights, Accepts::floats);
    require_size(arrays_[2], lookups.indices.size, "one for each index");
  }
  if (!lookups.features.empty() &&
      (lookups.pooling != Pooling::sum || lookups.padding_idx || lookups.table != 0)) {
    fail(ErrorCode::invalid_argument,
         "%s: each has its own table, pooling and padding_idx, so the call's must not be set",
         name(".features").text().data());
  }
  read_bags(call);

  const std::int64_t features = std::max<std::int64_t>(1, std::ssize(lookups.features));
  batch_ = features == 1 ? bag_count_ : bag_count_ / features;
  if (batch_ * features != bag_count_) {
    fail(ErrorCode::invalid_argument, "%s: %ld bags must divide evenly among %ld features",
         name(".bags").text().data(), bag_count_, features);
  }
  slices_.reserve(features);
  if (lookups.features.empty())
    add_slice({lookups.table, lookups.pooling, lookups.padding_idx}, owner);
  for (const Feature& feature : lookups.features) {
    add_slice(feature, {"features", std::ssize(slices_)});
  }
}

void CheckedLookups::read_bags(Call& call) {
  const std::int64_t indices = lookups_.indices.size;
  const Bags bags = lookups_.pooling == Pooling::none ? Bags::fixed(indices, 1) : lookups_.bags;
  if (bags.form == Bags::Form::fixed) {
    bag_count_ = bags.count;
    length_ = bags.length;
    require_at_most("bags", bag_count_, max_lookups);
    if (bag_count_ < 0 || length_ < 0 || __builtin_mul_overflow(bag_count_, length_, &end_) ||
        end_ > indices) {
      fail(ErrorCode::invalid_argument, "%s: %ld bags of length %ld must fit in %ld indices",
           name(".bags").text().data(), bag_count_, length_, indices);
    }
    return;
  }
  if (bags.form > Bags::Form::fixed) {
    fail(ErrorCode::invalid_argument, "%s = %d: must be a Bags::Form",
         name(".bags.form").text().data(), static_cast<int>(bags.form));
  }
  const bool lengths = bags.form == Bags::Form::lengths;
  arrays_[1] = checked(name(lengths ? ".lengths" : ".offsets"), bags.values);
  bag_count_ = bags.values.size;
  if (lengths) return sum_lengths(call);

  offsets_type_ = integer(bags.values.type);
  offsets_ = bags.values.data;
  end_ = bag_count_ == 0 ? 0 : indices;
  if (bags.form == Bags::Form::offsets) {
    if (bag_count_ == 0) {
      fail(ErrorCode::invalid_argument, "%s.size = 0: must be the number of bags plus 1",
           arrays_[1].name.text().data());
    }
    end_ = read(bags.values, --bag_count_);
  }
  if (start(0) != 0 || end_ < 0 || end_ > indices) {
    scan_offsets();
    fail_for_changing_input();
  }
}

void CheckedLookups::sum_lengths(Call& call) {
  auto* offsets = call.arena.array<std::int32_t>(bag_count_);
  for (std::int64_t bag = 0; bag < bag_count_; ++bag) {
    const std::int64_t length = read(lookups_.bags.values, bag);
    if (length < 0 || length > lookups_.indices.size - end_) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must be in [0, %ld], the indices left",
           arrays_[1].name.text().data(), bag, length, lookups_.indices.size - end_);
    }
    offsets[bag] = static_cast<std::int32_t>(end_);
    end_ += length;
  }
  offsets_type_ = Integer::int32;
  offsets_ = offsets;
}

void CheckedLookups::add_slice(const Feature& feature, const Name& name) {
  const auto field = [&](const char* tail) { return Name{name.head, name.index, tail}.text(); };
  if (feature.table < 0 || feature.table >= std::ssize(tables_)) {
    fail(ErrorCode::invalid_argument, "%s = %ld: must be in [0, %zu), the call's tables",
         field(".table").data(), feature.table, tables_.size());
  }
  if (feature.pooling > (lookups_.features.empty() ? Pooling::none : Pooling::max)) {
    fail(ErrorCode::invalid_argument, "%s = %d: must be sum, mean, max or, without features, none",
         field(".pooling").data(), static_cast<int>(feature.pooling));
  }
  const TableShape& table = tables_[feature.table];
  const std::int64_t padding = feature.padding_idx.value_or(-1);
  if (feature.padding_idx && (padding < 0 || padding >= table.rows)) {
    fail(ErrorCode::invalid_argument, "%s = %ld: must be in [0, %ld), the rows of the table",
         field(".padding_idx").data(), padding, table.rows);
  }
  const bool weighted = feature.weighted && lookups_.sample_weights.data != nullptr;
  if (weighted && feature.pooling != Pooling::sum) {
    fail(ErrorCode::invalid_argument, "%s: must be sum where there are sample_weights",
         field(".pooling").data());
  }
  const std::int64_t first = std::ssize(slices_) * batch_;
  slices_.push_back(
      {feature.table, feature.pooling, padding, weighted, width_, range(first, first + batch_)});
  width_ += table.width;
}

BagRange CheckedLookups::range(std::int64_t first, std::int64_t last) const {
  const BagRange found{first, last, start(first), start(last)};
  if (found.position < 0 || found.position > found.limit || found.limit > end_) {
    scan_offsets();
    fail_for_changing_input();
  }
  return found;
}

// A bag weighs as much as its lookups and one more.
BagRange CheckedLookups::cut_front(BagRange& rest, std::int64_t pieces) const {
  const std::int64_t goal = rest.position + rest.first + (rest.lookups() + rest.bags()) / pieces;
  std::int64_t low = rest.first + 1;
  for (std::int64_t high = rest.last - 1; low < high;) {
    const std::int64_t middle = (low + high) / 2;
    const bool short_of_goal = start(middle) < goal - middle;
    low = short_of_goal ? middle + 1 : low;
    high = short_of_goal ? high : middle;
  }
  const BagRange front = range(rest.first, low);
  rest = range(low, rest.last);
  return front;
}

void CheckedLookups::describe_bags(GatherKey& key, KernelArgs& args) const {
  key.offsets = offsets_type_;
  key.closed = offsets_type_ != Integer::absent && lookups_.bags.form == Bags::Form::offsets;
  args.offsets = offsets_;
  args.length = length_;
}

void CheckedLookups::scan_offsets() const {
  if (offsets_type_ == Integer::absent || lookups_.bags.form == Bags::Form::lengths) return;
  const auto label = arrays_[1].name.text();
  std::int64_t before = 0;
  for (std::int64_t bag = 0; bag < lookups_.bags.values.size; ++bag) {
    const std::int64_t offset = read(lookups_.bags.values, bag);
    if (bag == 0 && offset != 0) {
      fail(ErrorCode::invalid_argument, "%s[0] = %ld: must be 0", label.data(), offset);
    }
    if (offset < before) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must not be below offsets[%ld] = %ld",
           label.data(), bag, offset, bag - 1, before);
    }
    if (offset > lookups_.indices.size) {
      fail(ErrorCode::invalid_argument, "%s[%ld] = %ld: must not pass the %ld indices",
           label.data(), bag, offset, lookups_.indices.size);
    }
    before = offset;
  }
}

bool CheckedLookups::is_bad(const Slice& slice, std::int64_t position) const {
  const TableShape& table = tables_[slice.table];
  const std::int64_t index = read(lookups_.indices, position);
  if (index < 0 || index >= table.rows) {
    if (lookups_.skip_bad_indices) return true;
    fail(ErrorCode::bad_index, "%s[%ld] = %ld: must be in [0, %ld), the rows of %s",
         arrays_[0].name.text().data(), position, index, table.rows,
         one_of("the table", "tables", slice.table, tables_.size()).text().data());
  }
  if (table.row_map == nullptr || (index == slice.padding && slice.pooling != Pooling::none)) {
    return false;
  }
  const auto row = read<std::int32_t>(table.row_map, index);
  if (row >= -1 && row < table.stored_rows) return false;
  if (lookups_.skip_bad_indices) return true;
  fail(ErrorCode::bad_index,
       "%s[%ld] = %d, for indices[%ld]: must be in [-1, %ld), the stored rows",
       one_of("", "tables", slice.table, tables_.size(), ".row_map").text().data(), index, row,
       position, table.stored_rows);
}

std::int64_t CheckedLookups::scan() const {
  scan_offsets();
  std::int64_t skipped = 0;
  for (const Slice& slice : slices_) {
    for (std::int64_t position = slice.range.position; position < slice.range.limit; ++position) {
      skipped += is_bad(slice, position) ? 1 : 0;
    }
  }
  return skipped;
}

Report CheckedLookups::conclude(std::int64_t status) const {
  if (status == kernel_done) return {};
  const std::int64_t skipped = scan();
  if ((status & kernel_stopped) != 0) fail_for_changing_input();
  return {skipped};
}

}  // namespace bagjit
