// A serving loop: many threads pool requests from one quantized table in a read-only mapped file.
//
//   serving [THREADS [SECONDS]]
#include <sys/mman.h>

#include <algorithm>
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

constexpr bagjit::Format format = bagjit::Format::int8;
constexpr int rows = 200'000;
constexpr std::int64_t width = 64;
constexpr std::int64_t bags_per_request = 32;
constexpr std::int64_t bag_length = 20;

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

// Each row is constant, so that it quantizes exactly and every answer can be checked.
float row_value(int row) { return static_cast<float>(row % 251); }

// Stands in for the training job that exports a table.
void export_table(std::FILE* file) {
  std::vector<float> values;
  values.reserve(rows * width);
  for (int row = 0; row < rows; ++row) values.insert(values.end(), width, row_value(row));
  std::vector<std::byte> packed(rows * bagjit::row_bytes(format, width));
  bagjit::quantize({values.data(), rows, width}, {packed.data(), format, rows, width});
  require(std::fwrite(packed.data(), packed.size(), 1, file) == 1 && std::fflush(file) == 0,
          "cannot write the table");
}

// The kernels read these pages in place, and processes that map the same file share them.
bagjit::Matrix map_table(std::FILE* file) {
  const void* pages = mmap(nullptr, rows * bagjit::row_bytes(format, width), PROT_READ,
                           MAP_SHARED | MAP_POPULATE, fileno(file), 0);
  require(pages != MAP_FAILED, "cannot map the table");
  return {pages, format, rows, width};
}

struct Request {
  std::vector<int> indices;
  std::vector<float> expected;  // each bag's sum
};

// Made beforehand, so that the loop measures serving and not random numbers.
std::vector<Request> make_traffic() {
  std::minstd_rand random;
  std::vector<Request> traffic(4096);
  for (Request& request : traffic) {
    request.expected.resize(bags_per_request);
    for (std::int64_t i = 0; i < bags_per_request * bag_length; ++i) {
      request.indices.push_back(static_cast<int>(random() % rows));
      request.expected[i / bag_length] += row_value(request.indices.back());
    }
  }
  return traffic;
}

void check_answer(const Request& request, const float* pooled) {
  int wrong = 0;
  for (const float sum : request.expected) {
    for (std::int64_t column = 0; column < width; ++column) wrong += *pooled++ != sum ? 1 : 0;
  }
  if (wrong != 0) throw std::runtime_error("a request got a wrong answer");
}

// One of the server's threads. Returns each request's latency, in microseconds.
std::vector<float> serve(const bagjit::Table& table, std::span<const Request> traffic,
                         std::size_t next, Clock::time_point deadline) {
  const bagjit::Bags bags = bagjit::Bags::fixed(bags_per_request, bag_length);
  // The server owns the threads, so each call stays on its caller's. No lock is needed.
  const bagjit::Execution serial{.threads = 1};
  std::vector<float> pooled(bags_per_request * width);
  std::vector<float> latencies;
  do {
    const Request& request = traffic[next++ % traffic.size()];
    const auto start = Clock::now();
    bagjit::forward(table, {.indices = request.indices, .bags = bags},
                    {pooled.data(), bags_per_request, width}, {}, serial);
    latencies.push_back(std::chrono::duration<float, std::micro>(Clock::now() - start).count());
    check_answer(request, pooled.data());
  } while (Clock::now() < deadline);
  return latencies;
}

void run(int threads, double seconds) {
  std::FILE* file = std::tmpfile();
  require(file != nullptr, "cannot make a temporary file");
  export_table(file);
  const bagjit::Table table = map_table(file);
  std::fclose(file);
  const std::vector<Request> traffic = make_traffic();

  const auto start = Clock::now();
  const auto deadline = start + std::chrono::microseconds(static_cast<std::int64_t>(seconds * 1e6));
  std::vector<std::future<std::vector<float>>> workers(threads);
  for (int i = 0; i < threads; ++i) {
    const std::size_t first = traffic.size() * i / threads;
    workers[i] = std::async(std::launch::async, serve, table, std::span(traffic), first, deadline);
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
  std::printf("throughput: %.0f requests/s, %.1f million lookups/s\n", rate,
              rate * bags_per_request * bag_length / 1e6);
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
