// A kernel's finishing step, as a graph of arithmetic on one row. The portable kernels interpret
// it and the generator compiles it, so both do the same operations in the same order.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernel/args.hpp"

namespace bagjit {

// `random` gives column c the 32 bits of seed * lane_multipliers[c % 16] * this^(c / 16 + 1). It is
// the golden ratio's fraction, nudged to 5 modulo 8 for the longest period.
inline constexpr std::uint32_t random_multiplier = 0x9e3779b5;

inline constexpr int max_nodes = 192;

// clang-format off
enum class Op : std::uint8_t {
  // One value for each column.
  gathered, count, random, load,
  // One value for the row. `row` is an integer.
  constant, scalar, row, load_row,
  // min and max give their second operand when either is NaN.
  add, sub, mul, div, min, max, sqrt, fma, through_fp16,
  select_less,  // a < b ? c : d
  keep_nan,     // a is NaN ? NaN : b
  // On the 32 bits.
  bit_and, bit_or, bit_xor, int_add, int_mul, shift_left, shift_right,
  // From the columns to the row.
  sum, dot, minimum, maximum,
  // `store_high` keeps the high half of a value as bf16, where `store` would round it.
  store, store_high, store_row,
};
// clang-format on

constexpr bool reduces(Op op) { return op >= Op::sum && op <= Op::maximum; }
constexpr bool stores(Op op) { return op >= Op::store; }

using NodeId = std::uint8_t;

struct Node {
  Op op = Op::constant;
  std::vector<NodeId> operands;
  std::uint32_t detail = 0;   // the stream, the scalar's slot, the constant's bits or the shift
  bool per_column = false;    // its value differs from column to column
  bool from_streams = false;  // or else segments that gather the same rows have the same value
  int ready = 0;              // the first pass that can use its value
};

// One sweep over a row. Nothing is kept for a column between passes: each pass computes again what
// it needs, and only the last one stores.
struct Pass {
  std::vector<NodeId> row_nodes;     // computed once, before the sweep
  std::vector<NodeId> column_nodes;  // computed for each column; reductions are among them
  bool gathers = false;
};

enum class StreamUse : std::uint8_t { unused, columns, row_value };

class Formula;

struct Value {
  Formula* formula;
  NodeId id;
};

class Formula {
 public:
  Value node(Op op, std::initializer_list<Value> operands = {}, std::uint32_t detail = 0);

  Value gathered() { return node(Op::gathered); }
  Value count() { return node(Op::count); }  // of the gathered lookups, and at least 1
  Value bits(std::uint32_t pattern) { return node(Op::constant, {}, pattern); }
  Value constant(float number);
  Value scalar(int slot) { return node(Op::scalar, {}, slot); }
  Value load(int stream) { return node(Op::load, {}, stream); }
  Value load_row(int stream) { return node(Op::load_row, {}, stream); }
  void store(int stream, Value value) { node(Op::store, {value}, stream); }
  void store_row(int stream, Value value) { node(Op::store_row, {value}, stream); }

  // Sorts the nodes that the stores need into passes.
  void schedule();

  [[nodiscard]] const Node& operator[](NodeId id) const { return nodes_[id]; }
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] const std::vector<Pass>& passes() const { return passes_; }
  [[nodiscard]] StreamUse use(int stream) const { return uses_[stream]; }
  [[nodiscard]] bool has(Op op) const;
  // How many of the first passes read nothing but what was gathered.
  [[nodiscard]] int passes_on_gathered_alone() const;

 private:
  std::vector<Node> nodes_;
  std::vector<Pass> passes_;
  std::array<StreamUse, max_streams> uses_{};
  int open_pass_ = 0;  // the pass that the next reduction joins, if its operands are ready
};

inline Value operator+(Value a, Value b) { return a.formula->node(Op::add, {a, b}); }
inline Value operator-(Value a, Value b) { return a.formula->node(Op::sub, {a, b}); }
inline Value operator*(Value a, Value b) { return a.formula->node(Op::mul, {a, b}); }
inline Value operator/(Value a, Value b) { return a.formula->node(Op::div, {a, b}); }
inline Value operator&(Value a, Value b) { return a.formula->node(Op::bit_and, {a, b}); }
inline Value operator|(Value a, Value b) { return a.formula->node(Op::bit_or, {a, b}); }
inline Value operator^(Value a, Value b) { return a.formula->node(Op::bit_xor, {a, b}); }
inline Value operator<<(Value a, int by) { return a.formula->node(Op::shift_left, {a}, by); }
inline Value operator>>(Value a, int by) { return a.formula->node(Op::shift_right, {a}, by); }
inline Value int_add(Value a, Value b) { return a.formula->node(Op::int_add, {a, b}); }
inline Value int_mul(Value a, Value b) { return a.formula->node(Op::int_mul, {a, b}); }
inline Value min(Value a, Value b) { return a.formula->node(Op::min, {a, b}); }
inline Value max(Value a, Value b) { return a.formula->node(Op::max, {a, b}); }
inline Value sqrt(Value a) { return a.formula->node(Op::sqrt, {a}); }
inline Value abs(Value a) { return a & a.formula->bits(0x7fffffff); }
inline Value fma(Value a, Value b, Value c) { return a.formula->node(Op::fma, {a, b, c}); }
inline Value through_fp16(Value a) { return a.formula->node(Op::through_fp16, {a}); }
inline Value keep_nan(Value a, Value b) { return a.formula->node(Op::keep_nan, {a, b}); }
inline Value select_less(Value a, Value b, Value then, Value otherwise) {
  return a.formula->node(Op::select_less, {a, b, then, otherwise});
}
inline Value sum(Value a) { return a.formula->node(Op::sum, {a}); }
inline Value dot(Value a, Value b) { return a.formula->node(Op::dot, {a, b}); }
inline Value minimum(Value a) { return a.formula->node(Op::minimum, {a}); }
inline Value maximum(Value a) { return a.formula->node(Op::maximum, {a}); }

// What a reduction's lanes start from.
float reduction_start(Op op);

}  // namespace bagjit
