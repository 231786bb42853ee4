// A model under a memory limit, beside a mapping whose rows are asked for together and beside the
// default loading. bench/python/mapped_table.py times PyTorch on the same file.
//
//   bagjit-disk make FILE MIB                 one fp32 table of width 64
//   bagjit-disk cold FILE LIMIT_MIB           requests for rows that nothing has cached
//   bagjit-disk warm FILE LIMIT_MIB           requests for rows that are all in memory
//   bagjit-disk zipf FILE LIMIT_MIB SECONDS   a limit of 0 times the mapping
//
// Run `zipf` in a control group with little more memory than the limit, or the page cache helps.
#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <fstream>
#include <random>
#include <thread>

#include "files/mapped_file.hpp"
#include "split_mix.hpp"
#include "timing.hpp"

namespace {

constexpr std::int64_t width = 64;
constexpr std::int64_t row_bytes = width * 4;
constexpr std::int64_t bags = 16;
constexpr std::int64_t lookups = 256;

double number_after(const std::string& label, const char* path) {
  std::ifstream file(path);
  for (std::string word; file >> word && word != label;) {
  }
  double number = 0;
  file >> number;
  return number;
}

double bytes_from_disk() { return number_after("read_bytes:", "/proc/self/io"); }

void drop_cached_pages(const std::string& path) {
  const bagjit::files::Descriptor file(open(path.c_str(), O_RDONLY));
  posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
}

class Client {
 public:
  explicit Client(std::int64_t rows) : rows_(rows), random_(std::random_device()()) {}

  // Among `distinct` rows, which lie all over the table.
  void draw_uniform(std::int64_t distinct) {
    for (std::int64_t& index : indices) index = scattered(random_.below(distinct));
  }
  // Rank k has a chance of about 1/k.
  void draw_zipf() {
    for (std::int64_t& index : indices) {
      const double fraction = static_cast<double>(random_.next() >> 11) * 0x1p-53;
      index = scattered(static_cast<std::int64_t>(std::pow(rows_, fraction)));
    }
  }
  template <class Operation>
  void run(const Operation& operation) {
    operation.run({indices, bagjit::Bags::fixed(bags, lookups / bags)},
                  {output_.data(), bags, width});
  }

  std::vector<std::int64_t> indices = std::vector<std::int64_t>(lookups);

 private:
  [[nodiscard]] std::int64_t scattered(std::int64_t rank) const {
    return rank * 2'654'435'761 % rows_;  // a prime
  }

  std::int64_t rows_;
  bench::Random random_;
  std::vector<float> output_ = std::vector<float>(bags * width);
};

// It checks nothing, and makes a system call for each lookup.
class AskedMapping {
 public:
  explicit AskedMapping(const std::string& path)
      : file_(bagjit::safetensors::map_file(path)),
        bytes_(file_.tensors.at("table.weight").data),
        table_{bagjit::Matrix(reinterpret_cast<const float*>(bytes_.data()), rows(), width)},
        forward_({&table_, 1}, {}, {}) {
    advise(0, std::ssize(bytes_), MADV_RANDOM);
  }

  [[nodiscard]] std::int64_t rows() const { return std::ssize(bytes_) / row_bytes; }
  void serve(Client& client) const {
    for (const std::int64_t row : client.indices) advise(row * row_bytes, row_bytes, MADV_WILLNEED);
    client.run(forward_);
  }
  void unmap_pages() const { advise(0, std::ssize(bytes_), MADV_DONTNEED); }

 private:
  void advise(std::int64_t offset, std::int64_t size, int advice) const {
    auto* const start = const_cast<std::byte*>(&bytes_[offset]);
    const std::size_t before = reinterpret_cast<std::uintptr_t>(start) % 4096;
    madvise(start - before, before + size, advice);
  }

  bagjit::safetensors::MappedFile file_;
  std::span<const std::byte> bytes_;
  bagjit::Table table_;
  bagjit::PreparedForward forward_;
};

bagjit::PreparedModel open_limited(const std::string& path, std::int64_t limit) {
  return {path, {}, bagjit::ModelOptions{.memory_limit = limit}};
}

void make(const std::string& path, std::int64_t bytes) {
  bagjit::ModelTable table{"table",
                           bagjit::Matrix(nullptr, bagjit::Format::fp32, bytes / row_bytes, width)};
  table.read_rows = [](std::int64_t first, const bagjit::MutableMatrix& rows) {
    for (std::int64_t row = 0; row < rows.rows; ++row)
      std::fill_n(static_cast<float*>(rows.data) + row * width, width, (first + row) % 100'003);
  };
  bagjit::save_model(path, {{table}});
}

void time_cold(const std::string& path, std::int64_t limit) {
  constexpr int rounds = 101;
  drop_cached_pages(path);
  std::optional<bagjit::PreparedModel> model;
  std::printf("opening: %.1f ms\n",
              1e3 * bench::seconds_of([&] { model = open_limited(path, limit); }));
  const AskedMapping mapping(path);
  Client client(mapping.rows());
  const std::array names{"memory limit", "asked mapping", "after prefetch"};
  std::array<bench::Samples, names.size()> seconds;
  std::array<double, names.size()> bytes{};
  bench::take_turns(names.size(), {.min_rounds = rounds, .max_rounds = 0}, [&](std::size_t way) {
    mapping.unmap_pages();
    drop_cached_pages(path);
    client.draw_uniform(mapping.rows());
    const double before = bytes_from_disk();
    if (way == 2) {
      model->prefetch({client.indices, bagjit::Bags::fixed(bags, lookups / bags)});
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    seconds.at(way).push_back(
        bench::seconds_of([&] { way == 1 ? mapping.serve(client) : client.run(*model); }));
    bytes.at(way) += bytes_from_disk() - before;
  });
  for (std::size_t way = 0; way < names.size(); ++way) {
    std::printf(
        "%-15s first %.2f ms, median %.2f ms, %.2f of the mapping's speed, %.1f KiB a row\n",
        names.at(way), 1e3 * seconds.at(way)[0], 1e3 * bench::median(seconds.at(way)),
        bench::ratio(seconds[1], seconds.at(way)), bytes.at(way) / 1024 / rounds / lookups);
  }
}

// Reports the second half of the run.
void time_zipf(const std::string& path, std::int64_t limit, double seconds) {
  const AskedMapping mapping(path);
  drop_cached_pages(path);
  const double held = number_after("RssAnon:", "/proc/self/status");
  std::optional<bagjit::PreparedModel> model;
  if (limit != 0) model = open_limited(path, limit);
  Client client(mapping.rows());
  bagjit::CacheCounts before;
  bench::Samples times;
  double most_held = 0;
  for (int half = 0; half < 2; ++half) {
    if (model) before = model->cache_counts();
    times.clear();
    for (double spent = 0; spent < seconds / 2; spent += times.back()) {
      client.draw_zipf();
      times.push_back(
          bench::seconds_of([&] { model ? client.run(*model) : mapping.serve(client); }));
      if (times.size() % 1000 == 1)
        most_held = std::max(most_held, number_after("RssAnon:", "/proc/self/status") - held);
    }
  }
  const bench::Latency latency = bench::latency_of(times);
  std::printf("%.0f requests a second, p50 %.0f us, p99 %.0f us\n",
              static_cast<double>(latency.count) / (seconds / 2), 1e6 * latency.p50,
              1e6 * latency.p99);
  if (!model) return;
  const bagjit::CacheCounts after = model->cache_counts();
  std::printf(
      "hit rate %.3f, resident %.1f MiB\n",
      static_cast<double>(after.hits - before.hits) / static_cast<double>(latency.count * lookups),
      most_held / 1024);
}

void time_warm(const std::string& path, std::int64_t limit) {
  const bagjit::PreparedModel whole(path);
  const bagjit::PreparedModel model = open_limited(path, limit);
  const std::int64_t rows = whole.features()[0].rows;
  for (const std::int64_t distinct :
       {std::int64_t{1000}, std::int64_t{30'000}, limit / row_bytes / 3}) {
    Client client(rows);
    for (std::int64_t i = 0; i < 20 * distinct / lookups; ++i) {
      client.draw_uniform(distinct);
      client.run(model);
    }
    const auto serve = [&](const bagjit::PreparedModel& served, int threads) {
      std::vector<double> seconds(threads);
      std::vector<std::jthread> team;
      team.reserve(threads);
      for (double& median : seconds) {
        team.emplace_back([&] {
          Client own(rows);
          median = bench::median(bench::time_each([&] { own.run(served); },
                                                  [&] { own.draw_uniform(distinct); }, 4000));
        });
      }
      team.clear();
      return std::ranges::max(seconds);
    };
    const std::int64_t misses = model.cache_counts().misses;
    std::array<bench::Samples, 3> seconds;
    bench::take_turns(3, {.min_rounds = 9, .max_rounds = 0}, [&](std::size_t way) {
      seconds.at(way).push_back(serve(way == 0 ? whole : model, way == 2 ? 2 : 1));
    });
    std::printf(
        "%7ld rows: default %.2f us, limited %.2f us, %.2f times; two threads serve %.2f times as "
        "many; %ld misses\n",
        distinct, 1e6 * bench::median(seconds[0]), 1e6 * bench::median(seconds[1]),
        bench::ratio(seconds[1], seconds[0]), 2 * bench::ratio(seconds[1], seconds[2]),
        model.cache_counts().misses - misses);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string command = argc >= 4 ? argv[1] : "";
  const auto bytes = [&] { return std::stoll(argv[3]) << 20; };
  if (command == "make") {
    make(argv[2], bytes());
  } else if (command == "cold") {
    time_cold(argv[2], bytes());
  } else if (command == "warm") {
    time_warm(argv[2], bytes());
  } else if (command == "zipf" && argc == 5) {
    time_zipf(argv[2], bytes(), std::stod(argv[4]));
  } else {
    throw std::runtime_error("usage: bagjit-disk make|cold|warm|zipf FILE MIB [SECONDS]");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "bagjit-disk: %s\n", error.what());
  return 1;
}
