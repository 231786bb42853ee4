#include "x86/kernels/finish.hpp"

#include <bit>
#include <functional>

#include "x86/emit/vector_ops.hpp"

namespace bagjit::codegen {
namespace {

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

// Only the low lane of a row value means anything. A root or a quotient of one lane is quicker, and
// whatever the others hold cannot slow the core down.
Instruction on_one_lane(Instruction instruction) {
  switch (instruction) {
    // clang-format off
    case kIdVaddps: return kIdVaddss;
    case kIdVsubps: return kIdVsubss;
    case kIdVmulps: return kIdVmulss;
    case kIdVdivps: return kIdVdivss;
    case kIdVminps: return kIdVminss;
    case kIdVmaxps: return kIdVmaxss;
    default: return instruction;
      // clang-format on
  }
}

HeldVec borrow(const Vec& vec) { return HeldVec(vec); }

}  // namespace

Finish::Finish(Emitter& e, const KernelKey& key, const Formula& formula, Streams& streams,
               bool one_tile)
    : e_(e),
      key_(key),
      formula_(formula),
      streams_(streams),
      one_tile_(one_tile),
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

void Finish::compute_shared_values(const Pass& pass) {
  for (const NodeId id : pass.row_nodes) {
    if (!formula_[id].from_streams) compute_row_node(id);
  }
  for (std::size_t id = 0; id < values_.size(); ++id) uses_left_[id] += values_[id].owned() ? 1 : 0;
}

void Finish::compute_row_values(const Pass& pass) {
  for (const NodeId id : pass.row_nodes) compute_row_node(id);
  for (const HeldVec* value : row_values(pass)) {
    auto spread = spread_[value - values_.data()];
    if (!spread) e_.op(kIdVbroadcastss, *value, xmm(*value));
    spread = true;
  }
}

// A square is never -0, so adding it to +0 would change no bit.
bool Finish::starts_with_a_square(const Node& node, int vector) const {
  return node.op == Op::dot && node.operands[0] == node.operands[1] && one_tile_ &&
         (vector + 1) * e_.lanes() <= std::min(key_.width, reduction_lanes);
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
      if (starts_with_a_square(formula_[id], lane / e_.lanes())) continue;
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
      rows_[node.detail] = streams_.row_start(static_cast<int>(node.detail));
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
    if (&pass == &formula_.passes().back()) streams_.prefetch_later_tile(tile);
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
    const StreamKey& own = key_.streams[stream];
    if (!own.prefetched || own.rows != Integer::absent || !rows_[stream].owned() ||
        parts.bytes(chunk.tile.column(e_, chunk.vector)) % cache_line != 0)
      continue;
    const std::int64_t ahead =
        std::max<std::int64_t>(parts.row_bytes(key_.width), e_.tuning().streamed_bytes);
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
  if (computed_[id]) return;
  computed_.set(id);
  const Node& node = formula_[id];
  const int stream = static_cast<int>(node.detail);
  switch (node.op) {
    case Op::constant:
    case Op::scalar:
      return;
    case Op::row:
      values_[id] = e_.vec();
      return e_.op(kIdVmovd, xmm(values_[id]), low32(streams_.row_number(0)));
    case Op::load_row:
      values_[id] = e_.vec();
      return codec(key_.streams[stream].format).load(e_, values_[id], streams_.value(stream).at, 1);
    case Op::store_row:
      return codec(key_.streams[stream].format)
          .store(e_, streams_.value(stream).at, use(node.operands[0], false), 1,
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
    accumulate_chunk(id, chunk);
  } else {
    compute_arithmetic(id);
  }
}

void Finish::accumulate_chunk(NodeId id, const Chunk& chunk) {
  const Node& node = formula_[id];
  const int count = chunk.tile.count(e_, chunk.vector);
  const Vec& total = lanes_[id][chunk.vector % lanes_[id].size()];
  const HeldVec a = use(node.operands[0], true);
  if (node.op != Op::dot) return accumulate(e_, instruction_of(node.op), total, total, a, count);
  accumulate(e_, starts_with_a_square(node, chunk.vector) ? kIdVmulps : kIdVfmadd231ps, total, a,
             use(node.operands[1], true), count);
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
  const auto view = [&](const Vec& vec) { return node.per_column ? vec : xmm(vec); };
  const Vec halves = narrowed(target, node.per_column ? e_.lanes() * 2 : 16);
  switch (node.op) {
    case Op::sqrt:
      if (node.per_column) return e_.op(kIdVsqrtps, target, in[0]);
      return e_.op(kIdVsqrtss, xmm(target), xmm(in[0]), xmm(in[0]));
    case Op::fma:
      return multiply_add(e_, view(target), view(in[0]), view(in[1]), view(in[2]),
                          !node.per_column);
    case Op::select_less:
      return Condition(e_, Condition::less, in[0], in[1]).select(target, in[2], in[3]);
    case Op::keep_nan:
      return keep_nan(e_, target, in[0], in[1]);
    case Op::through_fp16:
      e_.op(kIdVcvtps2ph, halves, view(in[0]), 0);
      return e_.op(kIdVcvtph2ps, view(target), halves);
    case Op::shift_left:
    case Op::shift_right:
      return e_.op(instruction_of(node.op), view(target), view(in[0]), node.detail);
    default:
      const Instruction instruction = instruction_of(node.op);
      return e_.op(node.per_column ? instruction : on_one_lane(instruction), view(target),
                   view(in[0]), view(in[1]));
  }
}

}  // namespace bagjit::codegen
