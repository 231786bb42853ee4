// What requests allocate: prepared or in one call, from C++ and from C.
#include <gtest/gtest.h>

#include "allocation/heap.hpp"
#include "bagjit/bagjit.h"
#include "bagjit/bagjit.hpp"
#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/folder.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

Array output_for(const Workload& work) {
  return {work.spec.output, work.spec.bags, work.batches[0].grad_output.width};
}

TEST(PreparedRun, AllocatesNothingEvenTheFirstTime) {
  for (int seed = 0; seed < case_count(40); ++seed) {
    const Workload work(BagTester::random_request(seed).spec());
    const Lookups& lookups = work.batches[0].lookups;
    const Signature signature = signature_of(lookups, work.spec.output);
    const FeatureArrays arrays(work.model_batches[0], signature, Placement::before_guard, seed);
    const PreparedForward prepared(work.tables, lookups.features, signature);
    const Array output = output_for(work);
    const std::function runs = [&] {
      prepared.run(flat_request(lookups), output.matrix());
      prepared.run(arrays.request(), output.matrix());
    };
    EXPECT_EQ(watch_heap(runs).allocations, 0) << describe(work.spec);
  }
}

TEST(PreparedRun, AllocatesNothingForSharedAndRepeatedBags) {
  const Array weight = powers_of_two();
  const Table table = weight.matrix();
  const PreparedForward prepared({&table, 1}, {}, {});
  Ints runs(40'000), choices(4000);
  for (std::int64_t i = 0; i < std::ssize(runs); ++i) runs[i] = i / 80 % 5;
  for (std::int64_t i = 0; i < std::ssize(choices); ++i) choices[i] = i % 400;
  const Array output(Format::fp32, 4000, example_width);
  for (const FeatureInput& input :
       {FeatureInput{runs, Bags::fixed(4000, 10)}, FeatureInput{runs, Bags::fixed(1, 10), {}, true},
        FeatureInput{runs, Bags::fixed(400, 10), {}, false, choices}}) {
    const std::function run = [&] { prepared.run({.by_feature = {&input, 1}}, output.matrix()); };
    EXPECT_EQ(watch_heap(run).allocations, 0);
  }
}

TEST(PreparedScores, AllocateNothingEvenTheFirstTimeAndWithRawIds) {
  const Array weight = powers_of_two();
  Table table = weight.matrix();
  table.hashed = true;
  const PreparedScores prepared(table, {});
  const Ints ones(4000, 1);
  const Array queries(Format::fp32, model::zeros(4000, example_width), example_width);
  const Array some(Format::fp32, 1, 4000), all(Format::fp32, 4000, 5);
  const std::function runs = [&] {
    for (const Bags& bags : {Bags::lengths(ones), Bags::fixed(4000, 1)})
      prepared.run(ones, bags, queries.matrix(), some.vector());
    prepared.run_all(queries.matrix(), all.matrix());
  };
  EXPECT_EQ(watch_heap(runs).allocations, 0);
}

TEST(WarmCall, Of64TablesAllocatesNothing) {
  std::vector<TableSpec> tables;
  std::vector<Feature> features;
  for (std::int64_t t = 0; t < 64; ++t) {
    tables.push_back({9, 4 + 4 * t, t % 3 == 0 ? Format::int8 : Format::fp32, t % 5 == 0});
    features.push_back({t, t % 2 == 0 ? Pooling::sum : Pooling::mean});
  }
  for (const Bags::Form form : {Bags::Form::offsets, Bags::Form::lengths, Bags::Form::fixed}) {
    for (const std::int64_t bags : {1, 40}) {
      BagTester tester;
      tester.tables(tables).features(features).form(form).bags(bags, 2).lengths(Lengths::mixed);
      const Workload work(tester.spec());
      const Array output = output_for(work);
      const std::function call = [&] {
        forward(work.tables, work.batches[0].lookups, output.matrix(), {}, {.threads = 1});
      };
      call();
      EXPECT_EQ(watch_heap(call).allocations, 0) << describe(work.spec);
    }
  }
}

// Each of so many tables is one row of one value, and is looked up once.
struct CRequest {
  explicit CRequest(std::int64_t count)
      : tables(count,
               {sizeof(bagjit_table), {&one, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE}, {}, 0}),
        indices(count),
        inputs(count, {sizeof(bagjit_feature_input), some_indices(1), bags(1), {}}),
        pooled(count),
        output{pooled.data(), BAGJIT_FORMAT_FP32, 1, count, BAGJIT_DENSE} {}

  [[nodiscard]] bagjit_indices some_indices(std::int64_t count) const {
    return {indices.data(), BAGJIT_INDEX_INT64, count};
  }
  static bagjit_bags bags(std::int64_t count) { return {BAGJIT_BAGS_FIXED, {}, count, 1}; }
  [[nodiscard]] bool right() const { return pooled == std::vector<float>(pooled.size(), 1); }

  float one = 1;
  std::vector<bagjit_table> tables;
  Ints indices;
  std::vector<bagjit_feature_input> inputs;
  std::vector<float> pooled;
  bagjit_mutable_matrix output;
};

TEST(PreparedRun, FromCAllocatesNothingUpTo512Features) {
  for (const std::int64_t count : {1, 200, 512, 513}) {
    const CRequest c(count);
    bagjit_signature signature{};
    signature.struct_size = sizeof signature;
    signature.index_type = BAGJIT_INDEX_INT64;
    bagjit_prepared_forward* prepared = nullptr;
    ASSERT_EQ(bagjit_prepared_forward_create(c.tables.data(), count, nullptr, 0, &signature,
                                             nullptr, &prepared),
              BAGJIT_OK);
    const bagjit_request request{sizeof request, {}, {}, {}, c.inputs.data(), count};
    const HeapUse use = watch_heap(
        [&] { bagjit_prepared_forward_run(prepared, &request, &c.output, nullptr, nullptr); });
    EXPECT_TRUE(c.right());
    EXPECT_EQ(use.allocations, count <= 512 ? 0 : 1);
    bagjit_prepared_forward_destroy(prepared);
  }
}

TEST(WarmCall, Of64TablesFromCAllocatesNothing) {
  const CRequest c(64);
  std::vector<bagjit_feature> features;
  for (int t = 0; t < 64; ++t) features.push_back({sizeof(bagjit_feature), t, 0, 0, 0, 0});
  const bagjit_lookups lookups{sizeof lookups,
                               c.some_indices(64),
                               CRequest::bags(64),
                               0,
                               {},
                               0,
                               0,
                               0,
                               features.data(),
                               64,
                               0};
  const std::function call = [&] {
    bagjit_forward(c.tables.data(), 64, &lookups, &c.output, nullptr, nullptr, nullptr);
  };
  call();
  EXPECT_EQ(watch_heap(call).allocations, 0);
  EXPECT_TRUE(c.right());
}

TEST(PreparedStep, AllocatesNothingOnceWarm) {
  BagTester tester;
  tester.tables({{3, 24, Format::bf16}, {200, 40}}).features({{0, Pooling::mean}, {1}, {0}});
  const Workload work(tester.bags(300, 24).spec());
  const Lookups& lookups = work.batches[0].lookups;
  const Signature signature = signature_of(lookups, work.spec.output);
  const FeatureArrays arrays(work.model_batches[0], signature, Placement::before_guard, 0);
  for (const Execution& execution : {on_threads(1), on_threads(3)}) {
    Trainee trainee(work.arrays, Rule::adam);
    PreparedTraining training(trainee.views(), lookups.features, {Rule::adam}, signature,
                              execution);
    double lr = 0.1;
    const std::function steps = [&] {
      training.step(arrays.request(), work.batches[0].grad_output, {.lr = lr /= 2});
      training.step(flat_request(lookups), work.batches[0].grad_output);
    };
    EXPECT_GT(watch_heap(steps).allocations, 0);
    const std::int64_t limit = cache_stats().limit;
    set_cache_limit(0);
    for (int round = 0; round < 3; ++round) EXPECT_EQ(watch_heap(steps).allocations, 0);
    set_cache_limit(limit);
  }
}

// Calls again with each allocation failing in turn, and all later ones too, until it succeeds.
void until_it_has_memory(const std::function<void()>& call,
                         const std::function<void()>& unchanged) {
  for (std::int64_t first_failure = 0;; ++first_failure) {
    std::optional<ErrorCode> code;
    const std::function attempt = [&] {
      try {
        call();
      } catch (const Error& error) {
        code = error.code();
      }
    };
    watch_heap(attempt, first_failure, 1'000'000);
    if (!code) return require(first_failure > 0, "it allocates nothing");
    require(code == ErrorCode::out_of_memory, "allocation ", first_failure, " gave another error");
    unchanged();
  }
}

TEST(OutOfMemory, ChangesNoIdMapModelOrFile) {
  const Folder folder;
  const std::string base = folder / "base", delta = folder / "delta";
  const Array weight = powers_of_two();
  IdMap map(5);
  Model model{{{"t", weight.matrix(), Format::fp8_e4m3}}};
  model.tables[0].table.ids = &map;
  ModelExporter exporter;
  until_it_has_memory([&] { exporter.save(base, model); },
                      [&] { EXPECT_EQ(folder.count_files(), 0); });
  const std::uint64_t first = exporter.version();

  const Ints ids{7, 8, 9, 7, 8, 9};
  Ints rows(ids.size());
  until_it_has_memory([&] { map.admit(ids, rows); },
                      [&] { EXPECT_TRUE(map.ids().empty() && map.counts().misses == 0); });
  until_it_has_memory(
      [&] { exporter.save_delta(delta, model); },
      [&] { EXPECT_TRUE(folder.count_files() == 1 && exporter.version() == first); });

  std::optional<PreparedModel> served(base);  // this leaves its kernels in the cache
  until_it_has_memory([&] { served.emplace(base); }, [] {});
  const Array output(Format::fp32, 1, example_width);
  const std::function run = [&] { served->run({ids, Bags::fixed(1, 6)}, output.matrix()); };
  const auto expect_serves = [&](std::uint64_t version, double sum) {
    EXPECT_EQ(watch_heap(run).allocations, 0);
    EXPECT_EQ(std::pair(served->version(), output.at(0, 0)), std::pair(version, sum));
  };
  until_it_has_memory([&] { served->update(delta); }, [&] { expect_serves(first, 0); });
  until_it_has_memory([&] { served->update(base); },
                      [&] { expect_serves(exporter.version(), 14); });
  expect_serves(first, 0);
}

}  // namespace
}  // namespace bagjit::test
