#include "batch/request.hpp"

#include <algorithm>
#include <atomic>

#include "batch/placing.hpp"
#include "batch/translation.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t pieces_at_once = 128;

// For features that cannot share a call.
[[gnu::noinline]] std::int64_t run_one_by_one(const ForwardPlan& plan,
                                              const CheckedRequest& request,
                                              const Results& results) {
  constexpr std::size_t room = pieces_at_once / 2;
  ArenaBuffer<room * sizeof(SettledPiece)> piece_memory;
  ArenaBuffer<room / 2 * sizeof(RowCopy)> copy_memory;
  auto* const pieces = reinterpret_cast<SettledPiece*>(piece_memory.data());
  auto* const copies = reinterpret_cast<RowCopy*>(copy_memory.data());
  std::size_t piece_count = 0;
  std::size_t copy_count = 0;
  std::int64_t pooled = kernel_done;
  const auto flush = [&] {
    pooled |= pool(plan, {pieces, std::exchange(piece_count, 0)});
    for (const RowCopy& copy : std::span(copies, std::exchange(copy_count, 0)))
      copy.run(0, copy.rows);
  };
  const std::int64_t status = place_all(
      plan, request, results, [](const Piece&) { return 1; },
      [&](const SettledPiece& piece) {
        new (&pieces[piece_count++]) SettledPiece(piece);
        if (piece_count == room) flush();
      },
      [&](const RowCopy& copy) {
        if (copy_count > 0 && copies[copy_count - 1].join(copy)) return;
        new (&copies[copy_count++]) RowCopy(copy);
        if (copy_count == room / 2) flush();
      });
  flush();
  return status | pooled;
}

[[gnu::noinline]] std::int64_t run_serially(const ForwardPlan& plan, const CheckedRequest& request,
                                            const Results& results) {
  if (results.winners != nullptr || request.in_blocks() || plan.by_position() || request.shares() ||
      request.has_kept_repeats())
    return run_one_by_one(plan, request, results);
  ArenaBuffer<pieces_at_once * sizeof(Piece)> memory;
  auto* const pieces = reinterpret_cast<Piece*>(memory.data());
  std::int64_t status = kernel_done;
  CheckedRequest::Cursor cursor;
  for (std::int64_t left = std::ssize(plan.features()); left > 0; left -= pieces_at_once) {
    Piece* end = pieces;
    request.for_features(
        cursor, std::min(left, pieces_at_once),
        [&](const Piece& piece, const Input&) __attribute__((always_inline)) {
          if (piece.feature->kernels[0] == nullptr) [[unlikely]] {
            status |= unread_lookups;
          } else {
            new (end++) Piece(piece);
          }
        });
    const std::span<const Piece> taken(pieces, end);
    if (request.looks_for_repeats() && request.any_seems_to_repeat(taken))
      return run_one_by_one(plan, request, results);
    status |= pool(plan, taken, results.output);
  }
  return status;
}

// Each task takes some of the copies if there are many, and otherwise some rows of each.
void copy_on_team(const Team& team, std::span<const RowCopy> copies) {
  std::int64_t work = 0;
  for (const RowCopy& copy : copies) work += copy.rows * Call::work_of(copy.bytes);
  const std::int64_t tasks = team.tasks_for(work);
  const std::int64_t count = std::ssize(copies);
  const bool whole = count >= 8 * tasks;
  team.run(tasks, [&](std::int64_t task) {
    const auto cut = [&](std::int64_t all, int end) { return all * (task + end) / tasks; };
    for (std::int64_t i = whole ? cut(count, 0) : 0; i < (whole ? cut(count, 1) : count); ++i) {
      const std::int64_t rows = copies[i].rows;
      whole ? copies[i].run(0, rows) : copies[i].run(cut(rows, 0), cut(rows, 1));
    }
  });
}

// Each task is some pieces in a row: several short features, or part of a long one.
std::int64_t run_on_team(const ForwardPlan& plan, CheckedRequest& request, const Results& results) {
  const Call& call = plan.call();
  Arena& arena = *results.arena;
  request.keep_repeats(arena);
  const auto work_of = [&](const Piece& piece) {
    return (piece.range.lookups() + piece.range.bags()) *
           call.work_of_lookup(plan.tables().weights()[piece.feature->feature.table]);
  };
  std::int64_t work = 0;
  request.for_each_feature([&](const Piece& piece, const Input& input) {
    request.for_stretches(piece, input, [&](const BagRange& range, std::int64_t /*times*/) {
      work += work_of({piece.feature, piece.arrays, range});
    });
  });
  const std::int64_t wanted = call.team.tasks_for(work);
  if (wanted == 1 && !request.shares() && !request.has_kept_repeats())
    return run_serially(plan, request, results);

  List<SettledPiece> pieces(&arena);
  pieces.reserve(wanted + plan.features().size());
  List<RowCopy> copies(&arena);
  struct Task {
    std::size_t first = 0;
    std::size_t count = 0;
    std::int64_t work = 0;
  };
  List<Task> tasks(&arena);
  tasks.reserve(wanted + 1);
  std::int64_t assigned = 0;
  const std::int64_t task_work = divide_up(work, wanted);
  std::atomic<std::int64_t> status = place_all(
      plan, request, results,
      [&](const Piece& whole) { return share(wanted, work_of(whole), work); },
      [&](const SettledPiece& piece) {
        // It goes to the task that its middle falls in.
        const std::int64_t own = work_of(piece);
        if (tasks.empty() || assigned + own / 2 > std::ssize(tasks) * task_work)
          tasks.push_back({.first = pieces.size()});
        ++tasks.back().count;
        tasks.back().work += own;
        assigned += own;
        pieces.push_back(piece);
      },
      [&](const RowCopy& copy) {
        if (copies.empty() || !copies.back().join(copy)) copies.push_back(copy);
      });
  // A bag cannot be cut, and a long one that started late would end long after the others.
  std::partition(tasks.begin(), tasks.end(),
                 [&](const Task& task) { return task.work > task_work * 3 / 2; });

  call.team.run(std::ssize(tasks), [&](std::int64_t task) {
    const std::span<const SettledPiece> own(pieces.data() + tasks[task].first, tasks[task].count);
    if (const std::int64_t result = pool(plan, own); result != kernel_done) status |= result;
  });
  if (!copies.empty()) copy_on_team(call.team, copies);
  return status;
}

bool is_serial(const ForwardPlan& plan, const CheckedRequest& request) {
  return plan.call().team.tasks_for(request.most_work()) == 1;
}

struct Outcome {
  std::int64_t status = unread_lookups;
  std::int64_t unknown = 0;
};

Outcome run_with_arena(const ForwardPlan& plan, CheckedRequest& request, const Results& results) {
  Outcome outcome;
  const std::span<const FeatureInput> given = request.arrays();
  if (plan.tables().have_keys()) outcome.unknown = translate(plan, request, *results.arena);
  outcome.status = is_serial(plan, request) ? run_serially(plan, request, results)
                                            : run_on_team(plan, request, results);
  request.replace_arrays(given);  // an error names what the caller gave
  return outcome;
}

template <std::size_t stack_bytes>
[[gnu::noinline]] Outcome run_on_stack(const ForwardPlan& plan, CheckedRequest& request,
                                       const Results& results) {
  ArenaBuffer<stack_bytes> memory;
  Arena arena(nullptr, memory);
  return run_with_arena(plan, request, {results.output, results.winners, &arena});
}

Rows checked_winners(const ForwardPlan& plan, std::span<std::int32_t> given, const Rows& output) {
  const Rows winners = checked({"winners"}, given);
  if (!plan.signature().winners) {
    fail(ErrorCode::invalid_argument, "winners: must not be given, since the signature has none");
  }
  require_size(winners, output.rows * output.width, "one for each element of the output");
  plan.tables().require_apart_from(winners);
  require_apart(winners, output);
  return winners;
}

}  // namespace

Report run_request(const ForwardPlan& plan, const Request& given, const MutableMatrix& matrix,
                   std::span<std::int32_t> given_winners, Arena* arena) {
  const Rows output = checked({"output"}, matrix, Accepts::floats, max_joined_width);
  if (output.format != plan.signature().output) {
    fail(ErrorCode::invalid_argument, "output.format = %s: must be %s, the signature's",
         name(output.format), name(plan.signature().output));
  }
  CheckedRequest request(
      plan, given, output.rows, [&](const Rows& array) __attribute__((always_inline)) {
        require_apart(output, array);
      });
  require_shape(output, request.output_rows(), request.output_width());
  plan.tables().require_apart_from(output);
  Results results{output, nullptr, arena};
  if (plan.signature().winners || !given_winners.empty()) {
    const Rows rows = checked_winners(plan, given_winners, output);
    const CheckedRequest apart(plan, given, output.rows,
                               [&](const Rows& array) { require_apart(rows, array); });
    results.winners = rows.data;
  }

  Outcome outcome;
  const bool needs_memory = plan.tables().have_keys() || request.chooses();
  if (output.bytes() == 0) {
    // Nothing to write, but the arrays may still be wrong.
  } else if (!needs_memory && is_serial(plan, request)) {
    outcome.status = run_serially(plan, request, results);
  } else if (arena != nullptr) {
    outcome = run_with_arena(plan, request, results);
  } else if (needs_memory) {
    outcome = run_on_stack<64 << 10>(plan, request, results);
  } else {
    outcome = run_on_stack<32 << 10>(plan, request, results);
  }
  return {outcome.status == kernel_done ? 0 : request.conclude(outcome.status).skipped,
          outcome.unknown};
}

MutableMatrix output_shape(const ForwardPlan& plan, const Request& given) {
  const CheckedRequest request(plan, given, 1, [](const Rows&) {});
  return {nullptr, plan.signature().output, request.output_rows(), request.output_width()};
}

void prefetch_request(const ForwardPlan& plan, const Request& given) {
  CheckedRequest request(plan, given, 1, [](const Rows&) {});
  if (!plan.tables().have_overlays()) return;
  ArenaBuffer<32 << 10> memory;
  Arena arena(nullptr, memory);
  translate(plan, request, arena, Purpose::prefetch);
}

void evict_rows(const ForwardPlan& plan, const Request& given) {
  CheckedRequest request(plan, given, 1, [](const Rows&) {});
  Arena arena(nullptr);
  if (plan.tables().have_keys()) translate(plan, request, arena);
  request.for_each_feature([&](const Piece& piece, const Input& input) {
    if (plan.tables().weights()[piece.feature->feature.table].bytes() <= plan.call().host.l2_bytes)
      return;
    request.for_stretches(piece, input, [&](const BagRange& range, std::int64_t /*times*/) {
      evict_rows({piece.feature, piece.arrays, range});
    });
  });
}

}  // namespace bagjit
