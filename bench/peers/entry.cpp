#include "entry.hpp"

#include <CLI/CLI.hpp>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "fbgemm.hpp"
#include "suites.hpp"

namespace bench::peers {
namespace {

using Suite = void (*)(Session&, const std::string&);

const std::map<std::string, Suite> suites{
    {"basic", compare_cells},       {"grid", compare_cells},
    {"confirm", compare_cells},     {"scalar", compare_cells},
    {"scaling", measure_scaling},   {"latency", measure_latency},
    {"quantize", compare_quantize}, {"backward", measure_backward},
    {"adagrad", compare_adagrad},   {"parallel", measure_parallelism},
    {"requests", compare_requests}, {"ragged", compare_ragged},
    {"sharing", measure_sharing},   {"fp8", compare_fp8},
    {"ranking", compare_ranking}};

void add_filters(CLI::App& app, Filter& filter) {
  const auto add = [&](const char* flag, auto& values, const char* help) {
    return app.add_option(flag, values, help)->delimiter(',')->group("Filters for cells");
  };
  add("--cell", filter.ids, "By the number in the first column");
  add("--format", filter.formats, "Such as bf16,int4_tbe");
  add("--width", filter.widths, "In values, or `mixed` for requests")
      ->transform(CLI::Transformer(std::map<std::string, std::int64_t>{{"mixed", mixed_widths}})
                      .description(""));
  add("--table", filter.table_bytes, "Such as 256K,1G")->transform(CLI::AsSizeValue(false));
  add("--pattern", filter.patterns, "uniform, zipf or trace");
  add("--threads", filter.threads, "1 or 2");
  add("--tables", filter.tables, "Of a request")->check(CLI::IsMember({3, 8, 26, 200}));
  add("--batch", filter.batches, "Samples of a request, or bags of one table");
  add("--lengths", filter.lengths, "Of a request's bags")
      ->check(CLI::IsMember({"one-hot", "dlrm", "ragged"}));
  add("--every", filter.every, "Keep one cell in so many")->check(CLI::PositiveNumber);
}

int run(int argc, const char* const* argv, const Guests* guests) {
  Session session;
  session.guests = guests;
  std::vector<std::string> chosen{"basic"};
  std::string isa;
  std::string trace;
  std::string json;
  CLI::App app("Times bagjit beside FBGEMM's generated kernels and the memory limit.");
  app.add_option("--suite", chosen, "What to run")->delimiter(',')->check(CLI::IsMember(suites));
  app.add_option("--isa", isa, "Limit both sides")->check(CLI::IsMember({"avx2", "avx512"}));
  app.add_option("--trace", trace, "Real indices and offsets, as safetensors")
      ->check(CLI::ExistingFile);
  app.add_option("--effort", session.effort, "Scale the rounds")->check(CLI::Range(0.01, 1000.0));
  app.add_option("--seed", session.seed, "Draw other grids and requests than the fixed ones, of 0")
      ->check(CLI::Range(0, 1'000'000));
  app.add_option("--dlrm-rows", session.dlrm_rows, "Cap each DLRM-v2 table")
      ->check(CLI::PositiveNumber);
  app.add_flag("--try-prefetch", session.try_prefetch, "Also find bagjit's best prefetch setting");
  app.add_flag("--tuned", session.tuned, "Also time requests on a tuned operation");
  app.add_option("--json", json, "Also write the results here");
  app.set_version_flag(
      "--print-isa", [] { return bagjit::name(bagjit::default_isa()); },
      "Print the instruction set that would run, and stop");
  add_filters(app, session.filter);
  CLI11_PARSE(app, argc, argv);

  if (!isa.empty()) setenv("BAGJIT_ISA", isa.c_str(), 1);
  const char* const running = bagjit::name(bagjit::default_isa());
  if (!isa.empty() && isa != running) throw std::runtime_error("this CPU lacks " + isa);
  fbgemm::load(bagjit::default_isa());
  if (!trace.empty()) session.trace = read_trace(trace);
  std::printf("%s, %s\n", bagjit::cpu_name(), running);
  for (const auto& suite : chosen) suites.at(suite)(session, suite);
  if (!json.empty()) session.report.save(json);
  return 0;
}

}  // namespace
}  // namespace bench::peers

int bagjit_peers_main(int argc, const char* const* argv, const bench::peers::Guests* guests) {
  try {
    return bench::peers::run(argc, argv, guests);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "\nbagjit-peers: %s\n", error.what());
    return 1;
  }
}
