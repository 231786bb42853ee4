#include "batch/request.hpp"

#include <atomic>

#include "batch/input.hpp"
#include "batch/pipeline.hpp"

namespace bagjit {
namespace {

constexpr std::int64_t pieces_at_once = 128;

[[noreturn]] void refuse_type(Name name, IndexType given, const char* field, IndexType wanted) {
  fail(ErrorCode::invalid_argument, "%s.type = int%d: must be int%d, the signature's %s",
       name.text().data(), 8 << size_shift(integer(given)), 8 << size_shift(integer(wanted)),
       field);
}

[[noreturn]] void refuse_weights(Name name, const Vector& given, const Signature& signature) {
  if (!signature.sample_weights) {
    fail(ErrorCode::invalid_argument, "%s: must not be given, since the signature has none",
         name.text().data());
  }
  if (given.data == nullptr) {
    fail(ErrorCode::invalid_argument, "%s: must be given, since the signature has them",
         name.text().data());
  }
  fail(ErrorCode::invalid_argument, "%s.format = %s: must be %s, the signature's",
       name.text().data(), bagjit::name(given.format), bagjit::name(*signature.sample_weights));
}

[[gnu::always_inline]] inline void check_types(const Name& owner, const Indices& indices,
                                               const Bags& bags, const Vector& weights,
                                               const Signature& signature, bool needs_weights) {
  if (indices.type != signature.index_type && indices.size != 0)
    refuse_type(owner.field(".indices"), indices.type, "index_type", signature.index_type);
  const IndexType bags_type = signature.bags_type.value_or(signature.index_type);
  if (bags.form != Bags::Form::fixed && bags.values.type != bags_type && bags.values.size != 0) {
    refuse_type(owner.field(bags.form == Bags::Form::lengths ? ".lengths" : ".offsets"),
                bags.values.type, "bags_type", bags_type);
  }
  const bool fits =
      weights.data != nullptr ? signature.sample_weights == weights.format : !needs_weights;
  if (!fits && indices.size != 0)
    refuse_weights(owner.field(".sample_weights"), weights, signature);
}

// A request whose arrays have passed every check that does not read them.
class CheckedRequest {
 public:
  // Calls visit(Rows) on each of its arrays.
  template <class Visit>
  [[gnu::always_inline]] CheckedRequest(const ForwardPlan& plan, const Request& request,
                                        Visit visit)
      : plan_(plan), request_(request), arrays_(request.by_feature) {
    if (!arrays_.empty()) require_one_layout(request, plan.features().size());
    if (arrays_.size() <= 1) {
      const auto take = [&](const auto& given) {
        const Pooling pooling = plan.features()[0].feature.pooling;
        lone_ = {given.indices, bags_of(given.indices, given.bags, pooling), given.sample_weights};
      };
      arrays_.empty() ? take(request) : take(arrays_[0]);
      arrays_ = {&lone_, 1};
    }
    for (std::int64_t i = 0; const FeatureInput& arrays : arrays_) {
      check_arrays(owner(i), arrays.indices, arrays.bags, arrays.sample_weights, visit);
      check_types(owner(i), arrays.indices, arrays.bags, arrays.sample_weights, plan.signature(),
                  arrays_.size() == 1 ? plan.weighted() : plan.features()[i].feature.weighted);
      if (i != 0) require_same_batch(i, count_of(arrays.bags), batch_);
      batch_ = count_of(arrays.bags);
      lookups_ += arrays.indices.size;
      ++i;
    }
    if (arrays_.size() != plan.features().size())
      batch_ = batch_of({""}, batch_, std::ssize(plan.features()));
  }
  CheckedRequest(const CheckedRequest&) = delete;

  [[nodiscard]] std::int64_t batch() const { return batch_; }
  [[nodiscard]] std::int64_t most_work() const {
    return (lookups_ + batch_ * std::ssize(plan_.features())) * plan_.most_work();
  }

  // Calls visit(piece, its input) for the next `count` features. `cursor` starts empty.
  struct Cursor {
    const FeaturePlan* feature = nullptr;
    BagRange range;
  };
  template <class Visit>
  [[gnu::always_inline]] void for_features(Cursor& cursor, std::int64_t count, Visit visit) const {
    const FeaturePlan* const features = plan_.features().data();
    const FeaturePlan* feature = cursor.feature != nullptr ? cursor.feature : features;
    cursor.feature = feature + count;
    if (arrays_.size() == 1) {
      const FeatureInput* const arrays = arrays_.data();
      const Input input(owner(0), arrays->indices, arrays->bags);
      cursor.range = input.for_ranges(
          cursor.range, count, batch_, [&](const BagRange& range) __attribute__((always_inline)) {
            visit(Piece{feature++, arrays, range}, input);
          });
      return;
    }
    for (; feature != cursor.feature; ++feature) {
      const FeatureInput& arrays = arrays_[feature - features];
      const Input input(owner(feature - features), arrays.indices, arrays.bags);
      visit(Piece{feature, &arrays, input.range(0, batch_, 0)}, input);
    }
  }

  template <class Visit>
  void for_each_feature(Visit visit) const {
    Cursor cursor;
    for_features(cursor, std::ssize(plan_.features()), visit);
  }

  // From the statuses of the kernels that ran, or'ed together. Throws at the first fault.
  [[nodiscard, gnu::noinline]] Report conclude(std::int64_t status) const {
    Report report;
    for_each_feature([&](const Piece& piece, const Input& input) {
      if (piece.range.first == 0) input.scan_bags();
      report.skipped +=
          input.scan_indices(piece.range, piece.feature->feature, plan_.tables().shapes(),
                             plan_.signature().skip_bad_indices);
    });
    if ((status & kernel_stopped) != 0) fail_for_changing_input();
    return report;
  }

 private:
  [[nodiscard]] Name owner(std::int64_t arrays) const {
    return request_.by_feature.empty() ? Name{""} : Name{"by_feature", arrays};
  }

  const ForwardPlan& plan_;
  const Request& request_;
  FeatureInput lone_;
  std::span<const FeatureInput> arrays_;  // one for all features, or one for each
  std::int64_t batch_ = 0;
  std::int64_t lookups_ = 0;
};

// No kernel reads the lookups of a table without columns, so a scan must check them.
constexpr std::int64_t unread = kernel_skipped;

[[gnu::noinline]] std::int64_t run_serially(const ForwardPlan& plan, const CheckedRequest& request,
                                            const Rows& output, void* winners) {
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
    status |= pool(plan, std::span<const Piece>(pieces, end), output, winners);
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
  List<std::size_t> task_starts(&arena);
  task_starts.reserve(wanted + 2);
  task_starts.push_back(0);
  std::atomic<std::int64_t> status = kernel_done;
  std::int64_t assigned = 0;
  const std::int64_t task_work = divide_up(work, wanted);
  request.for_each_feature([&](const Piece& whole, const Input& input) {
    if (whole.feature->kernels[0] == nullptr) {
      status = unread;
      return;
    }
    input.split(whole.range, share(wanted, work_of(whole), work), [&](const BagRange& range) {
      const Piece piece{whole.feature, whole.arrays, range};
      // It goes to the task that its middle falls in.
      if (!pieces.empty() && assigned + work_of(piece) / 2 > std::ssize(task_starts) * task_work)
        task_starts.push_back(pieces.size());
      assigned += work_of(piece);
      pieces.push_back(settle(plan, piece, range.first - whole.range.first));
    });
  });
  task_starts.push_back(pieces.size());

  call.team.run(std::ssize(task_starts) - 1, [&](std::int64_t task) {
    const std::span<const SettledPiece> own(pieces.data() + task_starts[task],
                                            pieces.data() + task_starts[task + 1]);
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

void require_signature(const Name& owner, const FeatureInput& input, const Signature& signature,
                       bool needs_weights) {
  check_types(owner, input.indices, input.bags, input.sample_weights, signature, needs_weights);
}

Report run_request(const ForwardPlan& plan, const Request& given, const MutableMatrix& matrix,
                   std::span<std::int32_t> given_winners, Arena* arena) {
  const Rows output = checked({"output"}, matrix, Accepts::floats, max_joined_width);
  if (output.format != plan.signature().output) {
    fail(ErrorCode::invalid_argument, "output.format = %s: must be %s, the signature's",
         name(output.format), name(plan.signature().output));
  }
  const CheckedRequest request(
      plan, given, [&](const Rows& array) __attribute__((always_inline)) {
        require_apart(output, array);
      });
  require_shape(output, request.batch(), plan.output_width());
  plan.tables().require_apart_from(output);
  void* winners = nullptr;
  if (plan.signature().winners || !given_winners.empty()) {
    const Rows rows = checked_winners(plan, given_winners, output);
    const CheckedRequest apart(plan, given, [&](const Rows& array) { require_apart(rows, array); });
    winners = rows.data;
  }

  std::int64_t status = unread;
  if (request.batch() == 0) {
    // Nothing to write, but a lone offset may still be wrong.
  } else if (plan.call().team.tasks_for(request.most_work()) == 1) {
    status = run_serially(plan, request, output, winners);
  } else if (arena != nullptr) {
    status = run_on_team(plan, request, output, winners, *arena);
  } else {
    status = run_on_team(plan, request, output, winners);
  }
  return status == kernel_done ? Report{} : request.conclude(status);
}

std::int64_t samples_of(const ForwardPlan& plan, const Request& request) {
  return CheckedRequest(plan, request, [](const Rows&) {}).batch();
}

void evict_rows(const ForwardPlan& plan, const Request& given) {
  const CheckedRequest request(plan, given, [](const Rows&) {});
  request.for_each_feature([&](const Piece& piece, const Input&) {
    if (plan.tables().weights()[piece.feature->feature.table].bytes() > plan.call().host.l2_bytes)
      evict_rows(piece);
  });
}

}  // namespace bagjit
