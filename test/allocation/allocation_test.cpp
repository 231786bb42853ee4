// What calls allocate, and what happens when they cannot.
#include <gtest/gtest.h>

#include "allocation/heap.hpp"
#include "support/examples.hpp"
#include "support/mixed_work.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

void empty_cache() {
  const std::int64_t limit = cache_stats().limit;
  set_cache_limit(0);
  set_cache_limit(limit);
}

// An operation on arrays that it changes in place. It must not allocate anything itself.
using InPlace = std::function<void(const Arrays&, const Execution&)>;

Arrays clones(const Arrays& arrays) {
  Arrays copies;
  for (const Array& array : arrays) copies.push_back(array.clone());
  return copies;
}

// Fails each allocation of a call with a cold cache: that one alone, then all from that one on.
// The call must succeed, or report it and leave the first `kept` arrays as they were.
void check_failing(const Arrays& start, std::size_t kept, const InPlace& call) {
  Pool pool(3);
  const Execution execution{.executor = &pool};
  const Arrays right = clones(start);
  empty_cache();
  call(right, execution);
  std::int64_t errors = 0;
  for (const std::int64_t failures : {1, 1 << 30}) {
    for (std::int64_t first = 0;; ++first) {
      const Arrays arrays = clones(start);
      std::optional<ErrorCode> code;
      const std::function attempt = [&] {
        try {
          call(arrays, execution);
        } catch (const Error& error) {
          code = error.code();
        }
        empty_cache();
      };
      empty_cache();
      const HeapUse use = watch_heap(attempt, first, failures);
      in_context(text(failures, " failures from allocation ", first), [&] {
        require(use.kept <= 0, use.kept, " allocations leaked");
        require(!code || code == ErrorCode::out_of_memory, "the error has another code");
        for (std::size_t i = 0; i < (code ? kept : arrays.size()); ++i) {
          arrays[i].check_same_bits(code ? start[i] : right[i]);
        }
      });
      errors += code.has_value();
      if (use.allocations <= first) break;
    }
  }
  EXPECT_GT(errors, 0);
}

// Two tables, one of them with a hot row and two poolings, and enough lookups for several tasks.
WorkloadSpec varied_work() {
  return BagTester()
      .tables({{.rows = 3, .width = 24, .format = Format::bf16}, {.rows = 200, .width = 40}})
      .features({{.table = 0, .pooling = Pooling::mean}, {.table = 1}, {0, Pooling::max}})
      .bags(300, 24)
      .spec();
}

TEST(FailedAllocation, InForward) {
  const Workload work(varied_work());
  check_failing({Array(Format::bf16, 300, 88)}, 0, [&](const Arrays& a, const Execution& e) {
    forward(work.tables, work.batches[0].lookups, a[0].matrix(), {}, e);
  });
}

TEST(FailedAllocation, InPreparingAndRunning) {
  const Workload work(BagTester().bags(300, 24).spec());
  const Lookups& lookups = work.batches[0].lookups;
  const std::array features{Feature{}};
  check_failing({Array(Format::fp32, 300, 19)}, 0, [&](const Arrays& a, const Execution& e) {
    PreparedForward(work.tables, features, {}, e).run(flat_request(lookups), a[0].matrix());
  });
  check_failing({work.arrays[0], uniform_rows(Format::fp64, {0}, 1)}, 2,
                [&](const Arrays& a, const Execution& e) {
                  const TrainedTable table{.weight = a[0].matrix(),
                                           .steps = static_cast<std::int64_t*>(a[1].vector().data)};
                  PreparedTraining({&table, 1}, features, {}, {}, e)
                      .step(flat_request(lookups), work.batches[0].grad_output);
                });
}

TEST(FailedAllocation, ChangesNoAccumulatedGradient) {
  const Workload work(varied_work());
  check_failing(work.arrays, 2, [&](const Arrays& a, const Execution& e) {
    backward(std::array{a[0].matrix(), a[1].matrix()}, work.batches, {.accumulate = true}, e);
  });
}

TEST(FailedAllocation, InSparseAndSampleWeightGradients) {
  const Workload work(large_call(24).weights(Format::fp32).spec());
  const Batch& batch = work.batches[0];
  Ints rows(300);
  check_failing({Array(Format::fp32, 300, 24), Array(Format::fp32, 1, batch.lookups.indices.size)},
                0, [&](const Arrays& a, const Execution& e) {
                  SparseGradient gradient{300, rows, a[0].matrix()};
                  sparse_backward(gradient, batch, {}, e);
                  sample_weights_backward(work.arrays[0].matrix(), batch, a[1].vector(), e);
                });
}

TEST(FailedAllocation, ChangesNoTableStateOrStepCount) {
  const Workload work(varied_work());
  for (const Rule rule : {Rule::rowwise_adagrad, Rule::lamb}) {
    Arrays start = Trainee(work.arrays, rule).arrays;
    start.push_back(uniform_rows(Format::fp64, {0}, 2));  // holds the two step counts
    check_failing(start, start.size(), [&](const Arrays& a, const Execution& e) {
      auto* steps = static_cast<std::int64_t*>(a[6].vector().data);
      const std::array tables{TrainedTable{a[0].matrix(), a[1].floats(), a[2].floats(), steps},
                              TrainedTable{a[3].matrix(), a[4].floats(), a[5].floats(), steps + 1}};
      train_step(tables, work.batches, {.rule = rule}, e);
    });
  }
}

TEST(FailedAllocation, ChangesNoRenormedTable) {
  const Workload work(large_call(24).spec());
  check_failing(work.arrays, 1, [&](const Arrays& a, const Execution& e) {
    renorm(a[0].matrix(), work.batches[0].lookups, {}, e);
  });
}

TEST(FailedAllocation, InConversionsAndNorms) {
  const Array input = uniform_rows(Format::fp32, Values(50, 1), 40);
  check_failing({Array(Format::int4, 50, 40), Array(Format::bf16, 50, 40), input}, 0,
                [&](const Arrays& a, const Execution& e) {
                  quantize(input.matrix(), a[0].matrix(), e);
                  dequantize(a[0].matrix(), a[1].matrix(), e);
                  convert(a[1].vector(), a[2].vector(), e);
                  norm_forward(a[2].matrix(), {}, a[1].matrix(), e);
                });
}

TEST(FailedAllocation, ChangesNoGradientOfAnInputBlock) {
  const Workload work(BagTester().pooling(Pooling::none).bags(2000, 1).spec());
  const Embedding embedding{work.arrays[0].matrix(), work.batches[0].lookups.indices};
  const std::array embeddings{embedding, embedding};
  const Array ones = uniform_rows(Format::fp32, {1}, 19);
  const Array other_format = uniform_rows(Format::bf16, Values(23, 1), 19);
  check_failing({work.arrays[0], other_format, ones, ones, Array(Format::fp32, 2000, 19)}, 4,
                [&](const Arrays& a, const Execution& e) {
                  const std::array tables{a[0].matrix(), a[1].matrix()};
                  input_block_backward(
                      {embeddings, Norm{.weight = ones.vector()}}, work.batches[0].grad_output,
                      {a[4].matrix(), tables, true, {a[2].vector(), a[3].vector(), true}}, e);
                });
}

TEST(FailedAllocation, WhileReportingAnotherError) {
  const Array table = powers_of_two();
  const Array output(Format::fp32, 1, example_width);
  const Ints indices{5};
  const std::function call = [&] {
    forward(table.matrix(), {indices, Bags::fixed(1, 1)}, output.matrix());
  };
  for (int first = 0; first < 10; ++first) EXPECT_THROW(watch_heap(call, first, 1 << 30), Error);
}

TEST(WarmCall, OfOneBagAllocatesNothing) {
  for (const Format format : {Format::fp32, Format::bf16, Format::int4}) {
    for (const Pooling pooling : poolings) {
      for (const Bags::Form form :
           {Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths, Bags::Form::fixed}) {
        const Workload work(
            BagTester().table({23, 64, format}).pooling(pooling).form(form).bags(1, 20).spec());
        const Array output(Format::fp32, 1, 64);
        const std::function call = [&] {
          forward(work.tables, work.batches[0].lookups, output.matrix());
        };
        call();
        EXPECT_EQ(watch_heap(call).allocations, 0) << describe(work.spec);
      }
    }
  }
}

TEST(WarmCall, WithAWorkspaceAllocatesNothing) {
  const Workload work(varied_work());
  Trainee trainee(work.arrays, Rule::adam);
  const std::vector<TrainedTable> tables = trainee.views();
  const Arrays gradients = clones(work.arrays);
  const std::array views{gradients[0].matrix(), gradients[1].matrix()};
  for (Execution execution : {on_threads(1), on_threads(3)}) {
    Workspace workspace;
    execution.workspace = &workspace;
    const std::function calls = [&] {
      backward(views, work.batches, {}, execution);
      train_step(tables, work.batches, {.rule = Rule::adam}, execution);
    };
    EXPECT_GT(watch_heap(calls).allocations, 0);
    const std::size_t bytes = workspace.bytes();
    for (int round = 0; round < 3; ++round) EXPECT_EQ(watch_heap(calls).allocations, 0);
    EXPECT_EQ(workspace.bytes(), bytes);
    EXPECT_LT(watch_heap([&] { Workspace(std::move(workspace)); }).kept, 0);
  }
}

TEST(Workspace, LeavesNoTraceInLaterCalls) {
  Workspace workspace;
  for (int seed = 0; seed < case_count(100); ++seed) {
    Execution execution = on_threads(1 + seed % 3);
    execution.workspace = &workspace;
    check_random_operation(seed, execution);
  }
}

// Each run of 512 lookups of a hot row has a partial sum in fp32.
TEST(Workspace, TakesUnder32BytesALookupPlusTheSumsOfHotRows) {
  constexpr std::int64_t lookups = 200'000;
  constexpr std::int64_t width = 16;
  const std::vector<float> ones(lookups, 1);
  for (const std::int64_t rows : {3, 1000, 2'000'000}) {
    Random random(rows);
    Ints indices(lookups);
    for (std::int64_t& index : indices) index = random.between(0, rows - 1);
    const TableMemory memory(rows * width * sizeof(bf16));
    const MutableMatrix table(memory.data(), Format::bf16, rows, width);
    const std::int64_t hot_sums = rows == 3 ? (lookups / 512 + rows) * width * 4 : 0;
    for (const std::int64_t length : {1, 20}) {
      const Bags bags = Bags::fixed(lookups / length, length);
      for (const Lookups& call : {Lookups{indices, bags}, Lookups{indices, bags, Pooling::mean},
                                  Lookups{indices, bags, Pooling::sum, ones}}) {
        Workspace workspace;
        Execution execution = on_threads(2);
        execution.workspace = &workspace;
        std::int64_t steps = 0;
        train_step({.weight = table, .steps = &steps}, {call, {ones.data(), bags.count, width, 0}},
                   {}, execution);
        EXPECT_GT(workspace.bytes(), 0);
        EXPECT_LT(workspace.bytes(), 32 * lookups + hot_sums)
            << rows << " rows, bags of " << length << ", pooling "
            << static_cast<int>(call.pooling);
      }
    }
  }
}

}  // namespace
}  // namespace bagjit::test
