#include "portable/kernel.hpp"

#include <bit>
#include <functional>

#include "portable/gather.hpp"

namespace bagjit::portable {
namespace {

// Only fp32 formulas work on bits, so a double need not survive these two.
template <class Real>
std::uint32_t bits_of(Real value) {
  return std::bit_cast<std::uint32_t>(static_cast<float>(value));
}
float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

// Runs a formula 16 columns at a time, as one AVX-512 register would.
template <class Real>
class Interpreter {
 public:
  // NOLINTNEXTLINE(*-member-init): a node's lanes are written before they are read.
  Interpreter(const KernelKey& key, const Formula& formula, const KernelArgs& args)
      : key_(key),
        formula_(formula),
        args_(args),
        gather_(key, args),
        segment_(args.first),
        end_(args.position) {}

  // Goes on from where it stopped last, through the segments before `last`.
  std::int64_t run(std::int64_t last) {
    for (; segment_ < last; ++segment_) {
      if (!find_lookups()) return kernel_stopped;
      const auto runs = [&](const Pass& pass) { return run_pass(pass); };
      const bool finished = key_.gather.reduce == Reduce::dot
                                ? score_lookups()
                                : std::ranges::all_of(formula_.passes(), runs);
      if (!finished) return kernel_stopped;
    }
    return status_;
  }

 private:
  using Lanes = std::array<Real, reduction_lanes>;

  bool find_lookups() {
    begin_ = end_;
    if (key_.gather.bags == BagShape::dealt) {  // in any order, the result is the same
      begin_ = read(key_.gather.offsets, args_.offsets, segment_);
      end_ = read(key_.gather.offsets, args_.offsets, segment_ + 1);
    } else if (key_.gather.offsets == Integer::absent) {
      end_ += args_.length;
    } else if (key_.gather.bags == BagShape::lengths) {
      const std::int64_t length = read(key_.gather.offsets, args_.offsets, segment_);
      if (length < 0 || length > args_.limit - begin_) return false;
      end_ += length;
    } else {
      end_ = segment_ + 1 == args_.last ? args_.limit
                                        : read(key_.gather.offsets, args_.offsets, segment_ + 1);
    }
    if (end_ < begin_ || end_ > args_.limit) return false;
    return !key_.gather.by_position() || end_ - begin_ <= args_.positions;
  }

  bool score_lookups() {
    void* const scores = const_cast<void*>(args_.streams[scores_stream].data);
    for (std::int64_t position = begin_; position < end_; ++position) {
      status_ |= gather_.run(segment_, position, position + 1, 0, 1);
      if ((status_ & kernel_stopped) != 0) return false;
      store(key_.streams[scores_stream].format, scores, position, 1, gather_.totals());
    }
    return true;
  }

  bool run_pass(const Pass& pass) {
    columns_ = reduction_lanes;
    for (const NodeId id : pass.row_nodes) compute(id);
    for (const NodeId id : pass.column_nodes) {
      if (reduces(formula_[id].op)) values_[id].fill(reduction_start(formula_[id].op));
    }
    for (column_ = 0; column_ < key_.width; column_ += reduction_lanes) {
      const int left = key_.width - column_;
      if (pass.gathers && column_ % tile_columns == 0) {
        status_ |= gather_.run(segment_, begin_, end_, column_, std::min(left, tile_columns));
        if ((status_ & kernel_stopped) != 0) return false;
      }
      columns_ = std::min(left, reduction_lanes);
      for (const NodeId id : pass.column_nodes) compute(id);
    }
    for (const NodeId id : pass.column_nodes) {
      if (reduces(formula_[id].op)) fold(formula_[id].op, values_[id]);
    }
    return true;
  }

  static Real smaller(Real a, Real b) { return a < b ? a : b; }
  static Real larger(Real a, Real b) { return a > b ? a : b; }
  static Real combine(Op reduction, Real a, Real b) {
    if (reduction == Op::minimum) return smaller(a, b);
    return reduction == Op::maximum ? larger(a, b) : a + b;
  }

  static void fold(Op reduction, Lanes& lanes) {
    for (int half = reduction_lanes / 2; half > 0; half /= 2) {
      for (int l = 0; l < half; ++l) lanes[l] = combine(reduction, lanes[l], lanes[l + half]);
    }
    lanes.fill(Real{lanes[0]});
  }

  [[nodiscard]] std::int64_t row_number(int stream) const {
    return read(key_.streams[stream].rows, args_.streams[stream].rows, segment_);
  }
  [[nodiscard]] void* row(int stream) const {
    const StreamArgs& at = args_.streams[stream];
    return const_cast<void*>(advance(at.data, row_number(stream) * at.stride));
  }

  void compute(NodeId id) {
    const Node& node = formula_[id];
    if (node.operands.empty()) return compute_leaf(node, values_[id]);
    if (node.op == Op::random) return advance_random(values_[node.operands[0]], values_[id]);
    if (stores(node.op)) return compute_store(node, values_[node.operands[0]]);
    compute_arithmetic(node, values_[id]);
  }

  void compute_leaf(const Node& node, Lanes& out) {
    const int slot = static_cast<int>(node.detail);
    switch (node.op) {
      case Op::gathered:
        std::copy_n(gather_.totals() + column_ % tile_columns, columns_, out.begin());
        return;
      case Op::count:
        return out.fill(static_cast<Real>(
            std::max<std::int64_t>(key_.count_given ? args_.count : gather_.count(), 1)));

      case Op::load:
        return load(key_.streams[slot].format, row(slot), column_, columns_, out.data());
      case Op::constant:
        return out.fill(from_bits(node.detail));
      case Op::scalar:
        return out.fill(args_.scalars[slot]);
      case Op::row:
        return out.fill(from_bits(static_cast<std::uint32_t>(row_number(0))));
      default:
        return out.fill(load_one<Real>(key_.streams[slot].format, row(slot), 0));
    }
  }

  void advance_random(const Lanes& seed, Lanes& state) const {
    for (int l = 0; l < columns_; ++l) {
      const std::uint32_t before =
          column_ == 0 ? bits_of(seed[l]) * args_.lane_multipliers[l] : bits_of(state[l]);
      state[l] = from_bits(before * random_multiplier);
    }
  }

  void compute_store(const Node& node, const Lanes& value) {
    const int stream = static_cast<int>(node.detail);
    const Format format = key_.streams[stream].format;
    if (node.op == Op::store_row) return store(format, row(stream), 0, 1, value.data());
    if (node.op == Op::store) return store(format, row(stream), column_, columns_, value.data());
    for (int l = 0; l < columns_; ++l) {
      write(row(stream), column_ + l, static_cast<std::uint16_t>(bits_of(value[l]) >> 16));
    }
  }

  void compute_arithmetic(const Node& node, Lanes& out) {
    const auto operand = [&](std::size_t n) -> const Lanes& {
      return values_[node.operands[std::min(n, node.operands.size() - 1)]];
    };
    const Lanes& a = operand(0);
    const Lanes& b = operand(1);
    const Lanes& c = operand(2);
    const auto each = [&](auto lane) {
      for (int l = 0; l < columns_; ++l) out[l] = lane(l);
    };
    const auto binary = [&](auto op) { each([&](int l) { return op(a[l], b[l]); }); };
    const auto bitwise = [&](auto op) {
      each([&](int l) { return from_bits(op(bits_of(a[l]), bits_of(b[l]))); });
    };
    // clang-format off
    switch (node.op) {
      case Op::add: return binary(std::plus{});
      case Op::sub: return binary(std::minus{});
      case Op::mul: return binary(std::multiplies{});
      case Op::div: return binary(std::divides{});
      case Op::min: return binary(smaller);
      case Op::max: return binary(larger);
      case Op::sqrt: return each([&](int l) { return std::sqrt(a[l]); });
      case Op::fma: return each([&](int l) { return std::fma(a[l], b[l], c[l]); });
      case Op::select_less: return each([&](int l) { return a[l] < b[l] ? c[l] : operand(3)[l]; });
      case Op::keep_nan: return each([&](int l) { return std::isnan(a[l]) ? from_bits(~0U) : b[l]; });
      case Op::bit_and: return bitwise(std::bit_and{});
      case Op::bit_or: return bitwise(std::bit_or{});
      case Op::bit_xor: return bitwise(std::bit_xor{});
      case Op::int_add: return bitwise(std::plus{});
      case Op::int_mul: return bitwise(std::multiplies{});
      case Op::shift_left: return bitwise([&](auto x, auto) { return x << node.detail; });
      case Op::shift_right: return bitwise([&](auto x, auto) { return x >> node.detail; });
      case Op::dot: return each([&](int l) { return std::fma(a[l], b[l], out[l]); });
      case Op::through_fp16: return round_through_fp16(a, out);
      default: return each([&](int l) { return combine(node.op, out[l], a[l]); });
    }
    // clang-format on
  }

  void round_through_fp16(const Lanes& in, Lanes& out) const {
    std::array<fp16, reduction_lanes> halves{};
    store(Format::fp16, halves.data(), 0, columns_, in.data());
    load(Format::fp16, halves.data(), 0, columns_, out.data());
  }

  const KernelKey& key_;
  const Formula& formula_;
  const KernelArgs& args_;
  Gather<Real> gather_;
  std::int64_t segment_;
  std::int64_t begin_ = 0;
  std::int64_t end_;
  std::int64_t status_ = kernel_done;
  int column_ = 0;
  int columns_ = 0;
  std::array<Lanes, max_nodes> values_;
};

template <class Real>
std::int64_t interpret(const KernelKey& key, const Formula& formula, const BatchArgs& batch) {
  if (!key.takes_features())
    return Interpreter<Real>(key, formula, static_cast<const KernelArgs&>(batch)).run(batch.last);
  KernelArgs args{batch, {}};
  Interpreter<Real> interpreter(key, formula, args);
  const auto address = [](const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); };
  const std::int64_t samples =
      divide_up(address(batch.output_end) - address(batch.output) - batch.tables->column_bytes,
                batch.output_stride);
  std::int64_t status = kernel_done;
  const TableArgs* table = batch.tables;
  for (std::int64_t first = batch.first; first < batch.last && status != kernel_stopped;
       first += samples, table = advance(table, batch.tables_stride)) {
    static_cast<TableArgs&>(args) = *table;
    args.streams[0] = {advance(batch.output, table->column_bytes - first * batch.output_stride),
                       batch.output_stride};
    status = interpreter.run(first + samples);
  }
  return status;
}

}  // namespace

std::int64_t run(const KernelKey& key, const Formula& formula, const BatchArgs* args) noexcept {
  return key.fp64 ? interpret<double>(key, formula, *args) : interpret<float>(key, formula, *args);
}

}  // namespace bagjit::portable
