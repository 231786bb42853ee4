#include "batch/scoring.hpp"

#include <atomic>
#include <cstring>
#include <exception>
#include <numeric>

#include "batch/signature.hpp"
#include "batch/stored_rows.hpp"
#include "batch/translation.hpp"
#include "ids/id_table.hpp"

namespace bagjit {
namespace {

using BlockOfRows = std::array<std::int64_t, IdIndex::block>;

constexpr std::size_t bytes_for_offsets = 16 << 10;
constexpr std::int64_t least_rows_for_a_query = 64;  // repay a kernel's call

// Runs body(part, parts) on the team, and joins the statuses.
template <class Body>
std::int64_t share_among_team(const Call& call, std::int64_t work, std::int64_t most, Body body) {
  const std::int64_t parts = std::clamp<std::int64_t>(most, 1, call.team.tasks_for(work));
  if (parts == 1) return body(0, 1);
  std::atomic<std::int64_t> status = kernel_done;
  std::atomic_flag has_failed;
  std::exception_ptr failure;  // of a store to read its rows
  call.team.run(parts, [&](std::int64_t part) {
    try {
      status |= body(part, parts);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
  });
  if (failure != nullptr) std::rethrow_exception(failure);
  return status;
}

Rows checked_queries(const ScorePlan& plan, const CheckedTables& tables, const Signature* signature,
                     const Matrix& given, const Rows& scores) {
  const Rows queries = checked({"queries"}, given, Accepts::floats);
  for (const Rows* view : {&queries, &scores}) {
    if (signature == nullptr || view->format == signature->output) continue;
    fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s, the signature's output",
         view->name.text().data(), name(view->format), name(signature->output));
  }
  require_shape(queries, queries.rows, plan.table().width);
  require_apart(scores, queries);
  tables.require_apart_from(scores);
  return queries;
}

// Names the first fault, or counts what was skipped.
[[gnu::noinline]] Report conclude_scoring(const ScorePlan& plan, const Input& input,
                                          const BagRange& range, std::int64_t status) {
  input.scan_bags();
  const Report report{
      input.scan_indices(range, plan.feature(), {&plan.shape(), 1}, plan.skips_bad())};
  if ((status & kernel_stopped) != 0) fail_for_changing_input();
  return report;
}

// Rows [first, last) against every query. Several queries take turns on rows that stay in the
// cache.
std::int64_t score_rows(const ScorePlan& plan, const Kernel& kernel, const Rows& queries,
                        const Rows& scores, std::int64_t first, std::int64_t last) {
  std::int64_t step = last - first;
  if (queries.rows > 1) {
    step =
        divide_up(plan.call().host.l1_bytes / 2, plan.table().row_bytes * least_rows_for_a_query) *
        least_rows_for_a_query;
  }
  if (plan.has_keys()) step = std::min(step, IdIndex::block);
  KernelArgs args{{.last = 1}, plan.args()};
  BlockOfRows numbers;    // NOLINT(*-member-init): written before it is read
  BlockOfRows addresses;  // NOLINT(*-member-init)
  std::int64_t status = kernel_done;
  for (args.position = first; args.position < last; args.position = args.limit) {
    args.length = std::min(step, last - args.position);
    args.limit = args.position + args.length;
    Arena fetched(nullptr);
    if (plan.has_keys()) {
      const std::span block = std::span(numbers).first(args.length);
      std::iota(block.begin(), block.end(), args.position);
      translate_block(plan.table(), plan.shape(), {}, block, addresses.data());
      fetch_block(plan.shape(), {addresses.data(), block.size()}, fetched);
      args.indices = advance<const void>(addresses.data(), -8 * args.position);
    }
    for (std::int64_t query = 0; query < queries.rows; ++query) {
      args.streams[queries_stream].data = queries.at(query);
      args.streams[scores_stream].data = scores.at(query);
      status |= kernel(args);
    }
  }
  return status;
}

// Only a row map can stop a kernel that takes no indices.
[[noreturn]] void refuse_row_map(const TableShape& table) {
  for (std::int64_t row = 0; table.row_map != nullptr && row < table.rows; ++row) {
    const auto stored = read<std::int32_t>(table.row_map, row);
    if (stored >= -1 && stored < table.stored_rows) continue;
    fail(ErrorCode::bad_index, "row_map[%ld] = %d: must be in [-1, %ld), the stored rows", row,
         stored, table.stored_rows);
  }
  fail_for_changing_input();
}

}  // namespace

Scoring::Scoring(const ScorePlan& plan, const Indices& indices, const Bags& bags,
                 const BagRange& range, const Rows& queries, const Rows& scores)
    : plan_(&plan),
      indices_(indices),
      bags_(bags),
      range_(range),
      queries_{queries.at(-range.first), queries.stride},
      scores_{scores.data},
      kernel_(plan.kernel(
          {queries.format, scores.format, integer(indices.type),
           bags.form == Bags::Form::fixed ? Integer::absent : integer(bags.values.type)})) {}

std::int64_t Scoring::work() const {
  const Call& call = plan_->call();
  return range_.lookups() *
         (call.work_of_lookup(plan_->table()) + (plan_->has_keys() ? call.host.tuning.id_work : 0));
}

std::int64_t Scoring::run(std::int64_t part, std::int64_t parts,
                          std::atomic<std::int64_t>* unknown) const {
  const std::int64_t position = range_.position + range_.lookups() * part / parts;
  const std::int64_t limit = range_.position + range_.lookups() * (part + 1) / parts;
  KernelArgs args{{.offsets = bags_.values.data, .indices = indices_.data}, plan_->args()};
  args.streams[queries_stream] = queries_;
  args.streams[scores_stream] = scores_;
  if (!plan_->has_keys()) return run_lookups(args, position, limit);

  BlockOfRows rows;  // NOLINT(*-member-init): written before it is read
  std::int64_t status = kernel_done;
  for_id_blocks(indices_, position, limit, [&](std::span<const std::int64_t> ids, std::int64_t at) {
    *unknown += translate_block(plan_->table(), plan_->shape(), plan_->padding(), ids, rows.data(),
                                1, plan_->tally() == nullptr);
    Arena fetched(nullptr);
    fetch_block(plan_->shape(), {rows.data(), ids.size()}, fetched);
    args.indices = advance<const void>(rows.data(), -8 * at);
    status |= run_lookups(args, at, at + std::ssize(ids));
  });
  return status;
}

std::int64_t Scoring::run_lookups(KernelArgs& args, std::int64_t position,
                                  std::int64_t limit) const {
  if (bags_.form != Bags::Form::fixed) {
    // Neighbours share the bag at their border, so some kernel checks every offset.
    args.first = position == range_.position ? range_.first : bag_at(position);
    args.last = limit == range_.limit ? range_.last : bag_at(limit) + 1;
    args.position = position;
    args.limit = limit;
    return args.first < args.last ? (*kernel_)(args) : kernel_stopped;
  }
  // The end of a bag, whole bags, and the start of one.
  const std::int64_t length = bags_.length;
  std::int64_t status = kernel_done;
  for (args.position = position; args.position < limit; args.position = args.limit) {
    const std::int64_t left = limit - args.position;
    args.first = args.position / length;
    args.length = std::min(left, length - args.position % length);
    args.last = args.first + (args.length == length ? left / length : 1);
    args.limit = args.position + (args.last - args.first) * args.length;
    status |= (*kernel_)(args);
  }
  return status;
}

// The last bag that starts no later. The offsets may be wrong, so no standard search will do.
std::int64_t Scoring::bag_at(std::int64_t position) const {
  std::int64_t low = range_.first;
  for (std::int64_t high = range_.last - 1; low < high;) {
    const std::int64_t middle = (low + high + 1) / 2;
    const bool started = read(bags_.values, middle) <= position;
    low = started ? middle : low;
    high = started ? high : middle - 1;
  }
  return low;
}

Report score_bags(const ScorePlan& plan, const CheckedTables& tables, const Signature* signature,
                  const Indices& indices, const Bags& bags, const Matrix& given_queries,
                  const MutableVector& given_scores, Arena* arena) {
  const Rows scores = checked({"scores"}, given_scores, Accepts::floats);
  const Rows queries = checked_queries(plan, tables, signature, given_queries, scores);
  const FeatureInput arrays{indices, bags};
  check_arrays({""}, arrays, 0, [&](const Rows& array) { require_apart(scores, array); });
  if (signature != nullptr) require_signature({""}, arrays, *signature, false);
  require_size(scores, indices.size, "one for each index");
  if (queries.rows != count_of(bags)) {
    fail(ErrorCode::invalid_argument, "queries.rows = %ld: must be %ld, one for each bag",
         queries.rows, count_of(bags));
  }

  ArenaBuffer<bytes_for_offsets> memory;
  Arena own(nullptr, memory);
  const Input input = Input({""}, indices, bags).without_lengths(arena != nullptr ? *arena : own);
  const BagRange range = input.range(0, input.count(), 0);
  const bool idle = range.lookups() == 0 || plan.table().width == 0;
  const std::int64_t scored = idle ? 0 : range.limit;
  if (scored < indices.size)
    std::memset(scores.at(0, scored), 0, layout(scores.format).bytes(indices.size - scored));
  if (idle) return conclude_scoring(plan, input, range, kernel_done);

  std::atomic<std::int64_t> unknown = 0;
  const Scoring scoring(plan, indices, input.bags(), range, queries, scores);
  const std::int64_t status = share_among_team(
      plan.call(), scoring.work(), range.lookups(),
      [&](std::int64_t part, std::int64_t parts) { return scoring.run(part, parts, &unknown); });
  Report report = status == kernel_done ? Report{} : conclude_scoring(plan, input, range, status);
  report.unknown = unknown;
  if (FeatureTallies::Tally* const tally = plan.tally()) {
    if (plan.has_keys() && plan.shape().keys->ids != nullptr) tally->ids += range.lookups();
    if (report.unknown != 0) tally->unknown += report.unknown;
    if (report.skipped != 0) tally->skipped += report.skipped;
  }
  return report;
}

void score_every_row(const ScorePlan& plan, const CheckedTables& tables, const Signature* signature,
                     const Matrix& given_queries, const MutableMatrix& given_scores) {
  const Rows scores = checked({"scores"}, given_scores, Accepts::floats, max_rows);
  const Rows queries = checked_queries(plan, tables, signature, given_queries, scores);
  const std::int64_t rows = plan.shape().rows;
  require_shape(scores, queries.rows, rows);
  if (scores.bytes() == 0) return;
  const KernelRef kernel = plan.kernel(
      {.queries = queries.format, .scores = scores.format, .prefetches = queries.rows == 1});
  if (kernel == nullptr) {
    for (std::int64_t query = 0; query < queries.rows; ++query)
      std::memset(scores.at(query), 0, scores.row_bytes);
    return;
  }
  const std::int64_t work =
      std::min(rows * queries.rows, max_rows) * Call::work_of(plan.table().row_bytes);
  // A small table has too few rows to share, so then the threads share the queries.
  const bool by_queries = queries.rows > rows;
  const std::int64_t count = by_queries ? queries.rows : rows;
  const auto run_part = [&](std::int64_t part, std::int64_t parts) {
    const std::int64_t first = count * part / parts;
    const std::int64_t last = count * (part + 1) / parts;
    if (!by_queries) return score_rows(plan, *kernel, queries, scores, first, last);
    const auto own = [&](Rows view) {
      view.data = view.at(first);
      view.rows = last - first;
      return view;
    };
    return score_rows(plan, *kernel, own(queries), own(scores), 0, rows);
  };
  if (share_among_team(plan.call(), work, count, run_part) != kernel_done)
    refuse_row_map(plan.shape());
}

}  // namespace bagjit
