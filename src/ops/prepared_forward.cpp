// Forward with a plan that is kept, and the search for its best prefetch.
#include <chrono>
#include <vector>

#include "bagjit/prepared.hpp"
#include "batch/request.hpp"
#include "plan/kept_plan.hpp"

namespace bagjit {
namespace {

constexpr int tuning_rounds = 7;
constexpr double least_gain = 0.02;  // below this, a difference is taken for noise

}  // namespace

struct PreparedForward::State : KeptPlan {
  using KeptPlan::KeptPlan;
};

PreparedForward::PreparedForward(std::span<const Table> tables, std::span<const Feature> features,
                                 const Signature& signature, const Execution& execution)
    : state_(guarded(
          [&] { return std::make_shared<State>(tables, features, signature, execution); })) {}

PreparedForward::PreparedForward(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Report PreparedForward::run(const Request& request, const MutableMatrix& output,
                            const ForwardOptions& options) const {
  return guarded(
      [&] { return run_request(state_->plan, request, output, options.winners, nullptr); });
}

// The candidates take turns, so that a busy machine slows them alike. Each starts with the sample's
// rows of large tables out of the caches, as those of a fresh request are.
PreparedForward PreparedForward::tuned(std::span<const Request> sample) const {
  if (sample.empty()) fail(ErrorCode::invalid_argument, "sample: must have at least one request");
  return guarded([&] {
    const State& own = *state_;
    const Signature& signature = own.plan.signature();
    std::vector<MutableMatrix> outputs;
    std::int64_t values = 0;
    for (const Request& request : sample) {
      const MutableMatrix& shape = outputs.emplace_back(output_shape(own.plan, request));
      require_range({"output"}, "width", shape.width, max_joined_width);
      values = std::max(values, shape.rows * shape.width);
    }
    if (values > max_bytes) throw std::bad_alloc();
    std::vector<std::byte> memory(layout(signature.output).bytes(values));
    for (MutableMatrix& output : outputs) output.data = memory.data();
    std::vector<std::int32_t> winners(signature.winners ? values : 0);
    const auto run_sample = [&](const State& state) {
      for (std::size_t i = 0; i < sample.size(); ++i) {
        const std::int64_t count = signature.winners ? outputs[i].rows * outputs[i].width : 0;
        run_request(state.plan, sample[i], outputs[i], std::span(winners).first(count), nullptr);
      }
    };
    run_sample(own);  // throws if a request is bad

    std::vector<std::shared_ptr<const State>> candidates{state_};
    for (const PrefetchPolicy& policy : own.call.prefetch.alternatives()) {
      candidates.push_back(std::make_shared<State>(own.given_tables, own.given_features, signature,
                                                   own.execution, &policy));
    }
    std::vector<std::array<double, tuning_rounds>> times(candidates.size());
    for (int round = 0; round < tuning_rounds; ++round) {
      for (std::size_t i = 0; i < candidates.size(); ++i) {
        for (const Request& request : sample) evict_rows(own.plan, request);
        const auto start = std::chrono::steady_clock::now();
        run_sample(*candidates[i]);
        times[i][round] =
            std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      }
    }
    for (auto& each : times) std::ranges::sort(each);
    const auto median = [](const auto& sorted) { return sorted[tuning_rounds / 2]; };
    const auto best = std::ranges::min_element(times, {}, median);
    const bool gains = median(*best) < (1 - least_gain) * median(times.front());
    return PreparedForward(candidates[gains ? best - times.begin() : 0]);
  });
}

std::int64_t PreparedForward::output_width() const noexcept { return state_->plan.output_width(); }

}  // namespace bagjit
