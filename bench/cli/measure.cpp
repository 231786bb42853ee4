#include "measure.hpp"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "bagjit/runtime.hpp"
#include "job.hpp"
#include "result_bits.hpp"

namespace bagjit::cli {
namespace {

std::unique_ptr<Job> make_job(const Source& source) {
  switch (source.settings().command) {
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

  [[nodiscard]] double time_call(const Execution& how) const {
    job->redraw();
    const auto start = std::chrono::steady_clock::now();
    job->run(how);
    return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start)
        .count();
  }

  [[nodiscard]] double per_lookup(double nanoseconds) const {
    return nanoseconds / static_cast<double>(std::max<std::int64_t>(job->lookups(), 1));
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

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

void check_against_portable(Settings settings, const safetensors::Contents& result) {
  settings.isa = Isa::portable;
  settings.threads = 1;
  const Bench reference(settings);
  if (const auto difference =
          find_difference(result, reference.job->compute(reference.execution))) {
    throw std::runtime_error("the result differs from the portable kernels': " + *difference);
  }
}

struct Candidate {
  std::string name;
  std::optional<Prefetch> prefetch;
  std::vector<double> times{};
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

  std::vector<double> times(settings.repeats);
  for (double& time : times) time = bench.time_call(bench.execution);
  const double nanoseconds = median(times);
  record.insert(record.end(), {{"ns_per_lookup", bench.per_lookup(nanoseconds)},
                               {"us_per_call", nanoseconds / 1000},
                               {"checksum", hash}});
  if (settings.check) record.emplace_back("check", "passed");
  return record;
}

Tuning tune(const Settings& settings) {
  const Bench bench(settings);
  std::vector<Candidate> candidates = prefetch_candidates();
  // Interleaved, so that drift touches all alike. Round 0 generates the kernels and is not counted.
  Progress progress(settings.repeats + 1);
  for (int round = 0; round <= settings.repeats; ++round) {
    for (Candidate& candidate : candidates) {
      Execution execution = bench.execution;
      execution.prefetch = candidate.prefetch;
      const double time = bench.time_call(execution);
      if (round > 0) candidate.times.push_back(bench.per_lookup(time));
    }
    progress.advance();
  }

  Tuning tuning{.workload = bench.describe()};
  const double default_time = median(candidates.front().times);
  for (const Candidate& candidate : candidates) {
    const double time = median(candidate.times);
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
