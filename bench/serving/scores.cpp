// The time of scores over that of a weighted sum of the same rows, on one thread.
#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <cstring>
#include <vector>

#include "split_mix.hpp"
#include "timing.hpp"

namespace {

using bagjit::Format;

constexpr std::int64_t lookups_in_a_call = 1 << 14;
constexpr std::int64_t distinct_rows = 256;

std::vector<float> some_floats(bench::Random& random, std::int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.below(2001) - 1000) / 1000;
  return values;
}

// Copies of a few rows fill the memory.
bagjit::Matrix table_in(const bagjit::TableMemory& memory, Format format, std::int64_t width,
                        bench::Random& random) {
  const std::vector<float> values = some_floats(random, distinct_rows * width);
  auto* const data = static_cast<std::byte*>(memory.data());
  if (format <= Format::fp64) {
    bagjit::convert(values, {data, format, std::ssize(values)});
  } else {
    bagjit::quantize({values.data(), distinct_rows, width}, {data, format, distinct_rows, width});
  }
  const std::int64_t block = distinct_rows * bagjit::row_bytes(format, width);
  const std::int64_t blocks = static_cast<std::int64_t>(memory.bytes()) / block;
  for (std::int64_t copy = 1; copy < blocks; ++copy) std::memcpy(data + copy * block, data, block);
  return {data, format, blocks * distinct_rows, width};
}

double ratio_in_cell(const bagjit::Table& table, std::int64_t length, bench::Random& random) {
  const std::int64_t width = table.weight.width;
  const std::int64_t queries = lookups_in_a_call / length;
  const bagjit::Bags bags = bagjit::Bags::fixed(queries, length);
  std::vector<std::int64_t> indices(lookups_in_a_call);
  std::vector<float> by_lookup = some_floats(random, lookups_in_a_call);
  std::vector<float> by_bag = some_floats(random, queries * width);
  std::vector<float> sums(by_bag.size());
  std::vector<float> scores(by_lookup.size());
  const bagjit::PreparedForward sum({&table, 1}, {}, {.sample_weights = Format::fp32});
  const bagjit::PreparedScores score(table, {});
  const auto times = bench::interleave(
      {bench::timed("scores", "",
                    [&] {
                      score.run(indices, bags, {by_bag.data(), queries, width}, scores);
                    }),
       bench::timed("sum", "",
                    [&] {
                      sum.run({indices, bags, by_lookup}, {sums.data(), queries, width});
                    })},
      [&] {
        for (std::int64_t& index : indices) index = random.below(table.weight.rows);
      },
      {.seconds = 0.02});
  return bench::ratio(times[0], times[1]);
}

void run() {
  constexpr std::array<std::int64_t, 3> lengths{8, 50, 256};
  bench::Random random(1);
  bench::GeometricMean mean;
  double worst = 0;
  std::printf("%s, %s\nformat     MiB  width  with 8, 50 and 256 rows a query\n",
              bagjit::cpu_name(), name(bagjit::default_isa()));
  for (const double mebibytes : {0.5, 16.0, 512.0}) {
    const bagjit::TableMemory memory(static_cast<std::size_t>(mebibytes * (1 << 20)));
    for (const Format format :
         {Format::fp32, Format::bf16, Format::fp16, Format::int8, Format::int4, Format::fp8_e4m3}) {
      for (const std::int64_t width : {32, 64, 128, 256}) {
        const bagjit::Table table = table_in(memory, format, width, random);
        std::printf("%-8s %5.1f %6jd", name(format), mebibytes, width);
        for (const std::int64_t length : lengths) {
          const double ratio = ratio_in_cell(table, length, random);
          mean.add(ratio);
          worst = std::max(worst, ratio);
          std::printf(" %5.2f", ratio);
        }
        std::printf("\n");
      }
    }
  }
  std::printf("geometric mean %.2f, worst %.2f\n", mean.value(), worst);
}

}  // namespace

int main() try { run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "bagjit-scores: %s\n", error.what());
  return 1;
}
