// What a served model's reports cost at a batch of 1, and what compacting its deltas takes.
//
//   bagjit-versions FOLDER [PATH OF bagjit-model]
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <filesystem>
#include <numeric>
#include <thread>

#include "timing.hpp"

namespace {

namespace fs = std::filesystem;
using Ints = std::vector<std::int64_t>;

constexpr std::int64_t width = 64;

// All is in the cache, where a report weighs most. A PreparedForward has no version and no object.
void measure_reports(const fs::path& path, std::int64_t features, bool has_ids) {
  constexpr std::int64_t rows = 100, length = 4, runs = 50;
  const std::vector<float> values(rows * width, 1);
  Ints ids(rows), found(rows), indices;
  std::iota(ids.begin(), ids.end(), 0);
  bagjit::IdMap map(rows);
  map.admit(ids, found);
  bagjit::Model model;
  for (std::int64_t f = 0; f < features; ++f) {
    model.tables.push_back({std::to_string(f), bagjit::Matrix(values.data(), rows, width)});
    if (has_ids) model.tables.back().table.ids = &map;
  }
  for (std::int64_t i = 0; i < features * length; ++i)
    indices.push_back(i * 37 % (has_ids ? rows + 10 : rows));
  bagjit::save_model(path, model);
  const bagjit::ModelFile file(path);
  std::vector<bagjit::Table> tables;
  for (const bagjit::ModelTable& named : file.model().tables) tables.push_back(named.table);
  const bagjit::PreparedForward forward(tables, {}, {});
  const bagjit::PreparedModel served(path);
  const bagjit::PreparedModel with_object(
      path, {}, {.build = [](const bagjit::NewVersion&) { return std::make_shared<int>(); }});
  std::vector<float> output(features * width);
  const bagjit::Request request{indices, bagjit::Bags::fixed(features, length)};
  const auto rival = [&](const auto& operation) {
    return bench::timed("", "", [&] {
      for (int i = 0; i < runs; ++i) operation.run(request, {output.data(), 1, features * width});
    });
  };
  const auto samples = bench::interleave({rival(forward), rival(served), rival(with_object)}, [] {},
                                         {.min_rounds = 2001, .max_rounds = 2001});
  std::printf(
      "%2ld features of %s: a PreparedForward takes %.0f ns, a PreparedModel %.3f times "
      "that, and its object %+.1f%%\n",
      features, has_ids ? "ids " : "rows", bench::median(samples[0]) / runs * 1e9,
      bench::ratio(samples[1], samples[0]), 100 * (bench::ratio(samples[2], samples[1]) - 1));
}

// A table of 64 MiB, and one with ids that fills up and doubles its capacity half-way.
void save_deltas(const fs::path& folder, int deltas, std::int64_t rows) {
  constexpr std::int64_t each = 40;
  std::vector<float> values(rows * width, 1);
  Ints ids(deltas * each);
  std::iota(ids.begin(), ids.end(), 0);
  const bagjit::Matrix all(values.data(), rows, width);
  bagjit::Model model{{{"rows", all}, {"ids", all}}};
  bagjit::ModelExporter exporter;
  for (std::int64_t n = 0; n <= deltas; ++n) {
    for (std::int64_t i = 0; i < 200; ++i) values[(n * 200 + i) * 7919 % rows * width] += 1;
    const std::string layers(100'000, static_cast<char>(n / 10));
    model.attachments["mlp"] = layers;
    model.tables[1].ids = std::span(ids).first(n * each);
    model.tables[1].table.weight.rows = n < deltas / 2 ? deltas * each / 2 : deltas * each;
    if (n == 0) exporter.save(folder / "base", model);
    if (n != 0) exporter.save_delta(folder / std::to_string(n), model);
    if (n == deltas) bagjit::save_model(folder / "fresh", model);
  }
}

// Returns its peak of resident memory, in MiB.
double run_program(std::vector<std::string> words) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child = 0;
  int status = 1;
  rusage usage{};
  if (posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0 ||
      wait4(child, &status, 0, &usage) != child || status != 0)
    throw std::runtime_error(words[0] + " failed");
  return static_cast<double>(usage.ru_maxrss) / 1024;
}

void measure_compacting(const fs::path& folder, const std::string& program) {
  constexpr int deltas = 1000;
  // In a child, since a program's peak starts from that of its parent.
  if (const pid_t child = fork(); child == 0) {
    save_deltas(folder, deltas, 1 << 18);
    _exit(0);
  }
  wait(nullptr);
  const double at_rest = run_program({program, "--version"});
  std::vector<std::string> words{program, "compact", "--output", folder / "compact",
                                 folder / "base"};
  for (int n = 1; n <= deltas; ++n) words.push_back(folder / std::to_string(n));
  double peak = 0;
  const double seconds = bench::seconds_of([&] { peak = run_program(words); });
  const double opened =
      run_program({program, "compact", "--output", folder / "copy", folder / "fresh"});
  run_program({"cmp", folder / "compact", folder / "fresh"});
  const auto size = [&](const char* name) {
    return static_cast<double>(fs::file_size(folder / name)) / (1 << 20);
  };
  std::printf(
      "%d deltas of up to %.2f MiB give a fresh export's %.1f MiB in %.2f s. Peak memory: %.1f "
      "MiB; "
      "with that export and no delta %.1f MiB; at rest %.1f MiB\n",
      deltas, size("10"), size("fresh"), seconds, peak, opened, at_rest);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) throw std::runtime_error("usage: bagjit-versions FOLDER [PROGRAM]");
  const fs::path folder = fs::path(argv[1]) / ("bagjit-versions-" + std::to_string(getpid()));
  fs::create_directory(folder);
  if (argc == 3) measure_compacting(folder, argv[2]);
  std::thread([] {}).join();  // until a process has had a thread, references count without atomics
  for (const bool has_ids : {false, true}) {
    for (const std::int64_t features : {1, 8, 26})
      measure_reports(folder / "small", features, has_ids);
  }
  fs::remove_all(folder);
} catch (const std::exception& error) {
  std::fprintf(stderr, "bagjit-versions: %s\n", error.what());
  return 1;
}
