// Bad input gets one clear error, touches nothing out of bounds and changes no table.
#include <gtest/gtest.h>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/requests.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

// A prepared operation words a fault of the batch as the one-call form does. It meets a fault of
// the settings when it is made, and names the feature.
enum class Fault { batch, settings };

// Gives the lookups to every operation that takes them. Whatever must not change is read-only.
void check_all_refuse(const Lookups& lookups, std::int64_t bags, ErrorCode code,
                      const std::vector<std::string>& phrases, Fault fault = Fault::batch) {
  const Array table = powers_of_two().seal();
  const Table readable = table.matrix();
  const Array grad_output = uniform_rows(Format::fp32, Values(bags, 1)).seal();
  const std::vector<std::int32_t> winners(bags * example_width);
  const Batch batch{lookups, grad_output.matrix(), winners};
  const Array output(Format::fp32, bags, example_width);
  const Array grad_weights(Format::fp32, 1, lookups.indices.size);
  const Array values(Format::fp32, 5, example_width);
  Ints rows(5);
  SparseGradient sparse{.table_rows = 5, .rows = rows, .values = values.matrix()};
  Trainee trainee({table}, Rule::adam);
  for (const Array& array : trainee.arrays) array.seal();

  for (const Execution& execution : every_execution()) {
    const auto refused = [&](const char* operation, const std::function<void()>& call) {
      in_context(text(operation, ", pooling ", static_cast<int>(lookups.pooling), ", ",
                      describe(execution)),
                 [&] { check_refused(code, phrases, call); });
    };
    const auto refused_alike = [&](const char* operation, const std::function<void()>& one_call,
                                   const std::function<void()>& prepared) {
      refused(operation, one_call);
      if (fault == Fault::settings) return;
      refused(operation, prepared);
      if (fault == Fault::batch) check_same_error(one_call, prepared);
    };
    refused_alike(
        "forward", [&] { forward(readable, lookups, output.matrix(), {}, execution); },
        [&] {
          PreparedForward({&readable, 1}, features_of(lookups), signature_of(lookups, Format::fp32),
                          execution)
              .run(flat_request(lookups), output.matrix());
        });
    refused("renorm", [&] { renorm(table.matrix(), lookups, {}, execution); });
    refused("backward", [&] { backward(table.matrix(), batch, {.accumulate = true}, execution); });
    refused("sparse", [&] { sparse_backward(sparse, batch, {}, execution); });
    refused_alike(
        "train",
        [&] {
          trainee.step({&batch, 1}, {.rule = Rule::adam}, execution);
        },
        [&] {
          PreparedTraining(trainee.views(), features_of(lookups), {.rule = Rule::adam},
                           signature_of(lookups, Format::fp32), execution)
              .step(flat_request(lookups), batch.grad_output, {.winners = winners});
        });
    if (lookups.pooling != Pooling::sum) continue;
    refused("sample weights", [&] {
      sample_weights_backward(table.matrix(), batch, grad_weights.vector(), execution);
    });
  }
  EXPECT_EQ(trainee.steps, Ints{0});
  output.check_margins();
}

TEST(Arguments, ABadIndexIsNamedInEveryMode) {
  for (const Pooling pooling : poolings) {
    for (const std::int64_t bad : Ints{5, -1, (1LL << 32) + 1, INT64_MIN}) {
      const IndexArray indices({0, 1, 2, bad}, IndexType::int64, Placement::before_guard);
      check_all_refuse({.indices = indices.view(), .bags = Bags::fixed(4, 1), .pooling = pooling},
                       4, ErrorCode::bad_index, {text("indices[3] = ", bad), "[0, 5)"});
    }
  }
}

TEST(Arguments, NarrowNegativeIndicesKeepTheirSign) {
  for (const IndexType type : {IndexType::int16, IndexType::int32}) {
    const IndexArray indices({-32768, 1}, type, Placement::after_guard);
    check_all_refuse({.indices = indices.view(), .bags = Bags::fixed(1, 2)}, 1,
                     ErrorCode::bad_index, {"indices[0] = -32768"});
  }
}

TEST(Arguments, TheFirstBadIndexIsNamedOnAnyNumberOfThreads) {
  Ints indices(40'000, 2);
  indices[27'001] = 9;
  indices[39'999] = 7;
  check_all_refuse({.indices = indices, .bags = Bags::fixed(2000, 20)}, 2000, ErrorCode::bad_index,
                   {"indices[27001] = 9"});
}

TEST(Arguments, BadBagsAreNamed) {
  const IndexArray indices({0, 1, 2, 3}, IndexType::int64, Placement::before_guard);
  const auto check = [&](Bags::Form form, const Ints& values, const std::string& phrase) {
    const IndexArray array(values, IndexType::int64, Placement::before_guard);
    const std::int64_t bags = std::ssize(values) - (form == Bags::Form::offsets ? 1 : 0);
    for (const Pooling pooling : {Pooling::sum, Pooling::mean, Pooling::max}) {
      check_all_refuse({indices.view(), {form, array.view()}, pooling}, bags, invalid, {phrase});
    }
  };
  check(Bags::Form::starts, {0, 3, 1}, "[2] = 1");
  check(Bags::Form::starts, {0, 5}, "[1] = 5");
  check(Bags::Form::starts, {1, 2}, "[0] = 1");
  check(Bags::Form::offsets, {0, 3, 1, 4}, "offsets[2] = 1");
  check(Bags::Form::offsets, {0, 2, 5}, "offsets[2] = 5");
  check(Bags::Form::offsets, {0, -1, 4}, "offsets[1] = -1");
  check(Bags::Form::offsets, {-1, 2}, "offsets[0] = -1");
  check(Bags::Form::offsets, {0, (1LL << 32) + 2}, "offsets[1] = 4294967298");
  check(Bags::Form::lengths, {2, -1, 3}, "lengths[1] = -1");
  check(Bags::Form::lengths, {2, 3}, "lengths[1] = 3");
  check(Bags::Form::lengths, {1, INT64_MAX, INT64_MAX}, "lengths[1]");
  check_all_refuse({indices.view(), Bags::fixed(2, 3)}, 2, invalid, {"bags"});
  check_all_refuse({indices.view(), Bags::fixed(2, -1)}, 2, invalid, {"bags"});
  check_all_refuse({indices.view(), Bags::fixed(4, 1LL << 62)}, 4, invalid, {"bags"});
}

TEST(Arguments, BadLookupSettingsAreNamed) {
  const Ints indices{0, 1};
  const Bags bags = Bags::fixed(1, 2);
  const std::vector<float> one{1};
  const std::vector<float> two{1, 1};
  check_all_refuse({indices, bags, Pooling::sum, one}, 1, invalid, {"sample_weights"});
  check_all_refuse({indices, bags, Pooling::mean, two}, 1, invalid, {"sample_weights"},
                   Fault::settings);
  check_all_refuse({indices, bags, static_cast<Pooling>(9)}, 1, invalid, {"pooling"},
                   Fault::settings);
  check_all_refuse({.indices = indices, .bags = bags, .padding_idx = 5}, 1, invalid,
                   {"padding_idx = 5"}, Fault::settings);
  check_all_refuse({.indices = indices, .bags = bags, .table = 1}, 1, invalid, {"table = 1"},
                   Fault::settings);
  check_all_refuse({Indices(nullptr, IndexType::int32, 2), bags}, 1, invalid, {"indices"});
}

TEST(Arguments, BadFeaturesAreNamed) {
  const Array table = powers_of_two();
  const Array output(Format::fp32, 1, 2 * example_width);
  const Ints indices{0, 1, 2};
  const auto check = [&](const std::vector<Feature>& features, int bags, const char* phrase) {
    check_refused(invalid, {phrase}, [&] {
      forward(table.matrix(),
              {.indices = indices, .bags = Bags::fixed(bags, 1), .features = features},
              output.matrix());
    });
  };
  check({{}, {.table = 1}}, 2, "features[1].table = 1");
  check({{}, {.table = -1}}, 2, "features[1].table = -1");
  check({{}, {.pooling = Pooling::none}}, 2, "features[1].pooling");
  check({{.padding_idx = 5}, {}}, 2, "features[0].padding_idx = 5");
  check({{}, {}}, 3, "features");
}

TEST(Arguments, BadShapesAreNamed) {
  const Array table = powers_of_two();
  const Array output(Format::fp32, 2, example_width);
  const Ints indices{0, 1};
  const Lookups lookups{indices, Bags::fixed(2, 1)};
  const auto check = [&](ErrorCode code, const char* phrase,
                         const std::function<void(MutableMatrix&, MutableMatrix&)>& spoil) {
    MutableMatrix weight = table.matrix();
    MutableMatrix out = output.matrix();
    spoil(weight, out);
    check_refused(code, {phrase}, [&] { forward(weight, lookups, out); });
  };
  using M = MutableMatrix&;
  check(invalid, "output", [](M, M out) { out.rows = 1; });
  check(invalid, "output", [](M, M out) { out.width -= 1; });
  check(invalid, "output", [](M, M out) { out.stride_bytes = 0; });
  check(invalid, "output", [](M, M out) { out.data = nullptr; });
  check(invalid, "output", [](M, M out) { out.format = Format::int8; });
  check(invalid, "overlap", [](M weight, M out) { out.data = weight.data; });
  check(invalid, "table", [](M weight, M) { weight.data = nullptr; });
  check(invalid, "table", [](M weight, M) { weight.rows = -1; });
  check(invalid, "table", [](M weight, M) { weight.stride_bytes = -4; });
  check(invalid, "table", [](M weight, M) { weight.format = static_cast<Format>(99); });
  check(ErrorCode::too_large, "table", [](M weight, M) { weight.rows = max_rows + 1; });
  check(ErrorCode::too_large, "table", [](M weight, M) { weight.width = max_width + 1; });
  check(ErrorCode::too_large, "table", [](M weight, M) { weight.stride_bytes = INT64_MAX / 2; });
  check_refused(ErrorCode::too_large, {"indices"}, [&] {
    forward(table.matrix(),
            {Indices(indices.data(), IndexType::int64, max_lookups + 1), lookups.bags},
            output.matrix());
  });
}

TEST(Arguments, BadGradientsAreNamed) {
  const Array table = powers_of_two().seal();
  const Array grad_output = uniform_rows(Format::fp32, {1, 1});
  const Ints indices{0, 1};
  const Batch batch{{indices, Bags::fixed(2, 1)}, grad_output.matrix()};
  check_refused(invalid, {"grad_output"}, [&] {
    backward(table.matrix(), {{indices, Bags::fixed(1, 2)}, grad_output.matrix()});
  });
  check_refused(invalid, {"winners"}, [&] {
    backward(table.matrix(), {{indices, Bags::fixed(2, 1), Pooling::max}, grad_output.matrix()});
  });
  Ints rows(1);
  const Array values(Format::fp32, 1, example_width);
  SparseGradient sparse{.table_rows = 5, .rows = rows, .values = values.matrix()};
  check_refused(invalid, {"rows"}, [&] { sparse_backward(sparse, batch); });
  check_refused(invalid, {"accumulate"},
                [&] { sparse_backward(sparse, batch, {.accumulate = true}); });
  check_refused(invalid, {"max_norm"},
                [&] { renorm(table.matrix(), batch.lookups, {.max_norm = NAN}); });
  check_refused(invalid, {"norm_type"},
                [&] { renorm(table.matrix(), batch.lookups, {.norm_type = 0}); });
}

TEST(Arguments, BadOptimizersAndStateAreNamed) {
  Trainee trainee({powers_of_two()}, Rule::adam);
  for (const Array& array : trainee.arrays) array.seal();
  const Array grad_output = uniform_rows(Format::fp32, {1});
  const Ints indices{0};
  const Batch batch{{indices, Bags::fixed(1, 1)}, grad_output.matrix()};
  const auto check = [&](const char* phrase,
                         const std::function<void(TrainedTable&, Optimizer&)>& spoil) {
    TrainedTable table = trainee.views()[0];
    Optimizer optimizer{.rule = Rule::adam};
    spoil(table, optimizer);
    check_refused(invalid, {phrase}, [&] { train_step(table, batch, optimizer); });
  };
  using T = TrainedTable&;
  using O = Optimizer&;
  check("lr", [](T, O o) { o.lr = NAN; });
  check("eps", [](T, O o) { o.eps = -1; });
  check("beta1", [](T, O o) { o.beta1 = 1; });
  check("beta2", [](T, O o) { o.beta2 = -0.1; });
  check("clip", [](T, O o) { o.clip = -1; });
  check("max_row_norm", [](T, O o) { o.max_row_norm = -1; });
  check("rule", [](T, O o) { o.rule = static_cast<Rule>(8); });
  check("first_moment", [](T t, O) { t.first_moment = {}; });
  check("second_moment", [](T t, O) { t.second_moment = t.second_moment.first(5); });
  check("overlap", [](T t, O) { t.second_moment = t.first_moment; });
  check("steps", [](T t, O) { t.steps = nullptr; });
  check("fp64", [](T t, O) { t.weight.format = Format::fp64; });
  EXPECT_EQ(trainee.steps, Ints{0});
}

// The fault is in the last lookup of the last table of the last batch.
TEST(Arguments, ALateFaultChangesNoTable) {
  const Workload work(BagTester()
                          .tables({{}, {.format = Format::bf16}})
                          .features({{.table = 0}, {.table = 1}})
                          .form(Bags::Form::fixed)
                          .bags(1000, 10)
                          .batches(2)
                          .spec());
  Ints indices = work.model_batches[1].indices;
  indices.back() = 23;
  std::vector<Batch> batches = work.batches;
  batches[1].lookups.indices = indices;
  const std::vector gradients{work.arrays[0].matrix(), work.arrays[1].matrix()};
  for (const Rule rule : rules) {
    Trainee trainee(work.arrays, rule);
    for (const Array& array : trainee.arrays) array.seal();
    for (const Execution& execution : every_execution()) {
      check_refused(ErrorCode::bad_index, {"indices[19999] = 23"},
                    [&] { trainee.step(batches, {.rule = rule}, execution); });
      check_refused(ErrorCode::bad_index, {"indices[19999] = 23"},
                    [&] { backward(gradients, batches, {.accumulate = true}, execution); });
    }
    EXPECT_EQ(trainee.steps, (Ints{0, 0}));
  }
}

TEST(Arguments, BadExecutionsAreNamed) {
  const Array input = powers_of_two();
  const Array output(Format::fp32, 1, example_width);
  const Ints indices{0};
  const auto check = [&](const Execution& execution, const char* phrase) {
    check_refused(invalid, {phrase}, [&] {
      forward(input.matrix(), {indices, Bags::fixed(1, 1)}, output.matrix(), {}, execution);
    });
  };
  check({.threads = -1}, "threads = -1");
  check({.prefetch = Prefetch{.distance = 1025}}, "1025");
  check({.prefetch = Prefetch{.distance = -1}}, "distance");
}

}  // namespace
}  // namespace bagjit::test
