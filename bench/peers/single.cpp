// Generating a kernel, one small call, and quantizing a table.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "bagjit/bagjit.hpp"
#include "fbgemm.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

using bagjit::Format;

// The seconds that `call` takes with an empty kernel cache.
double cold_seconds(const Action& call) {
  const auto limit = bagjit::cache_stats().limit;
  Samples samples;
  for (int repeat = 0; repeat < 5; ++repeat) {
    bagjit::set_cache_limit(0);
    bagjit::set_cache_limit(limit);
    const auto misses = bagjit::cache_stats().misses;
    const double seconds = seconds_of(call);
    const auto kernels = bagjit::cache_stats().misses - misses;
    if (kernels == 0) throw std::runtime_error("a cold call generated no kernel");
    samples.push_back(seconds / static_cast<double>(kernels));
  }
  return median(samples);
}

void measure_generation(Session& session, const std::string& suite) {
  const std::vector<std::int32_t> indices{0};
  const bagjit::Lookups lookups{.indices = indices, .bags = bagjit::Bags::fixed(1, 1)};
  Samples forward;
  Samples training;
  for (const std::int64_t width : {4, 32, 100, 128, 256, 1000, 4096}) {
    OwnedMatrix output(Format::fp32, 1, width);
    for (const auto format :
         {Format::fp32, Format::bf16, Format::fp16, Format::int8, Format::int4, Format::int2}) {
      const auto table = session.table.view(format, 1, width);
      forward.push_back(cold_seconds([&] { bagjit::forward(table, lookups, output.view); }));
    }
    for (int rule = 0; rule <= static_cast<int>(bagjit::Rule::ftrl); ++rule) {
      const bagjit::Optimizer optimizer{.rule = static_cast<bagjit::Rule>(rule)};
      Trainee trainee(Format::bf16, 1, width, optimizer.rule);
      training.push_back(cold_seconds([&] {
        bagjit::train_step(trainee.table(), {lookups, output.view}, optimizer);
      }));
    }
  }
  for (const auto& [kind, samples] : {std::pair{"forward", forward}, {"training", training}}) {
    const std::string name = std::string("generating a ") + kind + " kernel, ";
    session.report.add({suite, name + "median shape", 1e6 * median(samples), "us"});
    session.report.add(
        {suite, name + "slowest shape", 1e6 * std::ranges::max(samples), "us", {}, 1000});
  }
}

}  // namespace

void measure_latency(Session& session, const std::string& suite) {
  measure_generation(session, suite);
  for (const std::int64_t length : {1, 20}) {
    const Cell cell{.table_bytes = 256 * kib, .bags = 1, .length = length};
    const Batches batches(cell, {});
    const auto table = session.table.view(cell.format, batches.rows, cell.width);
    OwnedMatrix output(cell.output, 1, cell.width);
    constexpr int calls = 1000;
    const auto lookups = batches.describe(0);
    const auto rival = timed("bagjit", "", [&] {
      for (int call = 0; call < calls; ++call) bagjit::forward(table, lookups, output.view);
    });
    const double seconds = median(interleave({rival}, [] {}, {}).front());
    session.report.add({suite,
                        "a warm call, one bag of " + std::to_string(length) + ", bf16 w128",
                        1e9 * seconds / calls,
                        "ns",
                        {},
                        200});
  }
}

void compare_quantize(Session& session, const std::string& suite) {
  for (const auto format : {Format::int8, Format::int4, Format::int2}) {
    for (const std::int64_t width : {32, 128}) {
      const auto input = session.table.view(Format::fp32, 16 * mib / width, width);
      OwnedMatrix ours(format, input.rows, width);
      OwnedMatrix theirs(format, input.rows, width);
      const auto samples = interleave(
          {timed("bagjit", "", [&] { bagjit::quantize(input, ours.view, {.threads = 1}); }),
           timed("fbgemm", "", [&] { fbgemm::quantize(input, theirs.view); })},
          [] {}, Budget{.min_rounds = 7}.times(session.effort));
      const auto name = std::string(bagjit::name(format)) + " w" + std::to_string(width);
      if (std::memcmp(ours.view.data, theirs.view.data, ours.memory.bytes()) != 0) {
        throw std::runtime_error(name + ": the quantized bytes differ from FBGEMM's");
      }
      session.report.add(
          {suite, name + " against PyTorch's kernel", ratio(samples[1], samples[0]), "x", 1});
    }
  }
}

}  // namespace bench::peers
