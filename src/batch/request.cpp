#include "batch/request.hpp"

#include <emmintrin.h>

#include <atomic>

#include "batch/input.hpp"
#include "batch/pipeline.hpp"

namespace bagjit {
namespace {

// Up to this batch, one call of a general kernel beats several calls of special ones.
constexpr std::int64_t most_samples_on_one_kernel = 3;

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
      : plan_(plan), request_(request) {
    const std::span<const FeaturePlan> features = plan.features();
    const auto check = [&](const Name& owner, const auto& arrays, bool weighted)
        __attribute__((always_inline)) {
      const Bags bags = bags_in(arrays);
      check_arrays(owner, arrays.indices, bags, arrays.sample_weights, visit);
      check_types(owner, arrays.indices, bags, arrays.sample_weights, plan.signature(), weighted);
      lookups_ += arrays.indices.size;
      return count_of(bags);
    };
    if (request.by_feature.empty()) {
      batch_ = batch_of({""}, check({""}, request, plan.weighted()), std::ssize(features));
      return;
    }
    require_one_layout();
    for (std::int64_t i = 0; i < std::ssize(features); ++i) {
      const std::int64_t bags =
          check({"by_feature", i}, request.by_feature[i], features[i].feature.weighted);
      if (i != 0 && bags != batch_) {
        fail(ErrorCode::invalid_argument,
             "by_feature[%ld] has %ld bags: must have %ld, as by_feature[0] has", i, bags, batch_);
      }
      batch_ = bags;
    }
  }

  [[nodiscard]] bool flat() const { return request_.by_feature.empty(); }
  [[nodiscard]] std::int64_t batch() const { return batch_; }
  [[nodiscard]] std::int64_t most_work() const {
    return (lookups_ + batch_ * std::ssize(plan_.features())) * plan_.most_work();
  }

  // Calls visit(feature, input, its bags, sample weights) for each feature in turn.
  template <class Visit>
  [[gnu::always_inline]] void for_each_feature(Visit visit) const {
    if (request_.by_feature.empty()) {
      const Input input({""}, request_.indices, bags_in(request_));
      BagRange range;
      for (const FeaturePlan& feature : plan_.features()) {
        range = input.range(range.last, range.last + batch_, range.limit);
        visit(feature, input, range, request_.sample_weights.data);
      }
      return;
    }
    for (std::int64_t i = 0; const FeaturePlan& feature : plan_.features()) {
      const FeatureInput& own = request_.by_feature[i];
      const Input input({"by_feature", i++}, own.indices, bags_in(own));
      visit(feature, input, input.range(0, batch_, 0), own.sample_weights.data);
    }
  }

  // From the statuses of the kernels that ran, or'ed together. Throws at the first fault.
  [[nodiscard, gnu::noinline]] Report conclude(std::int64_t status) const {
    Report report;
    for_each_feature([&](const FeaturePlan& feature, const Input& input, const BagRange& range,
                         const void* /*weights*/) {
      if (range.first == 0) input.scan_bags();
      report.skipped += input.scan_indices(range, feature.feature, plan_.tables().shapes(),
                                           plan_.signature().skip_bad_indices);
    });
    if ((status & kernel_stopped) != 0) fail_for_changing_input();
    return report;
  }

 private:
  [[nodiscard]] Bags bags_in(const auto& arrays) const {
    return bags_of(arrays.indices, arrays.bags, plan_.unpooled() ? Pooling::none : Pooling::sum);
  }

  void require_one_layout() const {
    if (request_.by_feature.size() != plan_.features().size()) {
      fail(ErrorCode::invalid_argument, "by_feature.size = %zu: must be %zu, one for each feature",
           request_.by_feature.size(), plan_.features().size());
    }
    if (request_.indices.size != 0 || request_.bags.values.size != 0 || request_.bags.count != 0 ||
        request_.sample_weights.size != 0) {
      fail(ErrorCode::invalid_argument,
           "by_feature: each has its own indices, bags and sample_weights, so the request's must "
           "not be set");
    }
  }

  const ForwardPlan& plan_;
  const Request& request_;
  std::int64_t batch_ = 0;
  std::int64_t lookups_ = 0;
};

// Chooses the kernel for each range of bags.
class Chooser {
 public:
  // `joins` says that it will see whole features of one flat layout, in order.
  Chooser(const ForwardPlan& plan, bool joins) : plan_(plan), joins_(joins) {}

  // `sample` is the output row of the range's first bag.
  [[gnu::always_inline]] Piece piece(const FeaturePlan& feature, const Input& input,
                                     const BagRange& range, std::int64_t sample,
                                     const void* weights) {
    const std::int64_t length = input.common_length(range);
    const BagShape shape = shape_of(input, range, length);
    const bool up_front = range.lookups() <= feature.prefetch.most_up_front;
    const bool prefetches = !up_front && feature.prefetch.ahead.distance != 0;
    const Kernel* kernel = plan_.kernel(feature, shape, prefetches);
    // A kernel's own prefetch would look for the next feature's rows in this one's table.
    const bool continues = joins_ && kernel == kernel_ && !prefetches &&
                           (shape != BagShape::fixed || length == length_);
    kernel_ = kernel;
    length_ = length;
    return {&feature,
            kernel,
            up_front,
            continues,
            sample,
            range,
            length,
            input.bags().values.data,
            input.indices().data,
            weights};
  }

  void skip_feature() { kernel_ = nullptr; }

 private:
  [[gnu::always_inline]] BagShape shape_of(const Input& input, const BagRange& range,
                                           std::int64_t length) {
    const Bags::Form form = input.bags().form;
    saw_other_lengths_ |= length != 1;
    const bool general = length < 0 || (saw_other_lengths_ && joins_ && form != Bags::Form::fixed &&
                                        range.bags() <= most_samples_on_one_kernel);
    if (general) return form == Bags::Form::lengths ? BagShape::lengths : BagShape::offsets;
    return length == 1 ? BagShape::single : BagShape::fixed;
  }

  const ForwardPlan& plan_;
  bool joins_;
  bool saw_other_lengths_ = false;
  const Kernel* kernel_ = nullptr;  // of the piece before
  std::int64_t length_ = 0;
};

// No kernel reads the lookups of a table without columns, so a scan must check them.
constexpr std::int64_t unread = kernel_skipped;

[[gnu::noinline]] std::int64_t run_serially(const ForwardPlan& plan, const CheckedRequest& request,
                                            const Rows& output, void* winners) {
  Pipeline::Room room;
  Pipeline pipeline(plan, output, winners, room);
  Chooser chooser(plan, request.flat() && winners == nullptr);
  std::int64_t status = kernel_done;
  request.for_each_feature([&](const FeaturePlan& feature, const Input& input,
                               const BagRange& range, const void* weights)
                               __attribute__((always_inline)) {
                                 if (feature.kernels == nullptr) [[unlikely]] {
                                   status = unread;
                                   chooser.skip_feature();
                                 } else {
                                   pipeline.add(chooser.piece(feature, input, range, 0, weights));
                                 }
                               });
  return status | pipeline.finish();
}

// Each task is some pieces in a row: several short features, or part of a long one.
std::int64_t run_on_team(const ForwardPlan& plan, const CheckedRequest& request, const Rows& output,
                         void* winners, Arena& arena) {
  const Call& call = plan.call();
  const auto work_of = [&](const FeaturePlan& feature, const BagRange& range) {
    return (range.lookups() + range.bags()) *
           call.work_of_lookup(plan.tables().weights()[feature.feature.table]);
  };
  std::int64_t work = 0;
  request.for_each_feature([&](const FeaturePlan& feature, const Input&, const BagRange& range,
                               const void*) { work += work_of(feature, range); });
  const std::int64_t wanted = call.team.tasks_for(work);
  if (wanted == 1) return run_serially(plan, request, output, winners);

  List<Piece> pieces(&arena);
  pieces.reserve(wanted + plan.features().size());
  List<std::int64_t> task_ends(&arena);
  task_ends.reserve(wanted + 1);
  std::atomic<std::int64_t> status = kernel_done;
  Chooser chooser(plan, false);
  std::int64_t assigned = 0;
  const std::int64_t task_work = divide_up(work, wanted);
  request.for_each_feature([&](const FeaturePlan& feature, const Input& input,
                               const BagRange& whole, const void* weights) {
    if (feature.kernels == nullptr) {
      status = unread;
      return;
    }
    input.split(whole, share(wanted, work_of(feature, whole), work), [&](const BagRange& range) {
      // A piece goes to the task that its middle falls in.
      const std::int64_t own = work_of(feature, range);
      if (!pieces.empty() && assigned + own / 2 > (std::ssize(task_ends) + 1) * task_work)
        task_ends.push_back(std::ssize(pieces));
      assigned += own;
      pieces.push_back(chooser.piece(feature, input, range, range.first - whole.first, weights));
    });
  });
  task_ends.push_back(std::ssize(pieces));

  call.team.run(std::ssize(task_ends), [&](std::int64_t task) {
    Pipeline::Room room;
    Pipeline pipeline(plan, output, winners, room);
    for (std::int64_t i = task == 0 ? 0 : task_ends[task - 1]; i < task_ends[task]; ++i)
      pipeline.add(pieces[i]);
    if (const std::int64_t result = pipeline.finish(); result != kernel_done) status |= result;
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
  request.for_each_feature(
      [&](const FeaturePlan& feature, const Input& input, const BagRange& range, const void*) {
        if (feature.row_bytes == 0 ||
            plan.tables().weights()[feature.feature.table].bytes() <= plan.call().host.l2_bytes)
          return;
        Piece piece{};
        piece.feature = &feature;
        piece.range = range;
        piece.indices = input.indices().data;
        for_each_line<true>(piece, plan.signature().index_type,
                            [](const void* line) { _mm_clflush(line); });
      });
  _mm_mfence();
}

}  // namespace bagjit
