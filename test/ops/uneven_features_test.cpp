// A batch size for each feature, and sample weights by position. Both must give the bits of calls
// on one feature at a time, with a weight for each lookup.
#include <gtest/gtest.h>

#include <deque>

#include "bagjit/bagjit.hpp"
#include "support/examples.hpp"
#include "support/requests.hpp"

namespace bagjit::test {
namespace {

constexpr std::int64_t table_rows = 50;
constexpr std::int64_t positions = 6;

std::vector<float> random_floats(Random& random, std::int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.uniform());
  return values;
}

// One feature with its own table and arrays.
struct Single {
  Single(Random& random, std::int64_t bags, bool weighted)
      : width(random.chance(0.1) ? 0 : random.width()),
        table(random_floats(random, table_rows * width)),
        gradient(random_floats(random, bags * width)),
        by_position(random_floats(random, positions)) {
    feature.weighted = weighted && random.chance(0.8);
    if (!feature.weighted)
      feature.pooling = random.pick({Pooling::sum, Pooling::mean, Pooling::max});
    if (random.chance(0.3)) feature.padding_idx = 0;
    const std::int64_t common = random.pick<std::int64_t>({-1, -1, 1, positions});
    for (std::int64_t bag = 0; bag < bags; ++bag) {
      lengths.push_back(common >= 0 ? common : random.between(0, positions));
      for (std::int64_t place = 0; place < lengths.back(); ++place) {
        indices.push_back(random.between(random.chance(0.02) ? -1 : 0, table_rows - 1));
        by_lookup.push_back(by_position[place]);
      }
    }
    winners.resize(gradient.size());
    output.resize(gradient.size());
    forward(matrix(), lookups(), {output.data(), bags, width}, {winners});
  }

  [[nodiscard]] Matrix matrix() const { return {table.data(), table_rows, width}; }
  [[nodiscard]] Lookups lookups() const {
    return {indices,
            Bags::lengths(lengths),
            feature.pooling,
            feature.weighted ? Vector(by_lookup) : Vector{},
            feature.padding_idx,
            true};
  }
  [[nodiscard]] Batch batch() const {
    return {lookups(), {gradient.data(), std::ssize(lengths), width}, winners};
  }

  std::int64_t width;
  std::vector<float> table, gradient, by_position, by_lookup, output;
  std::vector<std::int32_t> winners;
  Feature feature;
  Ints indices, lengths;
};

// Several such features as one call.
class Joined {
 public:
  Joined(std::uint64_t seed, bool varies, bool weighted) : varies_(varies), weighted_(weighted) {
    Random random(seed);
    const std::int64_t count = random.pick<std::int64_t>({1, 2, 5, 70});
    const std::int64_t most = count == 5 ? 400 : 4;  // enough for several threads
    const std::int64_t batch = random.between(0, most);
    for (std::int64_t f = 0; f < count; ++f) {
      sizes.push_back(varies ? random.between(0, most) : batch);
      const Single& single = singles.emplace_back(random, sizes.back(), weighted);
      features.emplace_back(single.feature).table = f;
      tables.emplace_back(single.matrix());
      indices.insert(indices.end(), single.indices.begin(), single.indices.end());
      for (const std::int64_t length : single.lengths) offsets.push_back(offsets.back() + length);
      weights.insert(weights.end(), single.by_position.begin(), single.by_position.end());
      inputs.push_back({single.indices, Bags::lengths(single.lengths),
                        weighted ? Vector(single.by_position) : Vector{}});
      width += (varies ? sizes.back() : 1) * single.width;
    }
    rows = varies ? 1 : batch;
    form_ = random.pick({Bags::Form::offsets, Bags::Form::starts, Bags::Form::lengths});
    bag_values_ = bag_values(form_, offsets);
    gradient = laid_out(&Single::gradient);
    winners = laid_out(&Single::winners);
  }

  template <class T>
  [[nodiscard]] std::vector<T> laid_out(std::vector<T> Single::*part) const {
    std::vector<T> whole;
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const Single& single : singles) {
        const std::span<const T> all(single.*part);
        const auto own = varies_ ? all : all.subspan(row * single.width, single.width);
        whole.insert(whole.end(), own.begin(), own.end());
      }
    }
    return whole;
  }
  [[nodiscard]] Lookups lookups() const {
    return {.indices = indices,
            .bags = {form_, bag_values_},
            .sample_weights = weighted_ ? Vector(weights) : Vector{},
            .skip_bad_indices = true,
            .features = features,
            .batch_sizes = std::span(sizes).first(varies_ ? sizes.size() : 0),
            .weights_by_position = weighted_};
  }
  [[nodiscard]] Batch batch() const { return {lookups(), {gradient.data(), rows, width}, winners}; }
  [[nodiscard]] Signature signature() const {
    Signature made{.skip_bad_indices = true, .winners = true, .weights_by_position = weighted_};
    if (weighted_) made.sample_weights = Format::fp32;
    return made;
  }
  [[nodiscard]] std::array<Request, 2> requests() const {
    const Lookups flat = lookups();
    return {{{flat.indices, flat.bags, flat.sample_weights, {}, flat.batch_sizes},
             {.by_feature = inputs, .batch_sizes = flat.batch_sizes}}};
  }

  std::deque<Single> singles;
  std::vector<Table> tables;
  std::vector<Feature> features;
  std::vector<FeatureInput> inputs;
  Ints sizes, indices, offsets{0};
  std::vector<float> weights, gradient;
  std::vector<std::int32_t> winners;
  std::int64_t rows = 0;
  std::int64_t width = 0;

 private:
  bool varies_;
  bool weighted_;
  Bags::Form form_;
  Ints bag_values_;
};

// Each seed takes the next execution.
void for_cases(const std::function<void(const Joined&, const Execution&)>& check) {
  const auto executions = every_execution();
  for (std::uint64_t seed = 0; seed < 36; ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    check(Joined(seed, seed % 3 != 0, seed % 3 != 1), executions[seed / 3 % executions.size()]);
  }
}

TEST(UnevenFeatures, PoolAsEachAloneDoes) {
  for_cases([](const Joined& joined, Execution execution) {
    const auto check = [&](const auto& pool) {
      std::vector<float> output(joined.gradient.size(), 7);
      std::vector<std::int32_t> winners(output.size());
      pool(MutableMatrix(output.data(), joined.rows, joined.width), ForwardOptions{winners});
      EXPECT_TRUE(output == joined.laid_out(&Single::output));
      EXPECT_TRUE(winners == joined.winners);
    };
    check(
        [&](auto... results) { forward(joined.tables, joined.lookups(), results..., execution); });
    execution.workspace = nullptr;
    const PreparedForward prepared(joined.tables, joined.features, joined.signature(), execution);
    for (const Request& request : joined.requests())
      check([&](auto... results) { prepared.run(request, results...); });
  });
}

TEST(UnevenFeatures, TrainAsEachAloneDoes) {
  for_cases([](const Joined& joined, Execution execution) {
    const Optimizer optimizer{.lr = 0.5};
    std::int64_t steps = 0;
    const auto check = [&](const auto& step) {
      std::deque<std::vector<float>> copies;
      std::vector<std::int64_t> counts(joined.singles.size());
      std::vector<TrainedTable> tables;
      for (const Single& single : joined.singles) {
        tables.push_back(
            {.weight = {copies.emplace_back(single.table).data(), table_rows, single.width},
             .steps = &counts[tables.size()]});
      }
      step(tables);
      for (std::size_t f = 0; const Single& single : joined.singles) {
        std::vector<float> alone = single.table;
        train_step({.weight = {alone.data(), table_rows, single.width}, .steps = &steps},
                   single.batch(), optimizer);
        EXPECT_TRUE(alone == copies[f++]);
      }
    };
    const Batch batch = joined.batch();
    check([&](const auto& tables) { train_step(tables, {&batch, 1}, optimizer, execution); });
    execution.workspace = nullptr;
    for (const Request& request : joined.requests()) {
      check([&](const auto& tables) {
        PreparedTraining(tables, joined.features, optimizer, joined.signature(), execution)
            .step(request, batch.grad_output, {.winners = batch.winners});
      });
    }
  });
}

TEST(UnevenFeatures, PositionWeightsGetTheSumOfTheirLookupsGradients) {
  for_cases([](const Joined& joined, const Execution& execution) {
    if (!joined.lookups().weights_by_position) return;
    std::vector<Matrix> tables;
    std::vector<float> expected;
    for (const Single& single : joined.singles) {
      tables.push_back(single.matrix());
      std::array<float, positions> sums{};
      std::vector<float> by_lookup(single.indices.size());
      if (single.feature.weighted)
        sample_weights_backward(tables.back(), single.batch(), by_lookup);
      for (auto next = by_lookup.begin(); const std::int64_t length : single.lengths) {
        for (std::int64_t place = 0; place < length; ++place) sums[place] += *next++;
      }
      expected.insert(expected.end(), sums.begin(), sums.end());
    }
    std::vector<float> actual(expected.size(), 7);
    sample_weights_backward(tables, joined.batch(), actual, execution);
    EXPECT_EQ(actual, expected);
  });
}

// Two features on a table of 1, 2, 4, 8 and 16: bags {0, 1} and {2}, and then {3, 4}.
class UnevenExample : public testing::Test {
 protected:
  void check_both_refuse(const std::vector<std::string>& phrases) {
    const std::array<float, 5> before = table;
    std::int64_t steps = 0;
    check_refused(ErrorCode::invalid_argument, phrases, [&] {
      forward(Matrix(table.data(), 5, 1), lookups, {output.data(), 1, 3});
    });
    check_refused(ErrorCode::invalid_argument, phrases, [&] {
      train_step({.weight = {table.data(), 5, 1}, .steps = &steps},
                 {lookups, {output.data(), 1, 3}}, {});
    });
    EXPECT_EQ(table, before);
  }

  std::array<float, 5> table{1, 2, 4, 8, 16};
  std::array<float, 3> output{1, 1, 1};
  std::vector<float> weights{10, 100, 0.5, 0.25};
  Ints indices{0, 1, 2, 3, 4}, lengths{2, 1, 2}, sizes{2, 1};
  std::array<Feature, 2> features{};
  Lookups lookups{.indices = indices,
                  .bags = Bags::lengths(lengths),
                  .sample_weights = weights,
                  .features = features,
                  .batch_sizes = sizes,
                  .weights_by_position = true};
};

TEST_F(UnevenExample, WeighsBf16RowsOfEveryWidthWithinTheirArrays) {
  for (const std::int64_t width : {1, 37, 600}) {
    const Array rows = uniform_rows(Format::bf16, {1, 2, 4, 8, 16}, width);
    const Array guarded(Format::fp16, {{10, 100, 0.5, 0.25}}, 4);
    lookups.sample_weights = guarded.seal().vector();
    for (const Execution& execution : every_execution()) {
      const Array pooled(Format::bf16, 1, 3 * width);
      forward(rows.matrix(), lookups, pooled.matrix(), {}, execution);
      EXPECT_EQ((Values{pooled.at(0, 0), pooled.at(0, width), pooled.at(0, 3 * width - 1)}),
                (Values{210, 40, 8}));
    }
  }
}

TEST_F(UnevenExample, RefusesABagLongerThanItsWeights) {
  lengths = {1, 1, 3};
  check_both_refuse({"bags[2] has 3 lookups", "at most 2"});
}

TEST_F(UnevenExample, RefusesWeightsThatDoNotDivideOrAreMissing) {
  lookups.sample_weights.size = 3;
  check_both_refuse({"sample_weights.size = 3", "2 features"});
  lookups.sample_weights = {};
  check_both_refuse({"weights_by_position", "without sample_weights"});
}

TEST_F(UnevenExample, RefusesBatchSizesThatDoNotFit) {
  sizes = {2, 2};
  check_both_refuse({"bags: there are 3", "batch_sizes asks for 4"});
  sizes = {4, -1};
  check_both_refuse({"batch_sizes holds -1"});
  lookups.batch_sizes = std::span(sizes).first(1);
  check_both_refuse({"batch_sizes.size = 1", "one for each feature"});
}

}  // namespace
}  // namespace bagjit::test
