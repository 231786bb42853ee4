// An id map that is resized, assigned to and made to forget, under both kinds of eviction.
#include <bagjit/bagjit.h>
#include <gtest/gtest.h>

#include <map>
#include <numeric>
#include <set>
#include <tuple>

#include "support/bag_tester.hpp"
#include "support/examples.hpp"

namespace bagjit::test {
namespace {

Ints copy_of(std::span<const std::int64_t> values) { return {values.begin(), values.end()}; }

Ints saved_state(const IdMap& map) {
  Ints state(map.state_size());
  map.save(state);
  return state;
}

Ints take_step(IdMap& map, const Ints& ids) {
  Ints rows(ids.size());
  map.admit(ids, rows);
  map.end_step();
  return rows;
}

// What the manual says of a map that never forgets a sighting. It sorts to find each victim.
class Dictionary {
 public:
  struct Entry {
    std::int64_t row = 0;
    std::int64_t step = 0;
    std::int64_t count = 0;
    float value = 0;
  };

  Dictionary(std::int64_t capacity, const Admission& rules) : capacity(capacity), rules(rules) {}

  [[nodiscard]] bool has_room(const Ints& ids) const {
    std::set<std::int64_t> distinct(ids.begin(), ids.end());
    for (const auto& [id, entry] : entries) {
      if (entry.step == step) distinct.insert(id);
    }
    return std::ssize(distinct) <= capacity;
  }

  void admit(const Ints& ids, int after) {
    evicted.clear();
    for (const std::int64_t id : ids) {
      if (entries.contains(id)) entries[id].step = step;
    }
    for (const std::int64_t id : ids) {
      if (entries.contains(id) || ++seen_[id] < after) continue;
      seen_.erase(id);
      std::int64_t row = std::ssize(entries);
      if (row == capacity) row = entries.extract(evicted.emplace_back(ranked()[0])).mapped().row;
      entries[id] = {.row = row, .step = step};
    }
    for (const std::int64_t id : ids) {
      if (entries.contains(id)) ++entries[id].count;
    }
  }

  void assign(const Ints& ids) {
    const auto before = entries;
    admit(ids, 1);
    for (const std::int64_t id : ids)
      entries[id].step = before.contains(id) && before.at(id).step == step ? step : step - 1;
  }

  void end_step() {
    if (std::ranges::none_of(entries, [&](auto& each) { return each.second.step == step; })) return;
    for (auto& [id, entry] : entries)
      entry.count /= rules.half_life && step % *rules.half_life == 0 ? 2 : 1;
    ++step;
  }

  void remove(const Ints& ids) {
    std::map<std::int64_t, std::int64_t> gaps, last_ones;
    for (const std::int64_t id : ids) {
      seen_.erase(id);
      if (auto node = entries.extract(id)) gaps[node.mapped().row] = id;
    }
    evicted.clear();
    for (const auto& [row, id] : gaps) evicted.push_back(id);
    for (const auto& [id, entry] : entries) {
      if (entry.row >= std::ssize(entries)) last_ones[entry.row] = id;
    }
    for (auto gap = gaps.begin(); const auto& [row, id] : last_ones) entries[id].row = gap++->first;
  }

  void expire(std::int64_t steps) {
    Ints old = ranked();
    std::erase_if(old, [&](auto id) { return entries[id].step >= step - steps; });
    remove(old);
  }

  void resize(std::int64_t new_capacity, const Admission& new_rules) {
    for (auto& [id, entry] : entries) entry.count = rules.half_life ? entry.count : 1;
    if (new_rules.after == 1) seen_.clear();
    capacity = new_capacity;
    rules = new_rules;
    Ints lowest = ranked();
    lowest.resize(std::max(std::ssize(lowest) - new_capacity, 0L));
    remove(lowest);
  }

  std::int64_t capacity;
  Admission rules;
  std::map<std::int64_t, Entry> entries;
  Ints evicted;
  std::int64_t step = 1;

 private:
  [[nodiscard]] Ints ranked() const {
    std::vector<std::array<std::int64_t, 5>> keys;
    for (const auto& [id, entry] : entries) {
      const std::int64_t count = rules.eviction == Eviction::frequency ? entry.count : 0;
      keys.push_back({int{entry.step == step}, count, entry.step, entry.row, id});
    }
    std::ranges::sort(keys);
    Ints ids;
    for (const auto& key : keys) ids.push_back(key.back());
    return ids;
  }

  std::map<std::int64_t, int> seen_;
};

Admission random_rules(Random& random) {
  Admission rules{.after = random.pick({1, 1, 2, 3})};
  if (rules.after > 1) rules.counters = random.pick({4000, 5000});
  if (random.chance(0.75)) rules.half_life = random.pick({1, 7, 1000});
  if (rules.half_life && random.chance(0.75)) rules.eviction = Eviction::frequency;
  return rules;
}

// A map with a table of width 1 and its state, beside the dictionary.
class MapRun {
 public:
  MapRun(int seed, std::int64_t size)
      : random_(seed),
        size_(size),
        model_(size, random_rules(random_)),
        map_(size, model_.rules),
        weight_(size),
        sums_(size) {}

  void any_event() {
    const std::int64_t kind = random_.between(0, 99);
    if (kind < 35) return end_step();
    if (kind < 37) return static_cast<void>(map_ = IdMap::load(saved_state(map_)));
    if (kind < 39) return attach();
    if (kind < 86) give_rows(kind >= 80);
    if (kind >= 86 && kind < 92) remove();
    if (kind >= 92 && kind < 98) expire();
    if (kind >= 98) resize();
  }

  void compare() const {
    const auto used = std::ssize(model_.entries);
    Ints ids(used), steps(used), counts(used), rows(used), own_steps(used), own_counts(used);
    std::vector<float> values(model_.capacity);
    for (const auto& [id, entry] : model_.entries) {
      std::tie(ids[entry.row], steps[entry.row], counts[entry.row], values[entry.row]) =
          std::tuple(id, entry.step, entry.count, entry.value);
    }
    ASSERT_EQ(copy_of(map_.ids()), ids);
    if (!model_.rules.half_life) own_counts = counts = {};
    ASSERT_EQ(map_.usage(own_steps, own_counts), model_.step);
    ASSERT_EQ(own_steps, steps);
    ASSERT_EQ(own_counts, counts);
    ASSERT_EQ(weight_, values);
    ASSERT_EQ(sums_, values);
    map_.find(ids, rows);
    for (std::int64_t row = 0; row < used; ++row) ASSERT_EQ(rows[row], row);
    ASSERT_EQ(map_.counts().admissions - map_.counts().evictions, used);
  }

 private:
  Ints draw(std::int64_t most) {
    Ints ids(random_.between(0, most));
    for (std::int64_t& id : ids)
      id = static_cast<std::int64_t>(
          Random(random_.between(0, random_.between(0, 4 * size_))).next());
    return ids;
  }

  TrainedTable table() { return {{weight_.data(), std::ssize(weight_), 1}, {}, sums_}; }

  void end_step() {
    map_.end_step();
    model_.end_step();
  }

  void attach() {
    Ints state = saved_state(map_);
    map_ = IdMap::attach(state);
    memory_ = std::move(state);
  }

  void give_rows(bool assigns) {
    const Ints ids = draw(random_.pick({4L, 4L, size_ / 2}));
    if (!model_.has_room(ids)) return;
    Ints rows(ids.size());
    start_rows(table(), map_, assigns ? map_.assign(ids, rows) : map_.admit(ids, rows),
               {.deviation = 0});
    assigns ? model_.assign(ids) : model_.admit(ids, model_.rules.after);
    EXPECT_EQ(copy_of(map_.evicted()), model_.evicted);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const auto gain = static_cast<float>(random_.between(1, 99));
      if (rows[i] >= 0) sums_[rows[i]] += gain, weight_[rows[i]] += gain;
      if (model_.entries.contains(ids[i])) model_.entries[ids[i]].value += gain;
    }
  }

  void follow(const RowMoves& moves) {
    move_rows(table(), moves);
    EXPECT_EQ(copy_of(map_.evicted()), model_.evicted);
  }

  void remove() {
    const Ints ids = draw(6);
    model_.remove(ids);
    follow(map_.remove(ids));
    const Ints state = saved_state(map_);
    for (const std::int64_t id : ids) EXPECT_EQ(std::ranges::count(state, id), 0);
  }

  void expire() {
    const std::int64_t steps = random_.pick({3, 20, 20, 20});
    model_.expire(steps);
    follow(map_.expire(steps));
  }

  void resize() {
    const std::int64_t capacity = random_.between(size_ / 3 + 1, size_ + 3);
    const auto rules = random_.chance(0.5) ? std::optional(random_rules(random_)) : std::nullopt;
    model_.resize(capacity, rules.value_or(model_.rules));
    follow(map_.resize(capacity, rules));
    weight_.resize(capacity);
    sums_.resize(capacity);
  }

  Random random_;
  std::int64_t size_;
  Dictionary model_;
  Ints memory_;
  IdMap map_;
  std::vector<float> weight_, sums_;
};

TEST(IdChanges, AnyOrderOfCallsFollowsADictionary) {
  for (int seed = 0; seed < case_count(24); ++seed) {
    MapRun run(seed, std::array{2, 9, 50, 200}[seed % 4]);
    for (int event = 0; event < 300 && !HasFailure(); ++event) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", event " << event);
      run.any_event();
      run.compare();
    }
  }
}

TEST(IdChanges, AMapThatGrowsInTimeEqualsOneThatBeganLarge) {
  for (const Eviction eviction : {Eviction::recency, Eviction::frequency}) {
    const Admission rules{.after = 2, .eviction = eviction};
    IdMap growing(100, rules), large(1000, rules);
    for (std::int64_t step = 0; step < 400; ++step) {
      if (step == 20 || step == 60) {
        EXPECT_TRUE(growing.resize(step == 20 ? 333 : 1000).from.empty());
      }
      Ints ids(8);
      std::iota(ids.begin(), ids.end(), 4 * step);
      ASSERT_EQ(take_step(growing, ids), take_step(large, ids));
    }
    EXPECT_GT(large.counts().evictions, 0);
    EXPECT_EQ(saved_state(growing), saved_state(large));
  }
}

TEST(IdChanges, EvictionByFrequencyKeepsAPopularIdUntilItAges) {
  IdMap map(2, {.eviction = Eviction::frequency, .half_life = 2});
  take_step(map, Ints(8, 7));
  std::int64_t id = 100;
  while (map.ids()[0] == 7) take_step(map, {id++});
  EXPECT_EQ(id, 107);  // its count of 8 is 1 after step 6, and ties with the new id of step 7
  EXPECT_EQ(copy_of(map.evicted()), Ints{7});
}

TEST(IdChanges, NoMapTakesOver40BytesARowByDefault) {
  const std::int64_t capacity = 60'000;
  for (const Eviction eviction : {Eviction::recency, Eviction::frequency}) {
    IdMap map(capacity, {.after = 2, .eviction = eviction});
    Ints ids(capacity), rows(capacity);
    std::iota(ids.begin(), ids.end(), 0);
    map.assign(ids, rows);
    take_step(map, {-1, -1});
    EXPECT_EQ(map.expire(5).used_after, capacity);
    EXPECT_LE(map.bytes(), 40 * capacity);
  }
}

TEST(IdChanges, ABadArgumentIsNamedAndChangesNothing) {
  IdMap map(2);
  for (const std::int64_t id : {1, 2, 3}) take_step(map, {id});
  const Ints before = saved_state(map);
  const auto check = [](const char* phrase, const std::function<void()>& call) {
    check_refused(ErrorCode::invalid_argument, {phrase}, call);
  };
  Ints one(1), two(2), three(3);
  check("capacity = 0", [&] { std::ignore = map.resize(0); });
  check("half_life = 0", [&] { std::ignore = map.resize(2, Admission{.half_life = 0}); });
  check("eviction = 2", [&] { IdMap(2, {.eviction = Eviction{2}}); });
  check("steps = 0", [&] { std::ignore = map.expire(0); });
  check("half_life", [&] { map.usage({}, two); });
  check("last_steps", [&] { map.usage(one); });
  check("evicts", [&] { map.assign(Ints{5}, one, {.evicts = false}); });
  check("evicted()", [&] { map.admit(map.evicted(), one); });
  check_refused(ErrorCode::too_large, {"3 distinct"}, [&] { map.assign(Ints{4, 5, 6}, three); });
  EXPECT_EQ(saved_state(map), before);

  std::vector<float> weight{1, 2};
  const TrainedTable table{{weight.data(), 2, 1}};
  check_refused(ErrorCode::bad_index, {"moves.from[0] = 2"}, [&] {
    move_rows(table, {Ints{2}, Ints{0}, 2, 1});
  });
  check_refused(ErrorCode::too_large, {"used_before"}, [&] { move_rows(table, {{}, {}, 3, 1}); });
  EXPECT_EQ(weight, (std::vector<float>{1, 2}));
  EXPECT_EQ(map.remove(map.ids()).used_after, 0);
}

TEST(IdChanges, TheCApiHasEachChange) {
  const bagjit_admission rules{sizeof rules, 3, 0, 0, BAGJIT_EVICTION_FREQUENCY};
  bagjit_id_map* map = nullptr;
  ASSERT_EQ(bagjit_id_map_create(4, &rules, &map), BAGJIT_OK);
  const Ints raw{10, 11, 12, 13, 13};
  bagjit_indices ids{raw.data(), BAGJIT_INDEX_INT64, 5};
  Ints rows(5), steps(2), counts(2);
  const std::int64_t* list = nullptr;
  std::int64_t count = 0, step = 0;
  ASSERT_EQ(bagjit_id_map_assign(map, &ids, rows.data(), nullptr, nullptr, &list, &count), 0);
  EXPECT_EQ(rows, (Ints{0, 1, 2, 3, 3}));

  std::vector<float> weight{1, 2, 3, 4};
  bagjit_trained_table table{};
  table.struct_size = sizeof table;
  table.weight = {weight.data(), BAGJIT_FORMAT_FP32, 4, 1, BAGJIT_DENSE};
  bagjit_row_moves moves{};
  moves.struct_size = sizeof moves;
  ids.size = 1;
  ASSERT_EQ(bagjit_id_map_remove(map, &ids, &moves), BAGJIT_OK);
  ASSERT_EQ(bagjit_move_rows(&table, &moves), BAGJIT_OK);
  EXPECT_EQ(weight, (std::vector<float>{4, 2, 3, 0}));
  ASSERT_EQ(bagjit_id_map_resize(map, 2, nullptr, &moves), BAGJIT_OK);
  ASSERT_EQ(bagjit_move_rows(&table, &moves), BAGJIT_OK);
  EXPECT_EQ(weight, (std::vector<float>{4, 3, 0, 0}));
  ASSERT_EQ(bagjit_id_map_evicted(map, &list, &count), BAGJIT_OK);
  EXPECT_EQ(Ints(list, list + count), Ints{11});

  ids.data = &raw[2];
  ASSERT_EQ(bagjit_id_map_admit(map, &ids, rows.data(), nullptr, nullptr, &list, &count), 0);
  bagjit_id_map_end_step(map);
  ASSERT_EQ(bagjit_id_map_usage(map, steps.data(), counts.data(), 2, &step), BAGJIT_OK);
  EXPECT_EQ(std::tuple(steps, counts, step), std::tuple(Ints{0, 1}, Ints{2, 2}, 2));
  ASSERT_EQ(bagjit_id_map_expire(map, 1, &moves), BAGJIT_OK);
  ASSERT_EQ(bagjit_move_rows(&table, &moves), BAGJIT_OK);
  EXPECT_EQ(weight, (std::vector<float>{3, 0, 0, 0}));
  bagjit_id_map_destroy(map);
}

}  // namespace
}  // namespace bagjit::test
