// A serving loop: many threads share one prepared operation over quantized tables, which lie in
// read-only mapped files.
//
//   serving [THREADS [SECONDS]]
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bagjit/bagjit.hpp>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <random>
#include <span>
#include <stdexcept>
#include <system_error>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Input {
  bagjit::Format format;
  int rows;
  std::int64_t width;
  std::int64_t bag_length;
};

// A user, an item, a country, and the user's last 20 items.
constexpr std::array<Input, 4> model{{{bagjit::Format::int8, 100'000, 64, 1},
                                      {bagjit::Format::int8, 50'000, 32, 1},
                                      {bagjit::Format::int8, 200, 16, 1},
                                      {bagjit::Format::int4, 50'000, 64, 20}}};
constexpr std::int64_t samples = 16;  // in each request

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

// Each row is constant, so that it quantizes exactly and every answer can be checked.
float row_value(int row) { return static_cast<float>(row % 251); }

// Stands in for the training job that exports a table.
void export_table(const Input& input, std::FILE* file) {
  const auto [format, rows, width, bag_length] = input;
  std::vector<float> values;
  values.reserve(rows * width);
  for (int row = 0; row < rows; ++row) values.insert(values.end(), width, row_value(row));
  std::vector<std::byte> packed(rows * bagjit::row_bytes(format, width));
  bagjit::quantize({values.data(), rows, width}, {packed.data(), format, rows, width});
  require(std::fwrite(packed.data(), packed.size(), 1, file) == 1 && std::fflush(file) == 0,
          "cannot write a table");
}

// The kernels read these pages in place, and processes that map the same file share them.
bagjit::Matrix map_table(const Input& input) {
  std::FILE* file = std::tmpfile();
  require(file != nullptr, "cannot make a temporary file");
  export_table(input, file);
  const void* pages = mmap(nullptr, input.rows * bagjit::row_bytes(input.format, input.width),
                           PROT_READ, MAP_SHARED | MAP_POPULATE, fileno(file), 0);
  require(pages != MAP_FAILED, "cannot map a table");
  std::fclose(file);
  return {pages, input.format, input.rows, input.width};
}

// A request as it arrives, with one array for each feature. bagjit reads them where they are.
struct Query {
  std::array<std::vector<int>, model.size()> indices;
  std::array<bagjit::FeatureInput, model.size()> features;
  std::array<std::array<float, model.size()>, samples> expected{};  // each bag's sum

  [[nodiscard]] bagjit::Request request() const { return {.by_feature = features}; }
};

// Made beforehand, so that the loop measures serving and not random numbers.
std::vector<Query> make_traffic() {
  std::minstd_rand random;
  std::vector<Query> traffic(4096);
  for (Query& query : traffic) {
    for (std::size_t f = 0; f < model.size(); ++f) {
      const std::int64_t length = model[f].bag_length;
      for (std::int64_t i = 0; i < samples * length; ++i) {
        query.indices[f].push_back(static_cast<int>(random() % model[f].rows));
        query.expected[i / length][f] += row_value(query.indices[f].back());
      }
      query.features[f] = {query.indices[f], bagjit::Bags::fixed(samples, length)};
    }
  }
  return traffic;
}

// At start-up: checks the tables, makes every kernel, and picks the prefetch that suits the
// traffic.
bagjit::PreparedForward prepare(std::span<const Query> traffic) {
  std::vector<bagjit::Table> tables(model.size());
  std::ranges::transform(model, tables.begin(), map_table);
  const bagjit::PreparedForward pool(tables, {}, {.index_type = bagjit::IndexType::int32});
  std::vector<bagjit::Request> sample;
  for (const Query& query : traffic.first(64)) sample.push_back(query.request());
  return pool.tuned(sample);
}

// Each row of the output has the features side by side.
void check_answer(const Query& query, const float* pooled) {
  int wrong = 0;
  for (const auto& sums : query.expected) {
    for (std::size_t f = 0; f < model.size(); ++f) {
      for (std::int64_t c = 0; c < model[f].width; ++c) wrong += *pooled++ != sums[f] ? 1 : 0;
    }
  }
  if (wrong != 0) throw std::runtime_error("a request got a wrong answer");
}

// One of the server's threads. Returns each request's latency, in microseconds.
std::vector<float> serve(const bagjit::PreparedForward& pool, std::span<const Query> traffic,
                         std::size_t next, Clock::time_point deadline) {
  std::vector<float> pooled(samples * pool.output_width());
  std::vector<float> latencies;
  do {
    const Query& query = traffic[next++ % traffic.size()];
    const auto start = Clock::now();
    // It runs on this thread, takes no lock and allocates nothing.
    pool.run(query.request(), {pooled.data(), samples, pool.output_width()});
    latencies.push_back(std::chrono::duration<float, std::micro>(Clock::now() - start).count());
    check_answer(query, pooled.data());
  } while (Clock::now() < deadline);
  return latencies;
}

void run(int threads, double seconds) {
  const std::vector<Query> traffic = make_traffic();
  const bagjit::PreparedForward pool = prepare(traffic);

  const auto start = Clock::now();
  const auto deadline = start + std::chrono::microseconds(static_cast<std::int64_t>(seconds * 1e6));
  std::vector<std::future<std::vector<float>>> workers(threads);
  for (int i = 0; i < threads; ++i) {
    const std::size_t first = traffic.size() * i / threads;
    workers[i] = std::async(std::launch::async, serve, pool, std::span(traffic), first, deadline);
  }
  std::vector<float> latencies;
  for (auto& worker : workers) {
    const std::vector<float> own = worker.get();
    latencies.insert(latencies.end(), own.begin(), own.end());
  }
  const double elapsed = std::chrono::duration<double>(Clock::now() - start).count();

  std::sort(latencies.begin(), latencies.end());
  const double rate = static_cast<double>(latencies.size()) / elapsed;
  std::printf("%d threads on %s (%s): %zu requests, all checked\n", threads, bagjit::cpu_name(),
              bagjit::name(bagjit::default_isa()), latencies.size());
  double lookups = 0;
  for (const Input& input : model) lookups += static_cast<double>(samples * input.bag_length);
  std::printf("throughput: %.0f requests/s, %.1f million lookups/s\n", rate, rate * lookups / 1e6);
  std::printf("latency: p50 %.1f us, p99 %.1f us\n", latencies[latencies.size() / 2],
              latencies[latencies.size() * 99 / 100]);
}

// 0 unless the whole text is a number.
double number(const char* text) {
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  return *end == '\0' ? value : 0;
}

}  // namespace

int main(int argc, char** argv) {
  const double threads = argc > 1 ? number(argv[1]) : 8;
  const double seconds = argc > 2 ? number(argv[2]) : 2;
  if (argc > 3 || !(threads >= 1 && threads <= 1024 && seconds > 0 && seconds <= 60)) {
    std::fputs("usage: serving [THREADS [SECONDS]], up to 1024 threads and 60 seconds\n", stderr);
    return 2;
  }
  try {
    run(static_cast<int>(threads), seconds);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "serving: %s\n", error.what());
    return 1;
  }
}
