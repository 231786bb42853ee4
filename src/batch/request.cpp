#include "batch/request.hpp"

#include <algorithm>
#include <atomic>

#include "batch/translation.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t pieces_at_once = 128;

// No kernel reads the lookups of a table without columns, so a scan must check them.
constexpr std::int64_t unread = kernel_skipped;

// Cuts each feature into at most cut(its whole piece) parts, and calls take(settled piece) on each.
// Returns `unread` if it left one out.
template <class Cut, class Take>
std::int64_t settle_all(const ForwardPlan& plan, const CheckedRequest& request, Cut cut,
                        Take take) {
  std::int64_t status = kernel_done;
  std::int64_t start = 0;
  request.for_each_feature([&](const Piece& whole, const Input& input) {
    const std::int64_t width = plan.width_of(*whole.feature);
    const std::int64_t stride = request.varies() ? width : request.output_width();
    if (width == 0) {
      status = unread;
      return;
    }
    input.split(whole.range, cut(whole), [&](const BagRange& range) {
      take(settle(plan, {whole.feature, whole.arrays, range},
                  start + (range.first - whole.range.first) * stride, stride,
                  request.weights_of(whole)));
    });
    start += request.varies() ? whole.range.bags() * width : width;
  });
  return status;
}

// For features that cannot share a call.
[[gnu::noinline]] std::int64_t run_one_by_one(const ForwardPlan& plan,
                                              const CheckedRequest& request, const Rows& output,
                                              void* winners) {
  constexpr std::size_t room = pieces_at_once / 2;
  ArenaBuffer<room * sizeof(SettledPiece)> memory;
  auto* const pieces = reinterpret_cast<SettledPiece*>(memory.data());
  std::size_t count = 0;
  std::int64_t pooled = kernel_done;
  const auto flush = [&] {
    pooled |= pool(plan, {pieces, std::exchange(count, 0)}, output, winners);
  };
  const std::int64_t status = settle_all(
      plan, request, [](const Piece&) { return 1; },
      [&](const SettledPiece& piece) {
        new (&pieces[count++]) SettledPiece(piece);
        if (count == room) flush();
      });
  flush();
  return status | pooled;
}

[[gnu::noinline]] std::int64_t run_serially(const ForwardPlan& plan, const CheckedRequest& request,
                                            const Rows& output, void* winners) {
  if (winners != nullptr || request.varies() || plan.signature().weights_by_position)
    return run_one_by_one(plan, request, output, winners);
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
            status |= unread;
          } else {
            new (end++) Piece(piece);
          }
        });
    status |= pool(plan, std::span<const Piece>(pieces, end), output);
  }
  return status;
}

// Each task is some pieces in a row: several short features, or part of a long one.
std::int64_t run_on_team(const ForwardPlan& plan, const CheckedRequest& request, const Rows& output,
                         void* winners, Arena& arena) {
  const Call& call = plan.call();
  const auto work_of = [&](const Piece& piece) {
    return (piece.range.lookups() + piece.range.bags()) *
           call.work_of_lookup(plan.tables().weights()[piece.feature->feature.table]);
  };
  std::int64_t work = 0;
  request.for_each_feature([&](const Piece& piece, const Input&) { work += work_of(piece); });
  const std::int64_t wanted = call.team.tasks_for(work);
  if (wanted == 1) return run_serially(plan, request, output, winners);

  List<SettledPiece> pieces(&arena);
  pieces.reserve(wanted + plan.features().size());
  struct Task {
    std::size_t first = 0;
    std::size_t count = 0;
    std::int64_t work = 0;
  };
  List<Task> tasks(&arena);
  tasks.reserve(wanted + 1);
  std::int64_t assigned = 0;
  const std::int64_t task_work = divide_up(work, wanted);
  std::atomic<std::int64_t> status = settle_all(
      plan, request, [&](const Piece& whole) { return share(wanted, work_of(whole), work); },
      [&](const SettledPiece& piece) {
        // It goes to the task that its middle falls in.
        const std::int64_t own = work_of(piece);
        if (tasks.empty() || assigned + own / 2 > std::ssize(tasks) * task_work)
          tasks.push_back({.first = pieces.size()});
        ++tasks.back().count;
        tasks.back().work += own;
        assigned += own;
        pieces.push_back(piece);
      });
  // A bag cannot be cut, and a long one that started late would end long after the others.
  std::partition(tasks.begin(), tasks.end(),
                 [&](const Task& task) { return task.work > task_work * 3 / 2; });

  call.team.run(std::ssize(tasks), [&](std::int64_t task) {
    const std::span<const SettledPiece> own(pieces.data() + tasks[task].first, tasks[task].count);
    if (const std::int64_t result = pool(plan, own, output, winners); result != kernel_done)
      status |= result;
  });
  return status;
}

[[gnu::noinline]] std::int64_t run_on_team(const ForwardPlan& plan, const CheckedRequest& request,
                                           const Rows& output, void* winners) {
  ArenaBuffer<32 << 10> memory;
  Arena arena(nullptr, memory);
  return run_on_team(plan, request, output, winners, arena);
}

[[gnu::noinline]] std::int64_t run_translated(const ForwardPlan& plan, CheckedRequest& request,
                                              const Rows& output, void* winners, Arena* arena) {
  ArenaBuffer<64 << 10> memory;
  Arena own(nullptr, memory);
  if (arena == nullptr) arena = &own;
  const std::span<const FeatureInput> given = request.arrays();
  translate(plan, request, *arena);
  const std::int64_t status = plan.call().team.tasks_for(request.most_work()) == 1
                                  ? run_serially(plan, request, output, winners)
                                  : run_on_team(plan, request, output, winners, *arena);
  request.replace_arrays(given);  // an error names what the caller gave
  return status;
}

// The kernels that copy rows take no other bags.
[[gnu::noinline]] void require_bags_of_one(std::span<const FeatureInput> inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Bags& bags = inputs[i].bags;
    if (bags.form == Bags::Form::fixed && bags.length == 1) continue;
    fail(ErrorCode::invalid_argument,
         "by_feature[%zu].bags: must be fixed with a length of 1, since it has no pooling", i);
  }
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
      plan, given, [&](const Rows& array) __attribute__((always_inline)) {
        require_apart(output, array);
      });
  if (given.by_feature.size() > 1 && plan.unpooled()) require_bags_of_one(given.by_feature);
  require_shape(output, request.output_rows(), request.output_width());
  plan.tables().require_apart_from(output);
  void* winners = nullptr;
  if (plan.signature().winners || !given_winners.empty()) {
    const Rows rows = checked_winners(plan, given_winners, output);
    const CheckedRequest apart(plan, given, [&](const Rows& array) { require_apart(rows, array); });
    winners = rows.data;
  }

  std::int64_t status = unread;
  if (output.bytes() == 0) {
    // Nothing to write, but the arrays may still be wrong.
  } else if (plan.tables().have_keys()) [[unlikely]] {
    status = run_translated(plan, request, output, winners, arena);
  } else if (plan.call().team.tasks_for(request.most_work()) == 1) {
    status = run_serially(plan, request, output, winners);
  } else if (arena != nullptr) {
    status = run_on_team(plan, request, output, winners, *arena);
  } else {
    status = run_on_team(plan, request, output, winners);
  }
  return status == kernel_done ? Report{} : request.conclude(status);
}

MutableMatrix output_shape(const ForwardPlan& plan, const Request& given) {
  const CheckedRequest request(plan, given, [](const Rows&) {});
  return {nullptr, plan.signature().output, request.output_rows(), request.output_width()};
}

void evict_rows(const ForwardPlan& plan, const Request& given) {
  CheckedRequest request(plan, given, [](const Rows&) {});
  Arena arena(nullptr);
  if (plan.tables().have_keys()) translate(plan, request, arena);
  request.for_each_feature([&](const Piece& piece, const Input&) {
    if (plan.tables().weights()[piece.feature->feature.table].bytes() > plan.call().host.l2_bytes)
      evict_rows(piece);
  });
}

}  // namespace bagjit
