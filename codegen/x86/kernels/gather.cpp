#include "x86/kernels/gather.hpp"

#include <bit>

#include "x86/emit/vector_ops.hpp"
#include "x86/kernels/prefetch.hpp"

namespace bagjit::codegen {

Gather::Gather(Emitter& e, const KernelKey& key, const Cursor& cursor, bool wants_count,
               bool skips_repeats)
    : e_(e), kernel_(key), key_(key.gather), cursor_(cursor), wants_count_(wants_count) {
  HeldGp& in_order = prefetches_by_tile() ? distance_ : prefetch_limit_;
  if (key_.prefetch.distance != 0) (dealt() ? later_ : in_order) = e.gp();
  if (skips_repeats) previous_ = e.gp();
  if (checks_offsets() && !tiled() && e.spare_gps() > cursor.working_gps) next_end_ = e.gp();
  indices_ = keep_close(BAGJIT_ARG(indices));
  if (!key_.addressed()) {
    if (!key_.dense) stride_ = keep_for_table(BAGJIT_TABLE(cursor_, stride));
    source_ = keep_for_table(BAGJIT_TABLE(cursor_, source));
    rows_ = keep_for_table(BAGJIT_TABLE(cursor_, rows));
  }
  if (key_.weighted()) weights_ = keep_close(BAGJIT_ARG(weights));
  const bool reads_limit = checks_offsets() || key_.prefetch.distance != 0;
  limit_ = reads_limit ? keep_close(BAGJIT_ARG(limit)) : BAGJIT_ARG(limit);
  if (key_.offsets != Integer::absent) offsets_ = keep_close(BAGJIT_ARG(offsets));
  if (next_end_.owned()) read_end(next_end_, 0);
  if (previous_.owned()) {  // anything but the first lookup's address
    e.load_integer(previous_, key_.indices, e.in_gp(indices_), cursor.position);
    e.op(kIdNot, previous_);
  }
}

Operand Gather::keep_close(const Mem& field) {
  if (e_.spare_gps() <= cursor_.working_gps) return field;
  return kept_.emplace_back(e_.gp(field));
}

Operand Gather::keep_for_table(const Mem& field) {
  if (e_.spare_gps() <= cursor_.working_gps) return field;
  return table_fields_.emplace_back(kept_.emplace_back(e_.gp()), field).first;
}

void Gather::start_table() {
  for (const auto& [kept, field] : table_fields_) e_.op(kIdMov, kept, field);
}

void Gather::start_prefetching(int tiles) {
  if (key_.prefetch.distance == 0) return;
  if (dealt()) return e_.op(kIdMov, later_, BAGJIT_ARG(position));
  if (prefetches_by_tile()) {
    choose_distance(tiles);
  } else {
    e_.op(kIdMov, prefetch_limit_, limit_);
    e_.op(kIdSub, prefetch_limit_, key_.prefetch.distance);
  }
  const HeldGp position = e_.gp(cursor_.position);
  const HeldGp end = e_.gp();
  e_.op(kIdLea, end, later_lookup(1));
  e_.op(kIdCmp, end, limit_);
  e_.op(kIdCmovg, end, limit_);
  const Label again = e_.label();
  const Label test = e_.label();
  e_.op(kIdJmp, test);
  e_.bind(again);
  prefetch(e_.gp(), position, 0, {.columns = kernel_.width}, {});
  e_.op(kIdInc, position);
  e_.bind(test);
  e_.op(kIdCmp, position, end);
  e_.op(kIdJl, again);
}

// Within a long segment, one tile's loop reaches a later lookup `tiles` times sooner than whole
// rows would. So the distance doubles until it spans a segment, or makes up for that.
void Gather::choose_distance(int tiles) {
  const HeldGp lookups = e_.gp(limit_);
  e_.op(kIdSub, lookups, cursor_.position);
  const HeldGp spanned = e_.gp(BAGJIT_ARG(last));
  e_.op(kIdSub, spanned, cursor_.segment);
  e_.op(kIdMov, distance_, key_.prefetch.distance);
  e_.op(kIdImul, spanned, distance_);
  const Label chosen = e_.label();
  for (int factor = 2; factor <= std::min(tiles, e_.tuning().tiled_distance_factor); factor *= 2) {
    e_.op(kIdCmp, spanned, lookups);
    e_.op(kIdJg, chosen);
    e_.op(kIdAdd, spanned, spanned);
    e_.op(kIdAdd, distance_, distance_);
  }
  e_.bind(chosen);
}

// The position that lies one or two prefetch distances ahead, as an address.
Mem Gather::later_lookup(int distances) const {
  if (prefetches_by_tile()) return x86::ptr(cursor_.position, distance_, distances - 1);
  return x86::ptr(cursor_.position, distances * key_.prefetch.distance);
}

void Gather::find_lookups(std::optional<int> length) {
  length_ = length;
  if (dealt()) find_dealt_bag();
  if (cursor_.begin.owned()) e_.op(kIdMov, cursor_.begin, cursor_.position);
  if (lone() && key_.prefetch.distance != 0) prefetch_later_row({.columns = kernel_.width}, {});
  if (!dealt() && !length_) find_end();
  if (!key_.by_position()) return;
  const HeldGp lookups = e_.gp(cursor_.end);
  e_.op(kIdSub, lookups, cursor_.position);
  e_.op(kIdCmp, lookups, BAGJIT_ARG(positions));
  e_.op(kIdJa, cursor_.stop);
}

void Gather::find_end() {
  const Gp& end = cursor_.end;
  if (key_.offsets == Integer::absent) {
    e_.op(kIdMov, end, cursor_.position);
    e_.op(kIdAdd, end, BAGJIT_ARG(length));
    return;
  }
  if (next_end_.owned()) e_.op(kIdMov, end, next_end_);
  next_end_.owned() ? read_end(next_end_, 1) : read_end(end, 0);
  if (key_.bags == BagShape::lengths) e_.op(kIdAdd, end, cursor_.position);
  e_.op(kIdCmp, end, limit_);  // unsigned, so a negative end is too large
  e_.op(kIdJa, cursor_.stop);
}

// The end of the segment that lies `ahead`, or its length. Nothing past the last one's is read.
void Gather::read_end(const Gp& target, int ahead) {
  const Label found = e_.label();
  const HeldGp element = e_.gp();
  e_.op(kIdMov, target, limit_);
  e_.op(kIdLea, element,
        x86::ptr(cursor_.segment, ahead + (key_.bags == BagShape::lengths ? 0 : 1)));
  e_.op(kIdCmp, element, BAGJIT_ARG(last));
  e_.op(kIdJge, found);
  e_.load_integer(target, key_.offsets, e_.in_gp(offsets_), element);
  e_.bind(found);
}

void Gather::find_dealt_bag() {
  const HeldGp offsets = e_.in_gp(offsets_);
  e_.load_integer(cursor_.position, key_.offsets, offsets, cursor_.segment);
  if (length_ && !key_.by_position()) return;
  e_.load_integer(cursor_.end, key_.offsets, offsets, cursor_.segment, 1);
}

void Gather::skip_if_repeated(const Label& skipped) {
  const HeldGp addresses = e_.in_gp(indices_);
  const Mem address = x86::qword_ptr(addresses, cursor_.position, 3);
  const Label differs = e_.label();
  e_.op(kIdCmp, previous_, address);
  if (key_.divided) {  // bags of different lengths may share a gradient with a stride of 0
    e_.op(kIdJne, differs);
    const HeldGp divisors = e_.gp(BAGJIT_ARG(divisors));
    const HeldGp divisor = e_.gp();
    e_.op(kIdMov, low32(divisor), x86::dword_ptr(divisors, cursor_.position, 2));
    e_.op(kIdCmp, low32(divisor), x86::dword_ptr(divisors, cursor_.position, 2, -4));
  }
  e_.op(kIdJe, skipped);
  e_.bind(differs);
  e_.op(kIdMov, previous_, address);
}

Gathered Gather::reduce(const Tile& tile) {
  const Gp& position = cursor_.position;
  // Starting from a row takes a register for zero, which a formula on several tiles needs more.
  Totals totals(e_, kernel_, tile, length_ > 0 && key_.every_lookup_adds() && !(lone() && tiled()));
  HeldGp scaled_origin;
  const std::optional<Gp> origin = source_origin(tile, scaled_origin);
  const bool counts = (wants_count_ && !kernel_.count_given) || key_.reduce == Reduce::max;
  const HeldGp count = e_.gp();
  if (counts) e_.op(kIdXor, low32(count), low32(count));
  if (tiled() && !lone()) e_.op(kIdMov, position, cursor_.begin);

  const Label done = e_.label();
  std::vector<Exits> exits;
  if (length_) {
    for (int left = *length_; left > 0; --left) {
      exits.push_back(emit_lookup(totals, tile, origin, count, counts));
      if (left > 1 || key_.bags == BagShape::single) e_.op(kIdInc, position);
    }
  } else {
    const Label again = e_.label();
    const Label test = e_.label();
    if (checks_offsets()) {
      e_.op(kIdJmp, test);  // lengths that vary are guessed better by one branch than by two
    } else if (!dealt()) {
      e_.op(kIdCmp, position, cursor_.end);
      e_.op(kIdJe, done);
    }
    e_.bind_loop(again, checks_offsets());
    exits.push_back(emit_lookup(totals, tile, origin, count, counts));
    e_.op(kIdInc, position);
    e_.bind(test);
    e_.op(kIdCmp, position, cursor_.end);
    e_.op(kIdJb, again);
    if (checks_offsets()) e_.op(kIdJne, cursor_.stop);  // the offsets went down
  }
  if (key_.zeros != Zeros::never || key_.skips_bad) e_.op(kIdJmp, done);
  for (const Exits& each : exits) emit_detours(totals, count, each);
  e_.bind(done);
  totals.finish(cursor_, count);
  return {std::move(totals), wants_count_ ? count_as_float(count) : HeldVec()};
}

Gather::Exits Gather::emit_lookup(Totals& totals, const Tile& tile, const std::optional<Gp>& origin,
                                  const Gp& count, bool counts) {
  Exits exits{e_.label(), key_.skips_bad ? e_.label() : cursor_.stop, e_.label(), e_.label()};
  if (key_.prefetch.distance != 0 && !lone()) prefetch_later_row(tile, origin);
  take_lookup(totals, cursor_.position, origin, count, exits);
  e_.bind(exits.taken);
  if (counts) e_.op(kIdInc, count);
  e_.bind(exits.next);
  return exits;
}

void Gather::emit_detours(Totals& totals, const Gp& count, const Exits& exits) {
  if (key_.zeros != Zeros::never) {
    e_.bind(exits.pruned);
    totals.take_zeros(count);
    e_.op(kIdJmp, exits.taken);
  }
  if (key_.skips_bad) {
    e_.bind(exits.bad);
    e_.op(kIdMov, cursor_.status, kernel_skipped);
    e_.op(kIdJmp, exits.next);
  }
}

std::array<Gathered, 2> Gather::reduce_two() {
  const Gp& position = cursor_.position;
  const Tile whole{.columns = kernel_.width};
  std::array<Gathered, 2> both{{{{e_, kernel_, whole}, {}}, {{e_, kernel_, whole}, {}}}};
  const HeldGp other = e_.gp(cursor_.end);
  const Gp& uncounted = other;  // only max pooling reads a count
  const Label again = e_.label();
  e_.bind_loop(again);
  take_lookup(both[0].totals, position, {}, uncounted, {.bad = cursor_.stop});
  take_lookup(both[1].totals, other, {}, uncounted, {.bad = cursor_.stop});
  e_.op(kIdInc, other);
  e_.op(kIdInc, position);
  e_.op(kIdCmp, position, cursor_.end);
  e_.op(kIdJb, again);
  e_.op(kIdMov, position, other);
  for (Gathered& each : both) {
    each.totals.finish(cursor_, uncounted);
    if (wants_count_) each.count = count_as_float(e_.gp(BAGJIT_ARG(length)));
  }
  return both;
}

void Gather::take_lookup(Totals& totals, const Gp& position, const std::optional<Gp>& origin,
                         const Gp& count, const Exits& exits) {
  e_.mark_hot(true);
  const HeldGp row = previous_.owned() ? HeldGp(static_cast<const Gp&>(previous_)) : e_.gp();
  if (row.owned()) e_.load_integer(row, key_.indices, e_.in_gp(indices_), position);
  totals.note_index(row);
  if (!key_.addressed()) check_index(row, exits);
  to_address(row);
  HeldGp place(position);
  if (key_.by_position()) {
    place = e_.gp(position);
    e_.op(kIdSub, place, cursor_.begin);
  }
  totals.take_row({key_.format, row, origin}, weights_, std::move(place), count);
  e_.mark_hot(false);
}

HeldGp Gather::find_row(int ahead, const Exits& exits) {
  HeldGp row = e_.gp();
  e_.load_integer(row, key_.indices, e_.in_gp(indices_), cursor_.position, ahead);
  check_index(row, exits);
  to_address(row);
  return row;
}

void Gather::prefetch_later_rows(int count) {
  if (key_.prefetch.distance == 0) return;
  const Label done = e_.label();
  const HeldGp row = e_.gp();
  e_.op(kIdLea, row, x86::ptr(cursor_.position, count));
  e_.op(kIdCmp, row, prefetch_limit_);
  e_.op(kIdJg, done);
  for (int ahead = 0; ahead < count; ++ahead) {
    if (key_.mapped()) prefetch_map_entry(ahead);
    prefetch(row, cursor_.position, key_.prefetch.distance + ahead, {.columns = kernel_.width}, {});
  }
  e_.bind(done);
}

std::optional<Gp> Gather::source_origin(const Tile& tile, HeldGp& scaled) {
  const int bits = layout(key_.format).bits;
  if (!tile.origin || bits >= 8) return tile.origin;
  scaled = e_.gp(*tile.origin);
  e_.op(kIdShr, scaled, 4 / bits);
  return scaled;
}

void Gather::prefetch_later_row(const Tile& tile, const std::optional<Gp>& origin) {
  if (key_.mapped() && !dealt()) prefetch_map_entry();
  const Label done = e_.label();
  const HeldGp row = e_.gp();
  if (dealt()) {
    e_.op(kIdCmp, later_, limit_);
    e_.op(kIdJge, done);
    prefetch(row, later_, 0, {.columns = kernel_.width}, {});
    e_.op(kIdInc, later_);
  } else if (prefetches_by_tile()) {
    e_.op(kIdLea, row, later_lookup(1));
    e_.op(kIdCmp, row, limit_);
    e_.op(kIdJge, done);
    prefetch(row, row, 0, tile, origin);
  } else {
    e_.op(kIdCmp, cursor_.position, prefetch_limit_);
    e_.op(kIdJge, done);
    prefetch(row, cursor_.position, key_.prefetch.distance, tile, origin);
  }
  e_.bind(done);
}

// Prefetches a tile of the lookup at position + ahead. Overwrites `row`.
void Gather::prefetch(const Gp& row, const Gp& position, int ahead, const Tile& tile,
                      const std::optional<Gp>& origin) {
  const Label done = e_.label();
  e_.load_integer(row, key_.indices, e_.in_gp(indices_), position, ahead);
  if (key_.mapped()) {
    e_.op(kIdCmp, row, rows_);
    e_.op(kIdJae, done);
    e_.load_integer(row, Integer::int32, e_.gp(BAGJIT_TABLE(cursor_, row_map)), row);
  }

  const Layout& parts = layout(key_.format);
  const int bytes = static_cast<int>(parts.bytes(tile.columns));
  if (tile.columns == kernel_.width) {
    const int whole = std::min(bytes + parts.header_bytes, e_.tuning().gathered_bytes);
    if (key_.addressed()) {
      prefetch_lines(e_, key_.prefetch, x86::ptr(row), whole);
    } else {
      const HeldGp source = e_.in_gp(source_);
      to_offset(row);
      prefetch_lines(e_, key_.prefetch, x86::ptr(row, source), whole);
    }
  } else {
    to_address(row);
    prefetch_tile(e_, key_.prefetch, {key_.format, row, origin}, tile, kernel_.width);
    const auto header = static_cast<std::int32_t>(parts.header_offset(kernel_.width));
    if (parts.has_header())
      prefetch_lines(e_, {.level = key_.prefetch.level}, x86::ptr(row, header), 1);
  }
  e_.bind(done);
}

// The map entry must arrive before its row can be asked for.
void Gather::prefetch_map_entry(int ahead) {
  const HeldGp index = e_.gp();
  look_ahead(e_, index, cursor_.position, compat::shifted(later_lookup(2), ahead), limit_);
  e_.load_integer(index, key_.indices, e_.in_gp(indices_), index);
  e_.op(kIdPrefetcht0, x86::ptr(e_.gp(BAGJIT_TABLE(cursor_, row_map)), index, 2));
}

// One unsigned compare rules out both a negative index and one that is too large.
void Gather::check_index(const Gp& row, const Exits& exits) {
  if (key_.padded) {
    e_.op(kIdCmp, row, BAGJIT_TABLE(cursor_, padding));
    e_.op(kIdJe, exits.next);
  }
  if (key_.zeros == Zeros::by_index) {
    e_.op(kIdCmp, row, -1);
    e_.op(kIdJe, exits.pruned);
  }
  e_.op(kIdCmp, row, rows_);
  e_.op(kIdJae, exits.bad);
  if (!key_.mapped()) return;
  e_.load_integer(row, Integer::int32, e_.gp(BAGJIT_TABLE(cursor_, row_map)), row);
  e_.op(kIdCmp, row, -1);
  e_.op(kIdJe, exits.pruned);
  e_.op(kIdCmp, row, BAGJIT_TABLE(cursor_, stored_rows));
  e_.op(kIdJae, exits.bad);
}

// After a wrongly guessed end of a bag, the core waits for this with nothing else to do.
void Gather::to_offset(const Gp& row) {
  if (!key_.dense) return e_.op(kIdImul, row, stride_);
  const auto bytes = static_cast<std::uint32_t>(layout(key_.format).row_bytes(kernel_.width));
  if (!std::has_single_bit(bytes)) return e_.op(kIdImul, row, row, bytes);
  e_.op(kIdShl, row, std::countr_zero(bytes));
}

void Gather::to_address(const Gp& row) {
  if (key_.addressed()) return;
  to_offset(row);
  e_.op(kIdAdd, row, source_);
}

// Overwrites `count`.
HeldVec Gather::count_as_float(const Gp& count) {
  if (kernel_.count_given) e_.op(kIdMov, count, BAGJIT_ARG(count));
  e_.op(kIdCmp, count, 1);
  e_.op(kIdAdc, count, 0);  // 0 becomes 1
  HeldVec result = e_.vec();
  e_.broadcast(result, count);
  e_.op(kIdVcvtdq2ps, result, result);
  return result;
}

}  // namespace bagjit::codegen
