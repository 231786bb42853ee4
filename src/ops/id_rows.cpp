// Keeps a table up with its id map: starts the rows that got a new id, and moves others.
#include <cmath>
#include <cstring>

#include "bagjit/ids.hpp"
#include "kernel/hash.hpp"
#include "plan/call.hpp"
#include "portable/codecs.hpp"

namespace bagjit {
namespace {

// The sum of a hash's four quarters is nearly normal, and needs no function that differs from
// machine to machine.
constexpr double deviation_of_sum = 37837.22724;  // 2^16 / sqrt(3)
float centered_sum(std::uint64_t bits) {
  const auto sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
  return static_cast<float>(static_cast<std::int32_t>(sum) - 2 * 0xffff);
}

void draw_row(const Rows& table, std::int64_t row, std::uint64_t key, float factor) {
  std::array<float, 256> values;  // NOLINT(*-member-init): written before it is read
  for (std::int64_t first = 0; first < table.width; first += std::ssize(values)) {
    const auto count = static_cast<int>(std::min(table.width - first, std::ssize(values)));
    for (int c = 0; c < count; ++c)
      values[c] = centered_sum(scramble(key + first + c)) * factor + 0;
    portable::store(table.format, table.at(row), first, count, values.data());
  }
}

template <class T>
Rows state_by_row(const char* field, std::span<T> given, const Rows& weight) {
  Rows state = checked(Name{"table"}.field(field), given);
  if (state.width != 0 && state.width != weight.rows)
    require_size(state, weight.rows * weight.width, "or one for each row, or 0");
  state.stride = state.row_bytes /= weight.rows;
  state.rows = weight.rows;
  return state;
}

std::array<Rows, 3> state_of_rows(const TrainedTable& table, const Rows& weight) {
  return {state_by_row(".first_moment", table.first_moment, weight),
          state_by_row(".second_moment", table.second_moment, weight),
          state_by_row(".low_halves", table.low_halves, weight)};
}

void require_rows_within(const char* name, std::span<const std::int64_t> rows, std::int64_t first,
                         std::int64_t last) {
  const auto bad = std::ranges::find_if(rows, [&](auto row) { return row < first || row >= last; });
  if (bad == rows.end()) return;
  fail(ErrorCode::bad_index, "%s[%ld] = %ld: must be in [%ld, %ld)", name, bad - rows.begin(), *bad,
       first, last);
}

}  // namespace

void move_rows(const TrainedTable& table, const RowMoves& moves) {
  const Rows weight = checked({"table.weight"}, table.weight, Accepts::any);
  require_range({"moves"}, "used_before", moves.used_before, weight.rows);
  require_range({"moves"}, "used_after", moves.used_after, moves.used_before);
  const Rows to = checked({"moves.to"}, moves.to);
  require_size(to, std::ssize(moves.from), "as many as moves.from");
  if (weight.rows == 0) return;
  const auto [first, second, low] = state_of_rows(table, weight);
  std::array views{weight, first, second, low, to, checked({"moves.from"}, moves.from)};
  require_all_apart(views);
  require_rows_within("moves.from", moves.from, moves.used_after, moves.used_before);
  require_rows_within("moves.to", moves.to, 0, moves.used_after);
  for (const Rows& each : {weight, first, second, low}) {
    if (each.row_bytes == 0) continue;
    for (std::size_t i = 0; i < moves.from.size(); ++i)
      std::memcpy(each.at(moves.to[i]), each.at(moves.from[i]), each.row_bytes);
    for (std::int64_t row = moves.used_after; row < moves.used_before; ++row)
      std::memset(each.at(row), 0, each.row_bytes);
  }
}

void start_rows(const TrainedTable& table, const IdMap& map, std::span<const std::int64_t> rows,
                const RowStart& start, const Execution& execution) {
  with_call<64>(execution, [&](const Call& call) {
    require_not_negative("deviation", start.deviation);
    const Rows weight = checked({"table.weight"}, table.weight, Accepts::floats);
    require_shape(weight, map.capacity(), weight.width);
    const std::array state = state_of_rows(table, weight);
    std::array views{weight, state[0], state[1], state[2], checked({"rows"}, rows)};
    require_all_apart(views);
    const std::span<const std::int64_t> ids = map.ids();
    const auto is_in_use = [&](std::int64_t row) { return row >= 0 && row < std::ssize(ids); };
    if (const auto bad = std::ranges::find_if_not(rows, is_in_use); bad != rows.end()) {
      fail(ErrorCode::bad_index, "rows[%ld] = %ld: must be in [0, %zu), the rows that have an id",
           bad - rows.begin(), *bad, ids.size());
    }
    const auto factor = static_cast<float>(start.deviation / deviation_of_sum);
    call.for_rows(std::ssize(rows), weight.width * cache_line, [&](auto first, auto last) {
      for (const std::int64_t row : rows.subspan(first, last - first)) {
        if (!is_in_use(row)) continue;
        draw_row(weight, row, scramble(scramble(start.seed) ^ ids[row]), factor);
        for (const Rows& each : state) {
          if (each.row_bytes != 0) std::memset(each.at(row), 0, each.row_bytes);
        }
      }
    });
  });
}

}  // namespace bagjit
