// Raw ids: the id map, plain hashing, and lookups that go through either.
#include <gtest/gtest.h>

#include <map>
#include <numeric>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"
#include "support/training.hpp"

namespace bagjit::test {
namespace {

// What the manual says of an IdMap that never forgets a sighting.
class PlainMap {
 public:
  PlainMap(std::int64_t capacity, int after) : capacity_(capacity), after_(after) {}

  [[nodiscard]] Ints find(const Ints& lookups, std::int64_t padding) const {
    Ints rows;
    for (const std::int64_t id : lookups) {
      const auto found = std::ranges::find(ids, id);
      rows.push_back(id == padding ? padding_row
                                   : (found == ids.end() ? no_row : found - ids.begin()));
    }
    return rows;
  }

  // Returns the rows that got a new id.
  Ints admit(const Ints& lookups, std::int64_t padding) {
    for (const std::int64_t row : find(lookups, padding)) {
      if (row >= 0) last_used_[row] = step;
      counts.hits += row >= 0 ? 1 : 0;
      counts.misses += row == no_row ? 1 : 0;
    }
    Ints fresh;
    for (const std::int64_t id : lookups) {
      if (find({id}, padding)[0] != no_row || ++seen_[id] < after_) continue;
      seen_.erase(id);
      if (std::ssize(ids) < capacity_) {
        ids.push_back(id);
        last_used_.push_back(-1);
      } else {
        ++counts.evictions;
      }
      const std::int64_t row = std::ranges::min_element(last_used_) - last_used_.begin();
      ids[row] = id;
      last_used_[row] = step;
      fresh.push_back(row);
      ++counts.admissions;
    }
    return fresh;
  }

  Ints ids;
  IdCounts counts;
  std::int64_t step = 0;

 private:
  std::int64_t capacity_;
  int after_;
  Ints last_used_;
  std::map<std::int64_t, int> seen_;
};

Ints listed(std::span<const std::int64_t> values) { return {values.begin(), values.end()}; }
Ints listed(const IdCounts& c) { return {c.hits, c.misses, c.admissions, c.evictions}; }

Ints state_of(const IdMap& map) {
  Ints state(map.state_size());
  map.save(state);
  return state;
}

Ints found(const IdMap& map, const Ints& ids, const IdOptions& options = {}) {
  Ints rows(ids.size());
  map.find(ids, rows, options);
  return rows;
}

Ints admitted(IdMap& map, const Ints& ids) {
  Ints rows(ids.size());
  map.admit(ids, rows);
  return rows;
}

// From so many distinct ones, scattered over 64 bits. The first few are those that a map might
// reserve.
Ints draw_ids(Random& random, std::int64_t count, std::int64_t distinct) {
  const Ints edges{0, -1, -2, INT64_MIN, INT64_MAX, std::int64_t{1} << 32};
  Ints ids(count);
  for (std::int64_t& id : ids) {
    const std::int64_t k = random.between(0, distinct - 1);
    id = k < std::ssize(edges) ? edges[k] : static_cast<std::int64_t>(Random(k).next());
  }
  return ids;
}

TEST(IdMap, FollowsAPlainModelThroughAdmissionEvictionAndReloading) {
  for (int seed = 0; seed < case_count(40); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t capacity = random.pick({2, 3, 7, 40, 150});
    const int after = random.pick({1, 1, 2, 3});
    IdMap map(capacity, {after, after == 1 ? std::nullopt : std::optional<std::int64_t>(8000)});
    PlainMap plain(capacity, after);
    for (; plain.step < 60; ++plain.step, map.end_step()) {
      for (int call = 0; call < 2; ++call) {
        const Ints ids = draw_ids(random, random.between(0, capacity / 2), 3 * capacity);
        Ints rows(ids.size());
        ASSERT_EQ(listed(map.admit(ids, rows, {.padding_id = -2})), plain.admit(ids, -2));
        ASSERT_EQ(rows, plain.find(ids, -2));
        if (random.chance(0.05)) map = IdMap::load(state_of(map));
      }
    }
    EXPECT_EQ(listed(map.ids()), plain.ids);
    EXPECT_EQ(listed(map.counts()), listed(plain.counts));
    const Ints ids = draw_ids(random, 700, 4 * capacity);
    EXPECT_EQ(found(map, ids, {.padding_id = 0}), plain.find(ids, 0));
    if (capacity > 3) {
      EXPECT_GT(plain.counts.evictions, 0);
    }
  }
}

TEST(IdMap, EveryExecutionLeavesTheSameRowsAndState) {
  Ints first;
  for (const Execution& execution : every_execution()) {
    if (execution.isa != Isa::portable) continue;
    Random random(1);
    IdMap map(16'000, {.after = 2, .counters = 8000});
    Ints history;
    for (int step = 0; step < 8; ++step, map.end_step()) {
      Ints rows(20'000);
      map.admit(draw_ids(random, std::ssize(rows), 30'000), rows, {}, execution);
      history.insert(history.end(), rows.begin(), rows.end());
      map.find(draw_ids(random, std::ssize(rows), 30'000), rows, {}, execution);
      history.insert(history.end(), rows.begin(), rows.end());
    }
    EXPECT_GT(map.counts().evictions, 0);
    const Ints state = state_of(map);
    history.insert(history.end(), state.begin(), state.end());
    if (first.empty()) first = history;
    EXPECT_TRUE(history == first) << describe(execution);
  }
}

TEST(IdMap, RegularIdsFillALargeMapWithinItsBytes) {
  const std::int64_t capacity = 300'000;
  for (const int shift : {0, 32}) {
    IdMap map(capacity);
    Ints ids(1000);
    for (std::int64_t first = 0; first < 2 * capacity; first += 1000, map.end_step()) {
      for (std::int64_t i = 0; i < 1000; ++i) ids[i] = (first + i) << shift;
      ASSERT_EQ(admitted(map, ids).back(), (first + 999) % capacity);
    }
    Ints rows(capacity);
    std::iota(rows.begin(), rows.end(), 0);
    EXPECT_TRUE(found(map, listed(map.ids())) == rows);
    EXPECT_EQ(found(map, {0, (capacity - 1) << shift}), (Ints{no_row, no_row}));
    EXPECT_LE(map.bytes(), 32 * capacity);
  }
}

TEST(IdMap, AStepWithTooManyIdsIsRefusedAndChangesNothing) {
  for (const int after : {1, 2}) {
    IdMap map(4, {.after = after});
    admitted(map, {10, 11, 12, 10, 11, 12});
    map.end_step();
    admitted(map, {10, 13, 13});
    const Ints before = state_of(map);
    const Ints too_many{14, 11, 15, 14};
    const std::vector<std::string> phrases{"5 distinct ids", "2 of them", "at most 4"};
    check_refused(ErrorCode::too_large, phrases, [&] { map.require_room(too_many); });
    check_refused(ErrorCode::too_large, phrases, [&] { admitted(map, too_many); });
    EXPECT_EQ(state_of(map), before);
    map.require_room(too_many, {.padding_id = 15});
    EXPECT_EQ(admitted(map, {14, 11, 10, 14, 14}), (Ints{2, 1, 0, 2, 2}));
  }
}

TEST(IdMap, FullCountersAdmitAnIdLateButNeverEarly) {
  IdMap map(1000, {.after = 2, .counters = 8});
  Ints ids(500);
  std::iota(ids.begin(), ids.end(), 0);
  for (int pass = 0; pass < 2; ++pass) EXPECT_EQ(admitted(map, ids), Ints(500, no_row));
  EXPECT_EQ(admitted(map, {499, 3}), (Ints{0, no_row}));
}

TEST(IdMap, EvictionKeepsItsOrderWhenTheCountOfStepsWraps) {
  IdMap map(3);
  Ints state = state_of(map);
  state[5] = UINT32_MAX - 2;  // the step
  map = IdMap::load(state);
  for (const std::int64_t id : {10, 11, 12, 10}) {
    admitted(map, {id});
    map.end_step();
  }
  EXPECT_EQ(admitted(map, {13, 14, 15}), (Ints{1, 2, 0}));
}

TEST(IdMap, AnAttachedStateFollowsEveryCall) {
  Random random(1);
  IdMap own(16, {.after = 2});
  Ints memory = state_of(own);
  IdMap attached = IdMap::attach(memory);
  for (int call = 0; call < 100; ++call) {
    const Ints ids = draw_ids(random, 6, 30);
    ASSERT_EQ(admitted(attached, ids), admitted(own, ids));
    if (call % 2 == 1) {
      own.end_step();
      attached.end_step();
    }
    ASSERT_EQ(state_of(IdMap::load(memory)), state_of(own));
    if (call % 7 == 0) attached = IdMap::attach(memory);
  }
  EXPECT_GT(own.counts().evictions, 0);
  EXPECT_EQ(memory[0], 2);

  attached.end_step();
  std::fill_n(memory.begin() + 10, 16, 12'345);
  check_refused(ErrorCode::invalid_argument, {"overwritten"}, [&] {
    admitted(attached, {77, 77});
  });
}

TEST(IdMap, WithoutEvictingItGivesOutFreeRowsThatAreTheFirstToGo) {
  IdMap map(3);
  admitted(map, {10});
  map.end_step();
  Ints rows(5);
  map.admit(Ints{20, 10, 21, 22, 23}, rows, {.evicts = false});
  EXPECT_EQ(rows, (Ints{1, 0, 2, no_row, no_row}));
  EXPECT_EQ(admitted(map, {30, 31}), (Ints{1, 2}));
}

TEST(IdMap, ADamagedStateOrABadArgumentIsNamed) {
  IdMap map(4);
  admitted(map, {10, 11});
  const auto check_state = [&](std::size_t position, std::int64_t value, const char* phrase) {
    Ints state = state_of(map);
    state[position] = value;
    check_refused(ErrorCode::invalid_argument, {phrase}, [&] { IdMap::load(state); });
  };
  check_state(0, 2, "checksum");
  check_state(0, 3, "version = 3");
  check_state(1, max_capacity, "a size");
  check_state(2, 0, "admit_after");
  check_state(4, 5, "used = 5");
  check_state(6, -1, "a count");
  check_state(11, 10, "id 10 twice");
  check_state(14, 9, "last step");

  const auto check = [](const char* phrase, const std::function<void()>& call) {
    check_refused(ErrorCode::invalid_argument, {phrase}, call);
  };
  Ints two(2);
  check("a size = 2", [&] { IdMap::load(two); });
  check("state_size", [&] { map.save(two); });
  check("capacity = 0", [] { IdMap{0}; });
  check("admission.after = 0", [] { IdMap(1, {.after = 0}); });
  check("admission.counters", [] { IdMap(1, {.counters = 8}); });
  check("one for each id", [&] { map.find(Ints{1}, two); });
  check("overlap", [&] { map.admit(two, two); });
  check("table_rows = 0", [&] { hash_ids(Ints{1, 2}, 0, two); });
  check_refused(ErrorCode::too_large, {"capacity"}, [] { IdMap{max_capacity + 1}; });

  Table table = Matrix(two.data(), Format::fp32, 2, 1);
  table.ids = &map;
  check("the capacity of its ids", [&] { PreparedForward({&table, 1}, {}, {}); });
  table.hashed = true;
  check("at most one of", [&] { PreparedForward({&table, 1}, {}, {}); });
  table.ids = nullptr;
  const Feature translated{.translated = true};
  check("translated", [&] { PreparedForward({&table, 1}, {&translated, 1}, {}); });
}

TEST(Hashing, IsTheHighBitsOfSplitMix64) {
  // The first two outputs of SplitMix64 from a seed of 0 are 0xe220a839... and 0x6e789e6a...
  const Ints ids{0, static_cast<std::int64_t>(0x9e3779b97f4a7c15), 5};
  Ints rows(3);
  hash_ids(ids, 1 << 28, rows, {.padding_id = 5});
  EXPECT_EQ(rows, (Ints{0xe220a83, 0x6e789e6, padding_row}));
  hash_ids(ids, 1000, rows, {.padding_id = 5});
  EXPECT_EQ(rows, (Ints{883, 431, padding_row}));

  Ints narrow_rows(2);
  Ints wide_rows(2);
  hash_ids(std::vector<std::int16_t>{-3, 9}, max_rows, narrow_rows);
  hash_ids(Ints{-3, 9}, max_rows, wide_rows);
  EXPECT_EQ(narrow_rows, wide_rows);
}

TEST(Translated, RandomCasesMatchTheModel) {
  for (int seed = 0; seed < case_count(60); ++seed) {
    const bool many = seed % 2 == 0;
    BagTester::random(seed, {.many_tables = many, .quantized = seed % 3 == 0, .fp8 = seed % 4 < 2})
        .translated()
        .check_forward();
    BagTester tester = BagTester::random(seed, {.many_tables = many, .several_batches = true});
    tester.translated();
    if (seed % 3 == 0) tester.check_backward({.scale_grad_by_freq = seed % 4 == 0});
    if (seed % 3 == 1) tester.check_sparse_backward();
    if (seed % 3 == 2) tester.check_training(random_optimizer(seed, rules[seed % rules.size()]), 1);
  }
  BagTester().translated().weights(Format::fp32).check_sample_weights_backward();
  BagTester().translated().check_renorm({.max_norm = 0.5});
}

// Table 0 has a map, table 1 is hashed, and table 2 is plain.
TEST(RawIds, ForwardEqualsTranslatingFirst) {
  for (int seed = 0; seed < case_count(24); ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t width = random.width() % 80;
    const Array weight(random.pick(float_formats), random_values(random, 30, width), width);
    IdMap map(30);
    admitted(map, draw_ids(random, 30, 40));
    const std::vector<Table> plain(3, weight.seal().matrix());
    std::vector<Table> keyed = plain;
    keyed[0].ids = &map;
    keyed[1].hashed = true;

    const std::int64_t bags = random.pick({0, 1, 5, 900});
    const bool pools = seed % 4 != 0;
    std::vector<Feature> features, translated;
    Ints ids, rows, lengths;
    for (const std::int64_t table : {0, 1, 2, 0}) {
      const Pooling pooling =
          pools ? random.pick({Pooling::sum, Pooling::mean, Pooling::max}) : Pooling::none;
      std::int64_t count = 0;
      for (std::int64_t bag = 0; bag < bags; ++bag)
        count += lengths.emplace_back(pools ? random.between(0, 9) : 1);
      Ints own = draw_ids(random, count, 40);
      Ints own_rows(count);
      IdOptions options;
      if (table != 2 && random.chance(0.5)) options.padding_id = INT64_MIN;
      if (table == 0) map.find(own, own_rows, options);
      if (table != 0) hash_ids(own, 30, own_rows, options);
      if (table == 2) own = own_rows;
      features.push_back({table, pooling, options.padding_id});
      translated.push_back({.table = table, .pooling = pooling, .translated = true});
      ids.insert(ids.end(), own.begin(), own.end());
      rows.insert(rows.end(), own_rows.begin(), own_rows.end());
    }
    const Bags cuts = pools ? Bags::lengths(lengths) : Bags{};
    const Array expected(Format::fp32, bags, 4 * width);
    PreparedForward(plain, translated, {}).run({rows, cuts}, expected.matrix());
    same_bits_on(
        every_execution(),
        [&](Execution execution) {
          const Array output(Format::fp32, bags, 4 * width);
          if (pools && execution.threads % 2 == 0) {
            forward(keyed, {.indices = ids, .bags = cuts, .features = features}, output.matrix(),
                    {}, execution);
          } else {
            execution.workspace = nullptr;
            PreparedForward(keyed, features, {}, execution).run({ids, cuts}, output.matrix());
          }
          return Arrays{output};
        })[0]
        .check_same_bits(expected);
  }
}

TEST(RawIds, AnIdWithoutARowIsZerosThatCountInAMean) {
  IdMap map(5);
  admitted(map, {70, 71, 72});
  const Array weight = powers_of_two();
  Table table = weight.matrix();
  table.ids = &map;
  const std::vector<std::int32_t> ids{72, -9, 71, 70};
  const auto pooled = [&](Pooling pooling, std::int64_t bags) {
    return result_of(Array(Format::fp32, bags, example_width), [&](const auto& to, const auto& e) {
      forward(table, {ids, Bags::fixed(bags, 4 / bags), pooling, {}, 70}, to, {}, e);
    });
  };
  EXPECT_EQ(pooled(Pooling::mean, 1), Values{2});
  EXPECT_EQ(pooled(Pooling::none, 4), (Values{4, 0, 2, 0}));
  const std::int64_t calls = 2 * std::ssize(every_execution());
  EXPECT_EQ(listed(map.counts()), (Ints{2 * calls, 3 + calls, 3, 0}));

  const Array output(Format::fp32, 2, example_width);
  const PreparedForward prepared({&table, 1}, {}, {.index_type = IndexType::int32});
  const std::vector<std::int32_t> offsets{0, 3, 4}, descending{0, 5, 4};
  const Request request{ids, Bags::offsets(offsets)};
  prepared.tuned({&request, 1}).run(request, output.matrix());
  EXPECT_EQ(row_values(output), (Values{6, 1}));
  check_refused(ErrorCode::invalid_argument, {"offsets[1] = 5"}, [&] {
    prepared.run({ids, Bags::offsets(descending)}, output.matrix());
  });
}

TEST(RawIds, ANewRowDependsOnTheSeedAndItsIdAlone) {
  const auto start = [](const Ints& ids, std::uint64_t seed, const Execution& execution) {
    IdMap map(3);
    const Ints rows = admitted(map, ids);
    Trainee trainee({uniform_rows(Format::fp32, {9, 9, 9}, 4000)}, Rule::partial_rowwise_adam);
    for (const int moment : {1, 2}) std::ranges::fill(trainee.arrays[moment].floats(), 9.0F);
    start_rows(trainee.views()[0], map, rows, {.seed = seed, .deviation = 0.5}, execution);
    check_refused(ErrorCode::bad_index, {"rows[0] = 2"},
                  [&] { start_rows(trainee.views()[0], map, Ints{2}); });
    return trainee.arrays;
  };
  const Arrays one = same_bits_on(every_execution(), [&](auto& e) { return start({5, 6}, 1, e); });
  EXPECT_EQ(row_values(one[1]), (Values{0, 0, 9}));
  EXPECT_EQ(row_values(one[2]), (Values{0, 0, 9}));
  EXPECT_EQ(one[0].at(2, 0), 9);
  EXPECT_TRUE(std::ranges::equal(one[0].row(0), start({7, 5}, 1, {})[0].row(1)));
  EXPECT_FALSE(std::ranges::equal(one[0].row(0), start({5, 6}, 2, {})[0].row(0)));

  double sum = 0, squares = 0, products = 0;
  for (std::int64_t c = 0; c < 4000; ++c) {
    sum += one[0].at(0, c);
    squares += one[0].at(0, c) * one[0].at(0, c);
    products += one[0].at(0, c) * one[0].at(1, c);
  }
  const double five_deviations = 5 / std::sqrt(4000);
  EXPECT_NEAR(sum / 4000, 0, 0.5 * five_deviations);
  EXPECT_NEAR(squares / 4000, 0.25, 0.25 * std::sqrt(2) * five_deviations);
  EXPECT_NEAR(products / 4000, 0, 0.25 * five_deviations);
}

TEST(RawIds, BelowCapacityTrainingEqualsAPlainTablesOnRenumberedIds) {
  Random random(3);
  const Optimizer optimizer{.rule = Rule::adam, .lr = 0.1};
  Trainee keyed({Array(Format::bf16, random_values(random, 50, 19), 19)}, optimizer.rule);
  Trainee plain = keyed.clone();
  IdMap map(50);
  std::map<std::int64_t, std::int64_t> numbers;
  for (int step = 0; step < 20; ++step, map.end_step()) {
    const Ints ids = draw_ids(random, 12, 50);
    const Ints rows = admitted(map, ids);
    Ints renumbered;
    for (const std::int64_t id : ids)
      renumbered.push_back(numbers.emplace(id, numbers.size()).first->second);
    const Array gradient(Format::fp32, random_values(random, 4, 19), 19);
    Batch batch{{renumbered, Bags::fixed(4, 3), Pooling::mean}, gradient.matrix()};
    plain.step({&batch, 1}, optimizer, {});
    batch.lookups.indices = rows;
    batch.lookups.translated = true;
    keyed.step({&batch, 1}, optimizer, {});
  }
  keyed.check_same_bits(plain);
}

}  // namespace
}  // namespace bagjit::test
