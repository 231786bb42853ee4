// Draws every option of a call from a seed.
#include "support/bag_tester.hpp"

namespace bagjit::test {
namespace {

Format draw_float_format(Random& random, const Variety& variety) {
  return variety.fp64 && random.chance(0.06) ? Format::fp64 : random.pick(float_formats);
}

TableSpec draw_table(Random& random, const Variety& variety, bool large) {
  const bool quantized = variety.quantized && (!variety.many_tables || random.chance(0.5));
  const auto draw_packed = [&] {
    return variety.fp8 ? random.pick(fp8_formats) : random.pick(quantized_formats);
  };
  return {.rows = large ? random.pick({3, 300, 2500}) : random.between(1, 40),
          .width = large ? random.between(8, 72) : random.width(),
          .format = quantized ? draw_packed() : draw_float_format(random, variety),
          .pruned = variety.pruned && random.chance(0.3)};
}

std::optional<std::int64_t> draw_padding(Random& random, const TableSpec& table) {
  if (random.chance(0.6)) return {};
  return random.between(0, table.rows - 1);
}

void draw_features(Random& random, WorkloadSpec& spec) {
  for (std::int64_t left = random.between(1, 6); left > 0; --left) {
    const std::int64_t table = random.between(0, std::ssize(spec.tables) - 1);
    const Pooling pooling = random.pick({Pooling::sum, Pooling::sum, Pooling::mean, Pooling::max});
    spec.features.push_back({.table = table,
                             .pooling = pooling,
                             .padding_idx = draw_padding(random, spec.tables[table]),
                             .weighted = pooling == Pooling::sum && random.chance(0.7)});
  }
}

// Half the requests are a plain model's: sums, from tables of one format and width.
void draw_served_features(Random& random, WorkloadSpec& spec) {
  const std::int64_t features = random.pick({1, 2, 3, 5, 8, 8, 26, 26, 65, 300});
  const bool plain = random.chance(0.5);
  const auto draw = [&] {
    TableSpec table = draw_table(random, {.many_tables = true, .quantized = true}, false);
    table.width = random.chance(0.7) ? random.pick({4, 8, 16, 16, 32, 64, 128}) : table.width % 150;
    return table;
  };
  spec.tables.assign(random.chance(0.7) ? features : random.between(1, features), draw());
  for (TableSpec& table : spec.tables) {
    if (!plain) table = draw();
    table.rows = random.between(1, features > 26 ? 6 : 40);
    table.pruned = !plain && random.chance(0.15);
  }
  for (std::int64_t f = 0; f < features; ++f) {
    Feature& feature = spec.features.emplace_back(Feature{.table = f % std::ssize(spec.tables)});
    if (plain) continue;
    feature.pooling = random.pick({Pooling::sum, Pooling::sum, Pooling::mean, Pooling::max});
    if (random.chance(0.4)) feature.padding_idx = draw_padding(random, spec.tables[feature.table]);
    feature.weighted = feature.pooling == Pooling::sum && random.chance(0.7);
  }
}

}  // namespace

BagTester BagTester::random_request(std::uint64_t seed) {
  Random random(seed + 4'000'000);
  BagTester tester(seed);
  WorkloadSpec& spec = tester.spec_;
  draw_served_features(random, spec);
  const std::int64_t most_bags = 600 / std::ssize(spec.features) + 1;
  spec.bags = std::min<std::int64_t>(
      most_bags, random.pick({0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 33, 64, 257}));
  spec.longest_bag = random.pick({1, 1, 2, 3, 4, 9});
  spec.lengths = static_cast<Lengths>(random.between(0, 5));
  spec.form =
      random.chance(0.4) ? Bags::Form::offsets : static_cast<Bags::Form>(random.between(1, 3));
  spec.index_type = random.pick(index_types);
  spec.bag_type = random.chance(0.6) ? spec.index_type : random.pick(index_types);
  if (random.chance(0.25)) spec.sample_weights = random.pick(float_formats);
  spec.output = random.chance(0.5) ? Format::fp32 : random.pick(float_formats);
  spec.bad_indices = random.chance(0.2);
  spec.stray_indices = random.chance(0.2);
  spec.special_values = random.chance(0.3);
  spec.layout = Layout::random(random);
  return tester;
}

BagTester BagTester::random(std::uint64_t seed, const Variety& variety) {
  Random random(seed);
  BagTester tester(seed);
  WorkloadSpec& spec = tester.spec_;
  const bool large = random.chance(variety.large_share);
  // An fp64 table that no feature reads would leave open whether the call is fp64.
  Variety of_tables = variety;
  of_tables.fp64 = variety.fp64 && !variety.many_tables;
  spec.tables.resize(variety.many_tables ? random.between(1, 4) : 1);
  for (TableSpec& table : spec.tables) table = draw_table(random, of_tables, large);
  if (variety.many_tables) {
    draw_features(random, spec);
  } else {
    spec.pooling =
        random.pick({Pooling::sum, Pooling::sum, Pooling::mean, Pooling::max, Pooling::none});
    spec.padding_idx = draw_padding(random, spec.tables[0]);
  }
  spec.longest_bag = large ? 24 : random.pick({0, 1, 2, 5, 5, 9, 9, 40});
  spec.bags = large ? random.between(1000, 1500) : random.between(0, 14);
  if (large && spec.pooling == Pooling::none) spec.bags *= 6;
  if (large && variety.many_tables) spec.bags /= std::ssize(spec.features);
  spec.form = static_cast<Bags::Form>(random.between(0, 3));
  spec.index_type = random.pick(index_types);
  spec.bag_type = random.pick(index_types);
  if (spec.pooling == Pooling::sum && random.chance(0.5)) {
    spec.sample_weights = random.pick(float_formats);
  }
  spec.output = draw_float_format(random, variety);
  spec.batches = variety.several_batches ? random.pick({1, 1, 2, 3}) : 1;
  spec.hot_share = random.pick({0.0, 0.0, 0.5});
  spec.bad_indices = random.chance(0.25);
  spec.stray_indices = random.chance(0.25);
  spec.special_values = variety.special_values && !large && random.chance(0.25);
  spec.broadcast_gradient = random.chance(0.1);
  spec.layout = Layout::random(random);
  if (!large && random.chance(0.4)) spec.lengths = Lengths::mixed;
  return tester;
}

}  // namespace bagjit::test
