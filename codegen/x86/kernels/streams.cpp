#include "x86/kernels/streams.hpp"

#include "x86/emit/codecs.hpp"
#include "x86/kernels/prefetch.hpp"

namespace bagjit::codegen {
namespace {

Mem stream_argument(int stream, std::size_t field) {
  return argument(offsetof(KernelArgs, streams) + stream * sizeof(StreamArgs) + field);
}

HeldGp borrow(const Gp& gp) { return HeldGp(gp); }

}  // namespace

Streams::Streams(Emitter& e, const KernelKey& key, const Formula& formula, const Cursor& cursor)
    : e_(e), key_(key), formula_(formula), cursor_(cursor) {
  if (key.gather.reduce == Reduce::nothing || key.streams[0].rows == Integer::absent) return;
  row_ = e.gp();
  const auto has_spare = [&] { return e.spare_gps() > cursor.working_gps; };
  if (has_spare()) rows_ = e.gp(stream_argument(0, offsetof(StreamArgs, rows)));
  for (int stream = 0; stream < max_streams; ++stream) {
    const bool saves_a_load = stream == 0 || formula.use(stream) == StreamUse::row_value;
    if (saves_a_load && has_spare()) data_[stream] = e.gp(data(stream));
  }
}

Operand Streams::data(int stream) const {
  if (data_[stream].owned()) return data_[stream];
  return stream_argument(stream, offsetof(StreamArgs, data));
}

void Streams::find_row() {
  if (!shares_rows()) return;
  if (!rows_.owned()) e_.op(kIdMov, row_, stream_argument(0, offsetof(StreamArgs, rows)));
  e_.load_integer(row_, key_.streams[0].rows, rows_.owned() ? rows_ : row_, cursor_.segment);
}

HeldGp Streams::load_row_number(int stream, const Gp& segment, int ahead) {
  HeldGp row = e_.gp();
  if (!rows_.owned()) e_.op(kIdMov, row, stream_argument(stream, offsetof(StreamArgs, rows)));
  e_.load_integer(row, key_.streams[stream].rows, rows_.owned() ? rows_ : row, segment, ahead);
  return row;
}

HeldGp Streams::row_number(int stream) {
  if (key_.streams[stream].rows == Integer::absent) return borrow(cursor_.segment);
  return shares_rows() ? borrow(row_) : load_row_number(stream, cursor_.segment);
}

HeldGp Streams::row_offset(int stream, HeldGp row) {
  const Gp number = row;
  if (!row.owned()) row = e_.gp();
  const StreamKey& own = key_.streams[stream];
  if (own.dense && formula_.use(stream) == StreamUse::columns) {
    e_.op(kIdImul, row, number, layout(own.format).row_bytes(key_.width));
    return row;
  }
  if (row != number) e_.op(kIdMov, row, number);
  e_.op(kIdImul, row, stream_argument(stream, offsetof(StreamArgs, stride)));
  return row;
}

HeldGp Streams::row_start(int stream) {
  if (cursor_.output.owned()) return borrow(cursor_.output);
  return start_of(stream, row_number(stream));
}

HeldGp Streams::start_of(int stream, HeldGp row) {
  HeldGp start = row_offset(stream, std::move(row));
  e_.op(kIdAdd, start, data(stream));
  return start;
}

Streams::Place Streams::value(int stream) { return place(stream, row_number(stream)); }

Streams::Place Streams::place(int stream, HeldGp row) {
  const StreamKey& own = key_.streams[stream];
  if (own.dense && formula_.use(stream) == StreamUse::row_value) {
    HeldGp base = e_.in_gp(data(stream));
    const Mem at = x86::ptr(base, row, layout(own.format).bits / 16);
    return {std::move(base), std::move(row), at};
  }
  HeldGp offset = row_offset(stream, std::move(row));
  if (!data_[stream].owned()) e_.op(kIdAdd, offset, data(stream));
  const Mem at = data_[stream].owned() ? x86::ptr(data_[stream], offset) : x86::ptr(offset);
  return {{}, std::move(offset), at};
}

int Streams::group() const {
  const Tuning& tuning = e_.tuning();
  if (!shares_rows() || key_.width <= tuning.ungrouped_width) return 1;
  int whole_rows = 0;
  for (int stream = 0; stream < max_streams; ++stream)
    whole_rows += formula_.use(stream) == StreamUse::columns ? 1 : 0;
  const bool slow_for_its_lines = whole_rows == 1 && layout(key_.streams[0].format).bits == 16 &&
                                  key_.width > tuning.slow_row_width;
  return slow_for_its_lines ? tuning.grouped_slow_rows : tuning.grouped_rows;
}

bool Streams::is_fetched(int stream) const {
  return key_.streams[stream].prefetched && key_.streams[stream].rows != Integer::absent;
}

void Streams::prefetch_own_row() { prefetch(0, true); }

void Streams::prefetch_later_rows() {
  const int distance = key_.stream_prefetch.distance;
  if (group() == 1) return prefetch(distance, true);
  const Label done = e_.label();
  e_.op(kIdTest, cursor_.segment, group() - 1);
  e_.op(kIdJnz, done);
  for (int member = 0; member < group(); ++member) prefetch(distance + member, false);
  e_.bind(done);
}

void Streams::prefetch(int ahead, bool whole) {
  const HeldGp shared = shares_rows() ? load_row_number(0, cursor_.segment, ahead) : HeldGp();
  for (int stream = 0; stream < max_streams; ++stream) {
    if (!is_fetched(stream)) continue;
    const Place row = place(
        stream, shares_rows() ? borrow(shared) : load_row_number(stream, cursor_.segment, ahead));
    if (whole && formula_.use(stream) == StreamUse::columns) {
      const auto bytes = static_cast<int>(layout(key_.streams[stream].format).bytes(key_.width));
      prefetch_lines(e_, key_.stream_prefetch, row.at,
                     std::min(bytes, e_.tuning().scattered_bytes));
    } else {
      prefetch_lines(e_, {.level = key_.stream_prefetch.level}, row.at, 1);
    }
  }
}

void Streams::prefetch_later_tile(const Tile& tile) {
  if (key_.stream_prefetch.distance == 0 || group() == 1) return;
  HeldGp later = e_.gp();
  look_ahead(e_, later, cursor_.segment, x86::ptr(cursor_.segment, key_.stream_prefetch.distance),
             BAGJIT_ARG(last));
  later = load_row_number(0, later);
  for (int stream = 0; stream < max_streams; ++stream) {
    if (!is_fetched(stream) || formula_.use(stream) != StreamUse::columns) continue;
    const HeldGp row = start_of(stream, borrow(later));
    prefetch_tile(e_, key_.stream_prefetch, {key_.streams[stream].format, row, tile.origin}, tile,
                  key_.width);
  }
}

}  // namespace bagjit::codegen
