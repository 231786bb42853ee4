// Rows are scored four at a time. They share each load of the query, their chains of additions
// fill each other's waits, and one fold serves them all. What is left of a segment goes one by one,
// and so does a lookup that has no row.
#include "x86/kernels/scores.hpp"

#include "x86/emit/vector_ops.hpp"

namespace bagjit::codegen {
namespace {

constexpr int rows_scored_together = 4;
constexpr int vectors_for_rows = 16;  // the other registers may hold the query

class Scorer {
 public:
  Scorer(Emitter& e, const KernelKey& key, const Cursor& cursor, Gather& gather, HeldGp query,
         int tile_columns)
      : e_(e),
        key_(key),
        layout_(layout(key.gather.format)),
        codec_(codec(key.gather.format)),
        mixes_(e.avx512() && codec_.load_mixed != nullptr),
        cursor_(cursor),
        gather_(gather),
        query_(std::move(query)),
        tile_columns_(tile_columns) {}

  void emit() {
    const Label together = e_.label();
    const Label test = e_.label();
    const Label alone = e_.label();
    const Label done = e_.label();
    if (layout_.has_header()) sum_query();
    hold_query();
    e_.op(kIdJmp, test);
    e_.bind_loop(together, true);
    score(rows_scored_together, {alone, alone, alone});
    e_.bind(test);
    compare_later_position_with_end();
    e_.op(kIdJbe, together);
    e_.op(kIdCmp, cursor_.position, cursor_.end);
    e_.op(kIdJae, done);
    e_.bind(alone);
    score_alone(test);
    e_.bind(done);
    if (key_.gather.offsets != Integer::absent) e_.op(kIdJne, cursor_.stop);  // they went down
  }

 private:
  // The 16 lanes of one sum across a row.
  using Lanes = std::vector<HeldVec>;

  void compare_later_position_with_end() {
    const HeldGp later = e_.gp();
    e_.op(kIdLea, later, x86::ptr(cursor_.position, rows_scored_together));
    e_.op(kIdCmp, later, cursor_.end);
  }

  void score_alone(const Label& next) {
    const Label no_row = e_.label();
    const Label bad = key_.gather.skips_bad ? e_.label() : cursor_.stop;
    score(1, {no_row, bad, no_row});
    e_.op(kIdJmp, next);
    if (key_.gather.every_lookup_adds()) return;
    if (key_.gather.skips_bad) {
      e_.bind(bad);
      e_.op(kIdMov, cursor_.status, kernel_skipped);
    }
    e_.bind(no_row);
    store_and_advance(e_.splat(0), 1);
    e_.op(kIdJmp, next);
  }

  void score(int count, const Gather::Exits& exits) {
    gather_.prefetch_later_rows(count);
    std::vector<HeldGp> rows;
    std::vector<Lanes> products;
    for (int ahead = 0; ahead < count; ++ahead) rows.push_back(gather_.find_row(ahead, exits));
    for (int row = 0; row < count; ++row) products.push_back(zeroed_lanes());
    e_.mark_hot(true);
    for_each_tile(e_, key_.width, tile_columns_,
                  [&](const Tile& tile) { multiply(rows, tile, products); });
    const HeldVec scores = folded(std::move(products), mixes_ && e_.tail() == 0);
    if (layout_.has_header()) apply_headers(scores, rows);
    if (layout_.is_fp8()) {
      e_.op(kIdVmulps, xmm(scores), xmm(scores),
            xmm(e_.float_argument(offsetof(KernelArgs, scale))));
    }
    e_.mark_hot(false);
    rows.clear();
    store_and_advance(scores, count);
  }

  Lanes zeroed_lanes() {
    Lanes lanes;
    for (int lane = 0; lane < reduction_lanes; lane += e_.lanes())
      zero(e_, lanes.emplace_back(e_.vec()));
    return lanes;
  }

  HeldVec load_query(const Tile& tile, int vector) {
    const RowAddress query{key_.streams[queries_stream].format, query_, tile.origin};
    HeldVec values = e_.vec();
    codec(query.format).load(e_, values, query.at(tile.column(e_, vector)), tile.count(e_, vector));
    return values;
  }

  HeldVec query_for_rows(const Tile& tile, int vector) {
    if (vector < std::ssize(held_query_))
      return HeldVec(static_cast<const Vec&>(held_query_[vector]));
    HeldVec values = load_query(tile, vector);
    if (!mixes_ || tile.count(e_, vector) < e_.lanes()) return values;
    LaneBytes columns{};
    for (int lane = 0; lane < e_.lanes(); ++lane) columns[lane] = codec_.mixed_column(lane);
    e_.op(kIdVpermps, values, e_.lane_bytes(columns), values);
    return values;
  }

  void hold_query() {
    const Tile whole{.columns = key_.width};
    const int room = Emitter::vector_registers(key_.isa) - vectors_for_rows;
    if (key_.width > tile_columns_ || whole.vectors(e_) > room) return;
    for (int vector = 0; vector < whole.vectors(e_); ++vector)
      held_query_.push_back(query_for_rows(whole, vector));
  }

  [[nodiscard]] LaneBytes mixed_places() const {
    LaneBytes places{};
    for (int lane = 0; lane < e_.lanes(); ++lane) places[codec_.mixed_column(lane)] = lane;
    return places;
  }

  void put_in_order(const Vec& total) {
    e_.op(kIdVpermps, total, e_.lane_bytes(mixed_places()), total);
  }

  void multiply(const std::vector<HeldGp>& rows, const Tile& tile, std::vector<Lanes>& products) {
    const Format format = key_.gather.format;
    HeldGp scaled;
    const std::optional<Gp> origin = gather_.source_origin(tile, scaled);
    for (int vector = 0; vector < tile.vectors(e_); ++vector) {
      const HeldVec query = query_for_rows(tile, vector);
      const int count = tile.count(e_, vector);
      const bool whole = count == e_.lanes();
      for (std::size_t row = 0; row < rows.size(); ++row) {
        const Mem at = RowAddress{format, rows[row], origin}.at(tile.column(e_, vector));
        const Vec& total = products[row][vector % products[row].size()];
        if (format == Format::fp32 && whole) {
          e_.op(kIdVfmadd231ps, total, query, at);
          continue;
        }
        if (mixes_ && !whole) put_in_order(total);
        const HeldVec values = e_.vec();
        whole&& codec_.load_mixed != nullptr ? codec_.load_mixed(e_, values, at)
                                             : codec_.load(e_, values, at, count);
        accumulate(e_, kIdVfmadd231ps, total, query, values, count);
      }
    }
  }

  // The sums are in the first lanes.
  HeldVec folded(std::vector<Lanes> sums, bool mixed) {
    for (Lanes& lanes : sums) {
      if (lanes.size() == 2) e_.op(kIdVaddps, lanes[0], lanes[0], lanes[1]);
      lanes.resize(1);
    }
    if (sums.size() == 1) {
      if (mixed) put_in_order(sums[0][0]);
      fold(e_, kIdVaddps, sums[0][0]);
    } else {
      const LaneBytes places = mixed ? mixed_places() : LaneBytes{};
      sum_four(e_, sums[0][0], sums[1][0], sums[2][0], sums[3][0], mixed ? &places : nullptr);
    }
    return std::move(sums[0][0]);
  }

  void sum_query() {
    std::vector<Lanes> sums;
    const Lanes& lanes = sums.emplace_back(zeroed_lanes());
    for_each_tile(e_, key_.width, tile_columns_, [&](const Tile& tile) {
      for (int vector = 0; vector < tile.vectors(e_); ++vector) {
        const Vec& total = lanes[vector % lanes.size()];
        accumulate(e_, kIdVaddps, total, total, load_query(tile, vector), tile.count(e_, vector));
      }
    });
    query_sum_ = folded(std::move(sums), false);
    e_.op(kIdVbroadcastss, xmm(query_sum_), xmm(query_sum_));
  }

  // The scale and the bias of one row, and then of the next if there is one.
  HeldVec load_headers(std::span<const HeldGp> rows) {
    const auto at = [&](const Gp& row) {
      return x86::ptr(row, static_cast<std::int32_t>(layout_.header_offset(key_.width)),
                      layout_.header_bytes);
    };
    const bool halves = layout_.header_format() == Format::fp16;
    HeldVec headers = e_.vec();
    const Vec low = xmm(headers);
    e_.op(halves ? kIdVmovd : kIdVmovq, low, at(rows[0]));
    if (rows.size() > 1) e_.op(halves ? kIdVpinsrd : kIdVpinsrq, low, low, at(rows[1]), 1);
    if (halves) e_.op(kIdVcvtph2ps, low, low);
    return headers;
  }

  // From the products of codes: score = product * scale + bias * the query's sum.
  void apply_headers(const Vec& scores, std::span<const HeldGp> rows) {
    const HeldVec first = load_headers(rows);
    const HeldVec second =
        rows.size() > 2 ? load_headers(rows.subspan(2)) : HeldVec(static_cast<const Vec&>(first));
    const HeldVec biases = e_.vec();
    e_.op(kIdVshufps, xmm(biases), xmm(first), xmm(second), 0xdd);
    e_.op(kIdVshufps, xmm(first), xmm(first), xmm(second), 0x88);
    e_.op(kIdVmulps, xmm(biases), xmm(biases), xmm(query_sum_));
    multiply_add(e_, xmm(scores), xmm(scores), xmm(first), xmm(biases));
  }

  void store_and_advance(const Vec& scores, int count) {
    const Format format = key_.streams[scores_stream].format;
    const HeldGp start = e_.gp(BAGJIT_ARG(streams));
    static_assert(scores_stream == 0 && offsetof(StreamArgs, data) == 0);
    codec(format).store(e_, x86::ptr(start, cursor_.position, layout(format).bits / 16), scores,
                        count, Narrowing::nearest);
    e_.op(kIdAdd, cursor_.position, count);
  }

  Emitter& e_;
  const KernelKey& key_;
  const Layout& layout_;
  const Codec& codec_;
  bool mixes_;  // whole vectors have their columns in the codec's mixed order
  const Cursor& cursor_;
  Gather& gather_;
  HeldGp query_;
  int tile_columns_;
  std::vector<HeldVec> held_query_;  // as `query_for_rows` gives it, or empty
  HeldVec query_sum_;                // in the first four lanes, for rows that have a bias
};

}  // namespace

// The query, the rows and a temporary. A loop over tiles adds its origin, in columns and in bytes.
int gps_for_scores(bool one_tile) { return rows_scored_together + (one_tile ? 2 : 4); }

void emit_scores(Emitter& e, const KernelKey& key, const Cursor& cursor, Gather& gather,
                 Streams& streams, int tile_columns) {
  gather.find_lookups({});
  Scorer(e, key, cursor, gather, streams.row_start(queries_stream), tile_columns).emit();
}

}  // namespace bagjit::codegen
