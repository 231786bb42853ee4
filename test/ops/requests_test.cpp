// A server's requests: many features, few samples and short bags, prepared and in one call.
#include "support/requests.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

constexpr std::array forms{Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths,
                           Bags::Form::fixed};

Array output_for(const Workload& work) {
  return {work.spec.output, work.spec.bags, work.batches[0].grad_output.width, work.spec.layout};
}

// Narrow and wide, float and quantized.
BagTester five_tables(std::uint64_t seed) {
  return BagTester(seed)
      .tables({{7, 16}, {3, 16}, {40, 64, Format::bf16}, {9, 32, Format::int8}, {5, 19}})
      .features({{0}, {1}, {2}, {3}, {4, Pooling::mean}});
}

// The ends of each feature's share of `bounds`, their neighbours, and one place between.
std::set<std::int64_t> telling_positions(const Ints& bounds) {
  std::set<std::int64_t> positions;
  for (std::size_t f = 0; f + 1 < bounds.size(); ++f) {
    const std::int64_t first = bounds[f];
    const std::int64_t last = bounds[f + 1] - 1;
    for (const std::int64_t position : {first, first + 1, (first + last) / 2, last - 1, last}) {
      if (position >= first && position <= last) positions.insert(position);
    }
  }
  return positions;
}

TEST(Requests, RandomCasesMatchTheModel) {
  const Executions all = every_execution();
  for (int seed = 0; seed < case_count(240); ++seed) {
    Executions some = every_isa();
    some.push_back(all[seed % all.size()]);
    BagTester::random_request(seed).on(some).check_forward();
  }
}

TEST(Requests, EveryBatchUpToTwentyWithEveryPatternOfLengths) {
  for (int bags = 0; bags <= 20; bags += sanitized ? 3 : 1) {
    BagTester tester = five_tables(bags).bags(bags, 3).on(every_isa());
    for (const Lengths lengths :
         {Lengths::ones, Lengths::equal, Lengths::one_odd, Lengths::nearly_one_hot}) {
      tester.lengths(lengths).form(forms[(bags + static_cast<int>(lengths)) % 3]).check_forward();
    }
    tester.form(Bags::Form::fixed).check_forward();
    tester.bags(bags, 1).check_forward();
  }
}

TEST(Requests, FeaturesWithoutPoolingCopyTheirRowsSideBySide) {
  const std::vector<float> wide{-0.0F, 1, 2, 3, 4, 5};
  const std::vector<float> narrow{6, 7};
  const std::vector<Table> tables{Matrix(wide.data(), 3, 2), Matrix(narrow.data(), 2, 1)};
  std::vector<Feature> features{{0, Pooling::none, 2}, {0, Pooling::none}, {1, Pooling::none}};
  const Ints flat{0, 2, 1, 1, 1, 0};
  std::vector<FeatureInput> inputs;
  for (const int first : {0, 2, 4})
    inputs.push_back({std::span(flat).subspan(first, 2), Bags::fixed(2, 1)});
  for (const Execution& execution : every_isa()) {
    for (const Request& request : {Request{flat}, Request{.by_feature = inputs}}) {
      std::vector<float> output(10);
      PreparedForward(tables, features, {}, execution).run(request, {output.data(), 2, 5});
      EXPECT_EQ(output, (std::vector<float>{0, 1, 2, 3, 7, 4, 5, 2, 3, 6}));
      EXPECT_TRUE(std::signbit(output[0]));
    }
  }
  inputs[1].bags = Bags::fixed(2, 0);
  check_refused(ErrorCode::invalid_argument, {"by_feature[1].bags", "length of 1"}, [&] {
    std::vector<float> output(10);
    PreparedForward(tables, features, {}).run({.by_feature = inputs}, {output.data(), 2, 5});
  });
  features[1].pooling = Pooling::sum;
  check_refused(ErrorCode::invalid_argument, {"features[0].pooling"},
                [&] { PreparedForward(tables, features, {}); });
}

TEST(Requests, ThreadsShareALargeOne) {
  for (const Lengths lengths : {Lengths::ones, Lengths::mixed}) {
    for (const Bags::Form form : forms) {
      five_tables(static_cast<int>(form)).bags(1500, 2).lengths(lengths).form(form).check_forward();
    }
  }
}

// Kernels are chosen by a table's size. Row r moves to row r * spread of a mapping that is
// otherwise untouched, which changes no result.
TEST(Requests, TablesOfEverySizeGiveTheSameBits) {
  for (int seed = 0; seed < case_count(60); ++seed) {
    const Workload work(BagTester::random_request(seed)
                            .indices(index_types[1 + seed % 2])
                            .bad_indices(false)
                            .spec());
    if (work.tables.size() > 26) continue;
    Random random(seed);
    std::vector<Buffer> memory;
    std::vector<Table> tables = work.tables;
    Ints spreads;
    for (Table& table : tables) {
      const Array& rows = work.arrays[spreads.size()];
      const std::int64_t stride = std::ssize(rows.row(0));
      const std::int64_t bytes = random.pick({1, 100 << 10, 1 << 20, 8 << 20, 400 << 20});
      const std::int64_t spread = table.row_map || stride == 0
                                      ? 1
                                      : std::max<std::int64_t>(1, bytes / stride / rows.rows());
      spreads.push_back(spread);
      const std::int64_t count = (rows.rows() - 1) * spread + 1;
      std::byte* data = memory.emplace_back(Buffer::untouched(count * stride)).data();
      for (std::int64_t r = 0; r < rows.rows(); ++r) {
        std::ranges::copy(rows.row(r), data + r * spread * stride);
      }
      table.weight = {data, rows.format(), count, rows.width()};
    }
    model::Batch batch = work.model_batches[0];
    for (std::int64_t f = 0; f < std::ssize(batch.features); ++f) {
      Feature& feature = batch.features[f];
      if (feature.padding_idx) *feature.padding_idx *= spreads[feature.table];
      const std::int64_t* bounds = &batch.offsets[f * work.spec.bags];
      for (std::int64_t i = bounds[0]; i < bounds[work.spec.bags]; ++i) {
        batch.indices[i] *= spreads[feature.table];
      }
    }
    const IndexArray indices(batch.indices, work.spec.index_type, Placement::before_guard);
    Lookups lookups = work.batches[0].lookups;
    const Array right = output_for(work);
    forward(work.tables, lookups, right.matrix(), {}, on_threads(1, Isa::portable));
    lookups.indices = indices.view();
    lookups.features = batch.features;
    const Signature signature = signature_of(lookups, work.spec.output);
    const FeatureArrays arrays(batch, signature, Placement::before_guard, seed);

    for (const Isa isa : supported_isas()) {
      const Execution execution = on_threads(1 + seed % 3, isa);
      const PreparedForward prepared(tables, batch.features, signature, execution);
      const Arrays outputs{output_for(work), output_for(work), output_for(work)};
      forward(tables, lookups, outputs[0].matrix(), {}, execution);
      prepared.run(flat_request(lookups), outputs[1].matrix());
      prepared.run(arrays.request(), outputs[2].matrix());
      in_context(text(describe(execution), ", ", describe(work.spec)), [&] {
        for (const Array& output : outputs) output.check_same_bits(right);
      });
    }
  }
}

TEST(Requests, TuningChangesNoBit) {
  for (int seed = 0; seed < case_count(6); ++seed) {
    const Workload work(five_tables(seed).bags(1 + 9 * seed, 4).lengths(Lengths::mixed).spec());
    const Lookups& lookups = work.batches[0].lookups;
    const Signature signature = signature_of(lookups, work.spec.output);
    const FeatureArrays arrays(work.model_batches[0], signature, Placement::before_guard, seed);
    const std::array sample{flat_request(lookups), arrays.request()};
    const PreparedForward plain(work.tables, lookups.features, signature);
    const PreparedForward tuned = plain.tuned(sample);
    EXPECT_EQ(tuned.output_width(), 147);
    for (const Request& request : sample) {
      const Arrays outputs{output_for(work), output_for(work)};
      plain.run(request, outputs[0].matrix());
      tuned.run(request, outputs[1].matrix());
      outputs[1].check_same_bits(outputs[0]);
      outputs[1].check_close(work.pooled[0].output);
    }
  }
}

// One spoiled request at a time, for batches and lengths that meet each kind of kernel.
class BadRequests : public testing::TestWithParam<std::tuple<int, Lengths>> {
 protected:
  void SetUp() override {
    for (const Execution& execution : every_isa()) {
      prepared_.emplace_back(work.tables, lookups.features, signature, execution);
    }
  }

  void check_flat(const Lookups& spoiled, ErrorCode code, const std::string& phrase) const {
    for (std::size_t i = 0; i < prepared_.size(); ++i) {
      const auto one_call = [&] {
        forward(work.tables, spoiled, output_.matrix(), {}, every_isa()[i]);
      };
      check_refused(code, {phrase}, one_call);
      check_same_error(one_call,
                       [&] { prepared_[i].run(flat_request(spoiled), output_.matrix()); });
    }
    output_.check_margins();
  }

  void check_by_feature(const Request& spoiled, ErrorCode code, const std::string& phrase) const {
    for (const PreparedForward& prepared : prepared_) {
      check_refused(code, {phrase}, [&] { prepared.run(spoiled, output_.matrix()); });
    }
    output_.check_margins();
  }

  const std::int64_t bags = std::get<0>(GetParam());
  const Workload work{five_tables(bags).bags(bags, 3).lengths(std::get<1>(GetParam())).spec()};
  const model::Batch& batch = work.model_batches[0];
  const Lookups& lookups = work.batches[0].lookups;
  const Signature signature = signature_of(lookups, Format::fp32);

 private:
  Array output_ = output_for(work);
  std::vector<PreparedForward> prepared_;
};

TEST_P(BadRequests, AnIndexIsNamedWhereverItIs) {
  for (std::int64_t f = 0; f < 5; ++f) {
    const Ints bounds{batch.offsets[f * bags], batch.offsets[(f + 1) * bags]};
    for (const std::int64_t position : telling_positions(bounds)) {
      for (const std::int64_t bad : Ints{work.tables[f].weight.rows, -1, 1LL << 32}) {
        model::Batch spoiled = batch;
        spoiled.indices[position] = bad;
        const IndexArray indices(spoiled.indices, IndexType::int64, Placement::before_guard);
        Lookups flat = lookups;
        flat.indices = indices.view();
        check_flat(flat, ErrorCode::bad_index, text("indices[", position, "] = ", bad));
        const FeatureArrays arrays(spoiled, signature, Placement::before_guard, position);
        check_by_feature(arrays.request(), ErrorCode::bad_index,
                         text("indices[", position - bounds[0], "] = ", bad));
      }
    }
  }
}

TEST_P(BadRequests, AnOffsetOrALengthIsNamedWhereverItIs) {
  // Calls check(bags, phrase) with each fault at each of the positions that the form has.
  const auto spoil = [](const Ints& offsets, const Ints& bounds, const auto& check) {
    for (const Bags::Form form : {Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths}) {
      const bool lengths = form == Bags::Form::lengths;
      for (const std::int64_t at : telling_positions(bounds)) {
        const std::int64_t too_low = lengths || at == 0 ? -1 : offsets[at - 1] - 1;
        for (const std::int64_t bad :
             Ints{too_low, offsets.back() + 2, offsets[at] + (1LL << 32)}) {
          Ints values = bag_values(form, offsets);
          if (at == std::ssize(values)) continue;
          values[at] = bad;
          const IndexArray array(values, IndexType::int64, Placement::before_guard);
          check(Bags{form, array.view()}, text(lengths ? "lengths[" : "offsets[", at, "] = ", bad));
        }
      }
    }
  };
  spoil(batch.offsets, {0, bags, 2 * bags, 4 * bags, 5 * bags + 1},
        [&](const Bags& spoiled, const std::string& phrase) {
          Lookups flat = lookups;
          flat.bags = spoiled;
          check_flat(flat, ErrorCode::invalid_argument, phrase);
        });
  for (const std::int64_t f : {0, 2, 4}) {
    Ints offsets(&batch.offsets[f * bags], &batch.offsets[(f + 1) * bags] + 1);
    for (std::int64_t& offset : offsets) offset -= batch.offsets[f * bags];
    FeatureArrays arrays(batch, signature, Placement::before_guard, f);
    spoil(offsets, {0, bags + 1}, [&](const Bags& spoiled, const std::string& phrase) {
      arrays.inputs[f].bags = spoiled;
      check_by_feature(arrays.request(), ErrorCode::invalid_argument, phrase);
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Requests, BadRequests,
                         testing::Combine(testing::Values(1, 2, 21),
                                          testing::Values(Lengths::ones, Lengths::equal,
                                                          Lengths::random)));

}  // namespace
}  // namespace bagjit::test
