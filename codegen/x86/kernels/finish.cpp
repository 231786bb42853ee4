#include "x86/kernels/finish.hpp"

#include <bit>
#include <functional>

#include "x86/emit/vector_ops.hpp"
#include "x86/kernels/prefetch.hpp"

namespace bagjit::codegen {
namespace {

// Past this many bytes of a row, the hardware's own prefetcher has caught on.
constexpr std::int64_t most_prefetched = 1024;
constexpr std::int64_t least_streamed_ahead = 8192;

// clang-format off
Instruction instruction_of(Op op) {
  switch (op) {
    case Op::add: case Op::sum: case Op::dot: return kIdVaddps;
    case Op::sub: return kIdVsubps;
    case Op::mul: return kIdVmulps;
    case Op::div: return kIdVdivps;
    case Op::min: case Op::minimum: return kIdVminps;
    case Op::max: case Op::maximum: return kIdVmaxps;
    case Op::bit_and: return kIdVandps;
    case Op::bit_or: return kIdVorps;
    case Op::bit_xor: return kIdVxorps;
    case Op::int_add: return kIdVpaddd;
    case Op::int_mul: return kIdVpmulld;
    case Op::shift_left: return kIdVpslld;
    case Op::shift_right: return kIdVpsrld;
    default: fail(ErrorCode::internal, "operation %d has no one instruction", static_cast<int>(op));
  }
}
// clang-format on

Mem stream_argument(int stream, std::size_t field) {
  return argument(offsetof(KernelArgs, streams) + stream * sizeof(StreamArgs) + field);
}

HeldVec borrow(const Vec& vec) { return HeldVec(vec); }

}  // namespace

Finish::Finish(Emitter& e, const KernelKey& key, const Formula& formula, const Cursor& cursor)
    : e_(e),
      key_(key),
      formula_(formula),
      cursor_(cursor),
      values_(formula.nodes().size()),
      uses_left_(formula.nodes().size()),
      lanes_(formula.nodes().size()) {
  // A row's value lives until its last use; a sweep's uses are counted off when the sweep ends.
  for (const Pass& pass : formula.passes()) {
    for (const auto* nodes : {&pass.row_nodes, &pass.column_nodes}) {
      for (const NodeId id : *nodes) {
        for (const NodeId operand : formula[id].operands) ++uses_left_[operand];
      }
    }
  }
}

HeldGp Finish::row_number(int stream, const Gp& segment) {
  const Integer type = key_.streams[stream].rows;
  if (type == Integer::absent) return e_.gp(segment);
  HeldGp row = e_.gp(stream_argument(stream, offsetof(StreamArgs, rows)));
  e_.load_integer(row, type, row, segment);
  return row;
}

HeldGp Finish::row_start(int stream, const Gp& segment) {
  if (cursor_.output.owned()) return HeldGp(static_cast<const Gp&>(cursor_.output));
  HeldGp row = row_number(stream, segment);
  e_.op(kIdImul, row, stream_argument(stream, offsetof(StreamArgs, stride)));
  e_.op(kIdAdd, row, stream_argument(stream, offsetof(StreamArgs, data)));
  return row;
}

void Finish::prefetch_streams() {
  if (prefetches_in_groups()) return prefetch_first_lines();
  if (key_.stream_prefetch.distance != 0) prefetch_later_tile({.columns = key_.width});
}

// Narrow rows take so few instructions that several are under way at once.
bool Finish::prefetches_in_groups() const {
  return key_.stream_prefetch.distance != 0 && key_.gather.reduce != Reduce::nothing &&
         key_.width > 32;
}

void Finish::prefetch_later_tile(const Tile& tile) {
  const HeldGp later = e_.gp();
  look_ahead(e_, later, cursor_.segment, x86::ptr(cursor_.segment, key_.stream_prefetch.distance),
             BAGJIT_ARG(last));
  for (int stream = 0; stream < max_streams; ++stream) {
    if (!is_scattered(stream)) continue;
    if (formula_.use(stream) == StreamUse::row_value) {
      if (!prefetches_in_groups()) prefetch_first_line(stream, later);
      continue;
    }
    const Format format = key_.streams[stream].format;
    const std::int64_t bytes = layout(format).bytes(tile.columns);
    // Unless it starts on a cache line, a tile may end in a line that steps of 64 bytes miss.
    PrefetchKey how = key_.stream_prefetch;
    how.straddles |= layout(format).bytes(tile.first) % cache_line != 0 ||
                     (tile.origin && bytes % cache_line != 0);
    const HeldGp row = row_start(stream, later);
    prefetch_lines(e_, how, RowAddress{format, row, tile.origin}.at(tile.first),
                   static_cast<int>(std::min(bytes, most_prefetched)));
  }
}

// A prefetch that misses the TLB holds up the core until its page is found, and a row has too many
// instructions for the next row's to begin meanwhile. So several rows' pages are asked for at once.
void Finish::prefetch_first_lines() {
  int whole_rows = 0;
  for (int stream = 0; stream < max_streams; ++stream)
    whole_rows += formula_.use(stream) == StreamUse::columns ? 1 : 0;
  // A larger group shares the wait among more rows, until their misses queue up.
  const int group = key_.width > 64 && whole_rows == 1 ? 8 : 4;
  const Label again = e_.label();
  const Label done = e_.label();
  e_.op(kIdTest, cursor_.segment, group - 1);
  e_.op(kIdJnz, done);
  const HeldGp later = e_.gp();
  const HeldGp member = e_.gp(cursor_.segment);
  e_.bind(again);
  look_ahead(e_, later, cursor_.segment, x86::ptr(member, key_.stream_prefetch.distance),
             BAGJIT_ARG(last));
  for (int stream = 0; stream < max_streams; ++stream) {
    if (is_scattered(stream)) prefetch_first_line(stream, later);
  }
  e_.op(kIdInc, member);
  e_.op(kIdTest, member, group - 1);
  e_.op(kIdJnz, again);
  e_.bind(done);
}

void Finish::prefetch_first_line(int stream, const Gp& segment) {
  const PrefetchKey how{.level = key_.stream_prefetch.level};
  prefetch_lines(e_, how, x86::ptr(row_start(stream, segment)), 1);
}

bool Finish::is_scattered(int stream) const {
  return formula_.use(stream) != StreamUse::unused && key_.streams[stream].rows != Integer::absent;
}

std::vector<HeldVec*> Finish::row_values(const Pass& pass) {
  std::vector<HeldVec*> handles;
  for (const NodeId id : pass.column_nodes) {
    for (const NodeId operand : formula_[id].operands) {
      const Node& node = formula_[operand];
      if (node.per_column || node.op == Op::constant || node.op == Op::scalar) continue;
      if (std::count(handles.begin(), handles.end(), &values_[operand]) == 0)
        handles.push_back(&values_[operand]);
    }
  }
  return handles;
}

void Finish::compute_row_values(const Pass& pass) {
  for (const NodeId id : pass.row_nodes) compute_row_node(id);
}

void Finish::begin(const Pass& pass) {
  for (const NodeId id : pass.column_nodes) {
    const Op op = formula_[id].op;
    if (!reduces(op) && op != Op::random) continue;
    for (int lane = 0; lane < reduction_lanes; lane += e_.lanes()) {
      const Vec& lanes = lanes_[id].emplace_back(e_.vec());
      if (op == Op::random) {
        e_.op(kIdVpmulld, lanes, use(formula_[id].operands[0], true),
              argument(offsetof(KernelArgs, lane_multipliers) + lane * sizeof(std::uint32_t),
                       e_.lanes() * 4));
        continue;
      }
      const auto start = std::bit_cast<std::uint32_t>(reduction_start(op));
      start == 0 ? zero(e_, lanes) : copy(e_, lanes, e_.splat(start));
    }
  }
  // A gather needs the general registers first, so then the rows are found for each tile.
  if (!pass.gathers) locate_streams(pass);
}

void Finish::locate_streams(const Pass& pass) {
  for (const NodeId id : pass.column_nodes) {
    const Node& node = formula_[id];
    if ((node.op == Op::load || stores(node.op)) && !rows_[node.detail].owned()) {
      rows_[node.detail] = row_start(static_cast<int>(node.detail), cursor_.segment);
    }
  }
}

Mem Finish::address(int stream, const Chunk& chunk) const {
  const Format format = key_.streams[stream].format;
  RowAddress row{format, rows_[stream], chunk.tile.origin};
  if (layout(format).bits < 8) row.tile.reset();  // `sweep` moves this row's pointer instead
  const int first = chunk.tile.column(e_, chunk.vector);
  return row.at(layout(format).bits < 8 ? first - chunk.tile.first : first);
}

// One bf16 value needs no rounding, and sums of them make only NaNs that fit in 16 bits.
Narrowing Finish::narrowing(const Node& store) const {
  if (store.op == Op::store_high) return Narrowing::high_half;
  const GatherKey& gather = key_.gather;
  if (formula_[store.operands[0]].op != Op::gathered || gather.format != Format::bf16) {
    return Narrowing::nearest;
  }
  const bool one_term = gather.bags == BagShape::single && !gather.weighted();
  if (gather.reduce != Reduce::sum || one_term) return Narrowing::high_half;
  const bool short_weights = !gather.weighted() || gather.weight_format == Format::bf16;
  return short_weights ? Narrowing::nearest_short_nans : Narrowing::nearest;
}

// Even and odd columns may stay apart if nothing but the pass's one store cares about their order.
bool Finish::stores_pairs(const Pass& pass) const {
  const Node& last = formula_[pass.column_nodes.back()];
  const auto minds_order = [&](NodeId id) {
    const Op op = formula_[id].op;
    return op == Op::load || op == Op::random || reduces(op) || stores(op);
  };
  return formula_.passes().size() == 1 && stores(last.op) &&
         codec(key_.streams[last.detail].format).store_pair != nullptr &&
         std::none_of(pass.column_nodes.begin(), pass.column_nodes.end() - 1, minds_order);
}

void Finish::sweep(const Pass& pass, const Tile& tile, Gathered* gathered) {
  if (pass.gathers) {
    // Tile by tile, since a long burst of prefetches stalls the core.
    if (prefetches_in_groups() && &pass == &formula_.passes().back()) prefetch_later_tile(tile);
    if (!stores_pairs(pass)) gathered->totals.put_in_order();
    locate_streams(pass);
  }
  const int paired = pass.gathers ? gathered->totals.paired() : 0;
  for (int vector = 0; vector < paired; vector += 2) {
    const Node& store = formula_[pass.column_nodes.back()];
    compute_chunk(pass, {tile, vector, gathered}, false);
    const HeldVec even = use(store.operands[0], true);
    compute_chunk(pass, {tile, vector + 1, gathered}, false);
    const HeldVec odd = use(store.operands[0], true);
    const int stream = static_cast<int>(store.detail);
    codec(key_.streams[stream].format)
        .store_pair(e_, address(stream, {tile, vector, gathered}), even, odd, narrowing(store));
  }
  for (int vector = paired; vector < tile.vectors(e_); ++vector) {
    compute_chunk(pass, {tile, vector, gathered}, true);
  }
  for (int stream = 0; stream < max_streams; ++stream) {
    const Layout& parts = layout(key_.streams[stream].format);
    if (pass.gathers) rows_[stream].release();
    if (rows_[stream].owned() && parts.bits < 8) {
      e_.op(kIdAdd, rows_[stream], parts.bytes(tile.columns));
    }
  }
}

void Finish::end(const Pass& pass) {
  for (HeldGp& row : rows_) row.release();

  for (const NodeId id : pass.column_nodes) {
    const Node& node = formula_[id];
    for (const NodeId operand : node.operands) {
      if (!formula_[operand].per_column && --uses_left_[operand] == 0) values_[operand].release();
    }
    if (node.op == Op::random) lanes_[id].clear();
    if (!reduces(node.op)) continue;
    std::vector<HeldVec>& lanes = lanes_[id];
    if (lanes.size() == 2) e_.op(instruction_of(node.op), lanes[0], lanes[0], lanes[1]);
    values_[id] = std::move(lanes[0]);
    lanes.clear();
    fold(e_, instruction_of(node.op), values_[id]);
  }
}

// The last pass works in the cache, so it is the one that fetches what a later row needs.
void Finish::prefetch_ahead(const Chunk& chunk) {
  for (int stream = 0; stream < max_streams; ++stream) {
    const Layout& parts = layout(key_.streams[stream].format);
    if (!key_.streams[stream].streamed || !rows_[stream].owned() ||
        parts.bytes(chunk.tile.column(e_, chunk.vector)) % cache_line != 0)
      continue;
    const std::int64_t ahead = std::max(parts.row_bytes(key_.width), least_streamed_ahead);
    e_.op(kIdPrefetcht0, compat::shifted(address(stream, chunk), ahead));
  }
}

void Finish::count_column_uses(const Pass& pass) {
  for (const NodeId id : pass.column_nodes) {
    if (formula_[id].per_column) uses_left_[id] = 0;
    for (const NodeId operand : formula_[id].operands) {
      if (formula_[operand].per_column) ++uses_left_[operand];
    }
  }
}

void Finish::compute_chunk(const Pass& pass, const Chunk& chunk, bool with_stores) {
  if (&pass == &formula_.passes().back()) prefetch_ahead(chunk);
  count_column_uses(pass);
  for (const NodeId id : pass.column_nodes) {
    if (with_stores || !stores(formula_[id].op)) compute_column_node(id, chunk);
  }
}

// A value's register. At its last use the caller gets to own it.
HeldVec Finish::use(NodeId id, bool from_column) {
  const Node& node = formula_[id];
  if (node.op == Op::constant) return e_.splat(node.detail);
  if (node.op == Op::scalar) {
    return e_.float_argument(offsetof(KernelArgs, scalars) + node.detail * sizeof(float));
  }
  if (node.per_column == from_column && --uses_left_[id] == 0) return std::move(values_[id]);
  return borrow(values_[id]);
}

void Finish::compute_row_node(NodeId id) {
  const Node& node = formula_[id];
  const int stream = static_cast<int>(node.detail);
  switch (node.op) {
    case Op::constant:
    case Op::scalar:
      return;
    case Op::row:
      values_[id] = e_.vec();
      return e_.broadcast(values_[id], row_number(0, cursor_.segment));
    case Op::load_row:
      values_[id] = e_.vec();
      return load_broadcast(e_, key_.streams[stream].format, values_[id],
                            x86::ptr(row_start(stream, cursor_.segment)));
    case Op::store_row:
      return codec(key_.streams[stream].format)
          .store(e_, x86::ptr(row_start(stream, cursor_.segment)), use(node.operands[0], false), 1,
                 Narrowing::nearest);
    default:
      return compute_arithmetic(id);
  }
}

void Finish::compute_column_node(NodeId id, const Chunk& chunk) {
  const Node& node = formula_[id];
  const int stream = static_cast<int>(node.detail);
  const int count = chunk.tile.count(e_, chunk.vector);
  if (node.op == Op::gathered) {
    values_[id] = borrow(chunk.gathered->totals[chunk.vector]);
  } else if (node.op == Op::count) {
    values_[id] = borrow(chunk.gathered->count);
  } else if (node.op == Op::random) {
    const Vec& state = lanes_[id][chunk.vector % lanes_[id].size()];
    e_.op(kIdVpmulld, state, state, e_.splat(random_multiplier));
    values_[id] = borrow(state);
  } else if (node.op == Op::load) {
    values_[id] = e_.vec();
    codec(key_.streams[stream].format).load(e_, values_[id], address(stream, chunk), count);
  } else if (stores(node.op)) {
    codec(key_.streams[stream].format)
        .store(e_, address(stream, chunk), use(node.operands[0], true), count, narrowing(node));
  } else if (reduces(node.op)) {
    const Vec& total = lanes_[id][chunk.vector % lanes_[id].size()];
    const HeldVec a = use(node.operands[0], true);
    if (node.op == Op::dot) {
      accumulate(e_, kIdVfmadd231ps, total, a, use(node.operands[1], true), count);
    } else {
      accumulate(e_, instruction_of(node.op), total, total, a, count);
    }
  } else {
    compute_arithmetic(id);
  }
}

void Finish::compute_arithmetic(NodeId id) {
  const Node& node = formula_[id];
  std::vector<HeldVec> in;
  in.reserve(node.operands.size());
  for (const NodeId operand : node.operands) in.push_back(use(operand, node.per_column));
  // The result takes over the register of an operand that ends here.
  const auto ended = std::find_if(in.rbegin(), in.rend(), std::mem_fn(&HeldVec::owned));
  values_[id] = ended == in.rend() ? e_.vec() : std::exchange(*ended, borrow(*ended));
  emit_arithmetic(node, values_[id], in);
}

void Finish::emit_arithmetic(const Node& node, const Vec& target, const std::vector<HeldVec>& in) {
  switch (node.op) {
    case Op::sqrt:
      return e_.op(kIdVsqrtps, target, in[0]);
    case Op::fma:
      return multiply_add(e_, target, in[0], in[1], in[2]);
    case Op::select_less:
      return Condition(e_, Condition::less, in[0], in[1]).select(target, in[2], in[3]);
    case Op::keep_nan:
      return keep_nan(e_, target, in[0], in[1]);
    case Op::through_fp16:
      e_.op(kIdVcvtps2ph, narrowed(target, e_.lanes() * 2), in[0], 0);
      return e_.op(kIdVcvtph2ps, target, narrowed(target, e_.lanes() * 2));
    case Op::shift_left:
    case Op::shift_right:
      return e_.op(instruction_of(node.op), target, in[0], node.detail);
    default:
      return e_.op(instruction_of(node.op), target, in[0], in[1]);
  }
}

}  // namespace bagjit::codegen
