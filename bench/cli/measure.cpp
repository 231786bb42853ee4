#include "measure.hpp"

#include <algorithm>
#include <stdexcept>

#include "bagjit/runtime.hpp"
#include "job.hpp"
#include "result_bits.hpp"
#include "timing.hpp"

namespace bagjit::cli {
namespace {

std::unique_ptr<Job> make_job(const Source& source) {
  switch (source.settings().command) {
    case Command::request:
      return make_request(source);
    case Command::model:
      return make_model(source);
    case Command::backward:
      return make_backward(source);
    case Command::train:
      return make_train(source);
    case Command::quantize:
      return make_quantize(source);
    case Command::norm:
      return make_norm(source);
    case Command::input_block:
      return make_input_block(source);
    case Command::forward:
    case Command::tune:
      break;
  }
  return make_forward(source);
}

Isa choose_isa(const Settings& settings) {
  const Isa isa = settings.isa.value_or(default_isa());
  if (!supports(isa)) {
    throw std::runtime_error(std::string("--isa ") + name(isa) +
                             ": this CPU lacks it, or BAGJIT_ISA rules it out");
  }
  return isa;
}

// A job and all that it points to.
struct Bench {
  explicit Bench(const Settings& settings)
      : execution{.threads = settings.threads,
                  .workspace = &workspace,
                  .isa = choose_isa(settings)},
        source(settings, execution),
        job(make_job(source)) {}

  [[nodiscard]] bench::Samples time_calls(const Execution& how, int count) const {
    return bench::time_each([&] { job->run(how); }, [&] { job->redraw(); }, count);
  }

  [[nodiscard]] double per_lookup(double seconds) const {
    return 1e9 * seconds / static_cast<double>(std::max<std::int64_t>(job->lookups(), 1));
  }

  // Names the kernels that have run, which need not be those asked for.
  [[nodiscard]] Record describe() const {
    const Settings& settings = source.settings();
    const bool portable = job->has_fp64() || cache_stats().fallbacks > 0;
    Record record = job->describe();
    record.insert(record.begin(), {{"command", name_in(command_names, settings.command)},
                                   {"version", version()},
                                   {"cpu", cpu_name()}});
    record.insert(record.end(), {{"repeats", settings.repeats},
                                 {"isa", name(portable ? Isa::portable : choose_isa(settings))},
                                 {"threads", settings.threads}});
    return record;
  }

  Workspace workspace;
  Execution execution;
  Source source;
  std::unique_ptr<Job> job;
};

void check_against_portable(Settings settings, const safetensors::Contents& result) {
  settings.isa = Isa::portable;
  settings.threads = 1;
  settings.check = false;
  const Bench reference(settings);
  if (const auto difference =
          find_difference(result, reference.job->compute(reference.execution))) {
    throw std::runtime_error("the result differs from the portable kernels': " + *difference);
  }
}

struct Candidate {
  std::string name;
  std::optional<Prefetch> prefetch;
  bench::Samples seconds{};
};

// The library's own choice comes first.
std::vector<Candidate> prefetch_candidates() {
  std::vector<Candidate> candidates{{"default", std::nullopt}, {"off", Prefetch{.distance = 0}}};
  for (const CacheLevel level : {CacheLevel::l1, CacheLevel::l2}) {
    for (int distance = 2; distance <= 256; distance *= 2) {
      candidates.push_back({(level == CacheLevel::l1 ? "l1:" : "l2:") + std::to_string(distance),
                            Prefetch{.distance = distance, .level = level}});
    }
  }
  return candidates;
}

}  // namespace

Record measure(const Settings& settings) {
  const Bench bench(settings);
  safetensors::Contents result = bench.job->compute(bench.execution);
  if (settings.check) check_against_portable(settings, result);
  const std::string hash = checksum(result);
  Record record = bench.describe();
  if (!settings.output.empty()) {
    bench.job->add_companions(result);
    safetensors::save(settings.output, result);
  }

  const auto latency = bench::latency_of(bench.time_calls(bench.execution, settings.repeats));
  record.insert(record.end(), {{"ns_per_lookup", bench.per_lookup(latency.p50)},
                               {"us_per_call", 1e6 * latency.p50}});
  if (settings.command == Command::request || settings.command == Command::model) {
    record.insert(record.end(), {{"p50_us", 1e6 * latency.p50}, {"p99_us", 1e6 * latency.p99}});
  }
  const Record timed = bench.job->describe_timed_calls();
  record.insert(record.end(), timed.begin(), timed.end());
  record.emplace_back("checksum", hash);
  if (settings.check) record.emplace_back("check", "passed");
  return record;
}

PrefetchTrial tune(const Settings& settings) {
  const Bench bench(settings);
  std::vector<Candidate> candidates = prefetch_candidates();
  const auto time_call = [&](const Candidate& candidate) {
    Execution execution = bench.execution;
    execution.prefetch = candidate.prefetch;
    return bench.time_calls(execution, 1).front();
  };
  for (const Candidate& candidate : candidates) time_call(candidate);  // generates the kernels
  Progress progress(settings.repeats);
  std::size_t calls = 0;
  bench::take_turns(candidates.size(), {.min_rounds = settings.repeats, .max_rounds = 0},
                    [&](std::size_t i) {
                      candidates[i].seconds.push_back(time_call(candidates[i]));
                      if (++calls % candidates.size() == 0) progress.advance();
                    });

  PrefetchTrial tuning{.workload = bench.describe()};
  const double default_time = bench.per_lookup(bench::smooth_median(candidates.front().seconds));
  for (const Candidate& candidate : candidates) {
    const double time = bench.per_lookup(bench::smooth_median(candidate.seconds));
    tuning.candidates.push_back(
        {{"prefetch", candidate.name}, {"ns_per_lookup", time}, {"speedup", default_time / time}});
    if (candidate.prefetch && (tuning.best.empty() || time < tuning.best_ns_per_lookup)) {
      tuning.best = candidate.name;
      tuning.best_ns_per_lookup = time;
    }
  }
  return tuning;
}

}  // namespace bagjit::cli
