// What opening a model file costs, and what live updates cost the requests that run meanwhile.
//
//   bagjit-updates FOLDER [--only-updates]
//
// It needs two cores. Timing the opening also needs 9 GiB of memory and 5 GiB in FOLDER.
#include <fcntl.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <bagjit/bagjit.hpp>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <thread>

#include "dlrm_v2.hpp"
#include "split_mix.hpp"
#include "timing.hpp"

namespace {

namespace fs = std::filesystem;
using bagjit::Format;
using Clock = std::chrono::steady_clock;

constexpr std::int64_t width = 64;
constexpr std::int64_t most_rows = 200'000;
constexpr std::int64_t samples = 16;
constexpr int rows_a_second = 10'000;
constexpr int rounds = 9;
constexpr std::chrono::milliseconds round_length(500);

// A line of /proc/self/smaps_rollup, in MiB.
double mebibytes(const std::string& field) {
  std::ifstream file("/proc/self/smaps_rollup");
  double kibibytes = 0;
  for (std::string word; file >> word && word != field;) {
  }
  file >> kibibytes;
  return kibibytes / 1024;
}

void pin_to(int core) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(core, &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) throw std::runtime_error("it needs two cores");
}

void touch_every_page(const bagjit::PreparedModel& model, std::int64_t rows) {
  std::vector<std::int64_t> indices;
  for (std::int64_t row = 0; row < rows; row += 4096 / (width * 4)) indices.push_back(row);
  std::vector<float> sum(width);
  model.run({indices, bagjit::Bags::fixed(1, std::ssize(indices))}, {sum.data(), 1, width});
}

void measure_opening(const fs::path& path) {
  constexpr std::int64_t rows = (std::int64_t{4} << 30) / (width * 4);
  const std::vector<float> row(width, 1);
  const double before = mebibytes("Anonymous:");
  const double saving = bench::seconds_of([&] {
    bagjit::save_model(path, {{{"table", bagjit::Matrix(row.data(), rows, width, 0)}}});
  });
  std::printf("saving 4 GiB: %.1f s, and %.1f MiB more memory\n", saving,
              mebibytes("Anonymous:") - before);
  std::vector<char> buffer(1 << 20);
  const auto read_all = [&] {
    for (std::ifstream file(path); file.read(buffer.data(), std::ssize(buffer));) {
    }
  };
  const auto mapped = [&] { return bagjit::PreparedModel(path, {}, bagjit::Loading::mapped); };
  const auto times = bench::interleave(
      {bench::timed("open", "", [&] { bagjit::PreparedModel{path}; }),
       bench::timed("map", "", [&] { mapped(); }), bench::timed("read", "", read_all)},
      [] {}, {.min_rounds = 3, .max_rounds = 3});
  std::printf("opening: %.2f s, or %.2f s mapped; reading it from the page cache takes %.2f s\n",
              bench::median(times[0]), bench::median(times[1]), bench::median(times[2]));

  const bagjit::PreparedModel model = mapped();
  touch_every_page(model, rows);
  std::fflush(stdout);
  if (fork() == 0) {
    const bagjit::PreparedModel own = mapped();
    touch_every_page(own, rows);
    std::printf("a second process that maps it: %.0f MiB shared, %.1f MiB of its own\n",
                mebibytes("Shared_Clean:"),
                mebibytes("Private_Clean:") + mebibytes("Private_Dirty:"));
    std::fflush(stdout);
    _exit(0);
  }
  wait(nullptr);
  fs::remove(path);
}

// DLRM-v2's tables in int8.
class Trainer {
 public:
  Trainer() {
    for (const std::int64_t all_rows : bench::dlrm_v2::rows) {
      const std::int64_t rows = std::min(all_rows, most_rows);
      auto& bytes = tables_.emplace_back(rows * row_bytes(Format::int8, width), 0x3c);
      model.tables.push_back({std::to_string(tables_.size()),
                              bagjit::Matrix(bytes.data(), Format::int8, rows, width)});
    }
  }

  // Each is a different row.
  void change_rows(int count) {
    for (int i = 0; i < count; ++i) {
      std::vector<std::uint8_t>* table = nullptr;
      while (table == nullptr || table->size() < 1 << 20)
        table = &tables_[random_.below(tables_.size())];
      const std::int64_t stride = row_bytes(Format::int8, width);
      ++(*table)[random_.below(table->size() / stride) * stride];
    }
  }

  bagjit::Model model;

 private:
  std::vector<std::vector<std::uint8_t>> tables_;
  bench::Random random_{1};
};

// Requests of DLRM-v2's lengths. A cube of a uniform number skews them to few rows.
struct Traffic {
  explicit Traffic(const bagjit::Model& model) : indices(4096) {
    bench::Random random(2);
    for (const std::int64_t length : bench::dlrm_v2::bag_lengths)
      lengths.insert(lengths.end(), samples, static_cast<int>(length));
    for (std::vector<int>& request : indices) {
      for (std::size_t bag = 0; bag < lengths.size(); ++bag) {
        const std::int64_t rows = model.tables[bag / samples].table.weight.rows;
        for (int i = 0; i < lengths[bag]; ++i) {
          const double x = static_cast<double>(random.below(1 << 20)) / (1 << 20);
          request.push_back(static_cast<int>(x * x * x * static_cast<double>(rows)));
        }
      }
    }
  }

  bench::Latency serve(const bagjit::PreparedModel& model) {
    std::vector<float> output(samples * model.output_width());
    bench::Samples seconds;
    seconds.reserve(1 << 16);
    for (const auto end = Clock::now() + round_length; Clock::now() < end;) {
      const auto start = Clock::now();
      model.run({indices[next++ % indices.size()], bagjit::Bags::lengths(lengths)},
                {output.data(), samples, model.output_width()});
      seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
    return bench::latency_of(seconds);
  }

  std::vector<int> lengths;
  std::vector<std::vector<int>> indices;
  std::size_t next = 0;
};

// Rounds with and without updates take turns.
void measure_updates(const fs::path& folder, Traffic& traffic, bagjit::Loading loading,
                     int deltas) {
  bagjit::PreparedModel model(folder / "base", {.index_type = bagjit::IndexType::int32}, loading);
  pin_to(0);
  for (int i = 0; i < 2; ++i) traffic.serve(model);
  const double memory = mebibytes("Anonymous:");
  std::array<bench::Samples, 2> p50;
  std::array<bench::Samples, 2> p99;
  for (int round = 0; round < 2 * rounds; ++round) {
    const std::jthread writer([&] {
      pin_to(1);
      const auto start = Clock::now();
      for (int i = 0; round % 2 == 1 && i < deltas; ++i) {
        std::this_thread::sleep_until(start + round_length * i / deltas);
        model.update(folder / std::to_string(round / 2 * deltas + i));
      }
    });
    const bench::Latency latency = traffic.serve(model);
    p50[round % 2].push_back(latency.p50);
    p99[round % 2].push_back(latency.p99);
  }
  std::printf(
      "%s, %d deltas a second: p50 %.0f us %+.1f%%, p99 %.0f us %+.1f%%, memory %+.0f MiB\n",
      loading == bagjit::Loading::mapped ? "mapped" : "default", 2 * deltas,
      1e6 * bench::median(p50[0]), 100 * (bench::ratio(p50[1], p50[0]) - 1),
      1e6 * bench::median(p99[0]), 100 * (bench::ratio(p99[1], p99[0]) - 1),
      mebibytes("Anonymous:") - memory);
}

void measure_updates(const fs::path& folder) {
  Trainer trainer;
  Traffic traffic(trainer.model);
  for (const int deltas : {1, 5}) {  // in a round
    bagjit::ModelExporter exporter;
    exporter.save(folder / "base", trainer.model);
    for (int i = 0; i < rounds * deltas; ++i) {
      trainer.change_rows(rows_a_second / 2 / deltas);
      exporter.save_delta(folder / std::to_string(i), trainer.model);
    }
    for (const auto loading : {bagjit::Loading::automatic, bagjit::Loading::mapped})
      measure_updates(folder, traffic, loading, deltas);
  }
  std::printf("The model has %ju MiB.\n", fs::file_size(folder / "base") >> 20);
}

}  // namespace

int main(int argc, char** argv) try {
  const bool only_updates = argc == 3 && argv[2] == std::string_view("--only-updates");
  if (argc != 2 && !only_updates)
    throw std::runtime_error("usage: bagjit-updates FOLDER [--only-updates]");
  const fs::path folder = fs::path(argv[1]) / ("bagjit-updates-" + std::to_string(getpid()));
  fs::create_directory(folder);
  std::printf("%s, %s\n", bagjit::cpu_name(), name(bagjit::default_isa()));
  if (!only_updates) measure_opening(folder / "large");
  measure_updates(folder);
  fs::remove_all(folder);
} catch (const std::exception& error) {
  std::fprintf(stderr, "bagjit-updates: %s\n", error.what());
  return 1;
}
