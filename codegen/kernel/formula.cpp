#include "kernel/formula.hpp"

#include <algorithm>
#include <bit>
#include <bitset>
#include <limits>

#include "kernel/fail.hpp"

namespace bagjit {

Value Formula::node(Op op, std::initializer_list<Value> operands, std::uint32_t detail) {
  if (nodes_.size() == max_nodes) fail(ErrorCode::internal, "a formula has too many nodes");
  Node made{.op = op, .operands = {}, .detail = detail, .per_column = op <= Op::load};
  made.from_streams = op == Op::load || op == Op::load_row || op == Op::row || stores(op);
  for (const Value operand : operands) {
    made.from_streams |= nodes_[operand.id].from_streams;
    made.operands.push_back(operand.id);
    made.per_column |= nodes_[operand.id].per_column;
    made.ready = std::max(made.ready, nodes_[operand.id].ready);
  }
  if (reduces(op)) {
    open_pass_ = std::max(open_pass_, made.ready);
    made.ready = open_pass_ + 1;
    made.per_column = false;
  }
  if (op == Op::load || op == Op::store || op == Op::store_high) uses_[detail] = StreamUse::columns;
  if (op == Op::load_row || op == Op::store_row) uses_[detail] = StreamUse::row_value;
  nodes_.push_back(std::move(made));
  return {this, static_cast<NodeId>(nodes_.size() - 1)};
}

Value Formula::constant(float number) { return bits(std::bit_cast<std::uint32_t>(number)); }

bool Formula::has(Op op) const {
  return std::any_of(nodes_.begin(), nodes_.end(), [op](const Node& n) { return n.op == op; });
}

int Formula::passes_on_gathered_alone() const {
  const auto from_streams = [&](NodeId id) { return nodes_[id].from_streams; };
  const auto reads_streams = [&](const Pass& pass) {
    return std::ranges::any_of(pass.row_nodes, from_streams) ||
           std::ranges::any_of(pass.column_nodes, from_streams);
  };
  return static_cast<int>(std::ranges::find_if(passes_, reads_streams) - passes_.begin());
}

void Formula::schedule() {
  int last = 0;
  for (const Node& each : nodes_) last = std::max(last, each.ready);
  passes_.resize(last + 1);

  std::bitset<max_nodes> known;  // row values that an earlier pass left
  const int size = static_cast<int>(nodes_.size());
  for (int number = 0; number <= last; ++number) {
    std::bitset<max_nodes> needed;
    for (int id = size - 1; id >= 0; --id) {
      const Node& each = nodes_[id];
      const bool root =
          (reduces(each.op) && each.ready == number + 1) || (stores(each.op) && number == last);
      needed[id] = (needed[id] || root) && !known[id];
      if (!needed[id]) continue;
      for (const NodeId operand : each.operands) needed.set(operand);
    }
    Pass& pass = passes_[number];
    for (int id = 0; id < size; ++id) {
      const Node& each = nodes_[id];
      if (!needed[id]) continue;
      (each.per_column || reduces(each.op) ? pass.column_nodes : pass.row_nodes).push_back(id);
      pass.gathers |= each.op == Op::gathered;
      known[id] = !each.per_column;
    }
  }
}

float reduction_start(Op op) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  if (op == Op::minimum) return infinity;
  return op == Op::maximum ? -infinity : 0.0F;
}

}  // namespace bagjit
