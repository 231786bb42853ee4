// A C++ program written against bagjit 0.2.0. Never edit it: see README.md.
#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<std::int64_t>;

void expect(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  std::fprintf(stderr, "v0_2_0.cpp:%d failed\n", line);
  std::exit(EXIT_FAILURE);
}

void prepare() {
  Floats weight{1, 2, 4, 8, 16};
  const std::vector<bagjit::Table> tables{bagjit::Matrix(weight.data(), 5, 1)};
  const Ints indices{0, 2, 4};
  const std::vector<bagjit::FeatureInput> inputs{{indices, bagjit::Bags::fixed(1, 3)}};
  const bagjit::Request request{.by_feature = inputs};
  const bagjit::PreparedForward pool(tables, {}, {.index_type = bagjit::IndexType::int64});
  float out = 0;
  pool.tuned({&request, 1}).run(request, {&out, 1, pool.output_width()});
  expect(out == 21);

  std::int64_t steps = 0;
  const bagjit::TrainedTable trained{.weight = {weight.data(), 5, 1}, .steps = &steps};
  bagjit::PreparedTraining training({&trained, 1}, {}, {}, {});
  training.step(request, {&out, 1, 1}, {.lr = 1});
  expect(weight == Floats{-20, 2, -17, 8, -5});
}

void use_fp8() {
  const Floats values{1000, -3};
  std::vector<std::uint8_t> codes(2);
  const bagjit::MutableMatrix packed(codes.data(), bagjit::Format::fp8_e4m3, 2, 1);
  bagjit::Table table = packed;
  table.scale = bagjit::fp8_scale({values.data(), 2, 1}, packed.format);
  bagjit::quantize_scaled({values.data(), 2, 1}, table.scale, packed);
  expect(table.scale == 4 && codes == std::vector<std::uint8_t>{0x78, 0xb4});
  Floats out(2);
  bagjit::dequantize_scaled(packed, table.scale, {out.data(), 2, 1});
  expect(out == Floats{1024, -3});
  const Ints indices{0, 1};
  bagjit::forward(table, {indices, bagjit::Bags::fixed(1, 2)}, {out.data(), 1, 1});
  expect(out[0] == 1021);
  expect(std::string_view(name(bagjit::Format::fp8_e5m2)) == "fp8_e5m2");
  expect(bagjit::row_bytes(bagjit::Format::fp8_tbe, 5) == 5);
}

void train() {
  const Ints indices{0};
  const float gradient = 4;
  const bagjit::Batch batch{{indices, bagjit::Bags::fixed(1, 1)}, {&gradient, 1, 1}};
  std::int64_t steps = 0;
  Floats weight{1}, first{0}, second{0};
  bagjit::train_step({{weight.data(), 1, 1}, first, second, &steps}, batch,
                     {.rule = bagjit::Rule::ftrl, .lr = 0.5, .eps = 1, .l1 = 1, .l2 = 2});
  expect(weight[0] == 2.0F / 3 && first[0] == -9 && second[0] == 16);

  std::vector<std::uint16_t> high{0x3f80}, low{0};
  first = {0};
  bagjit::train_step({.weight = {high.data(), bagjit::Format::bf16, 1, 1},
                      .first_moment = first,
                      .steps = &steps,
                      .low_halves = low},
                     batch,
                     {.rule = bagjit::Rule::momentum_sgd,
                      .lr = 0x1p-20,
                      .momentum = 0.5,
                      .nesterov = true,
                      .maximize = true});
  expect(high[0] == 0x3f80 && low[0] == 48 && first[0] == -4);
}

void use_raw_ids() {
  bagjit::IdMap map(2, {.after = 2, .counters = 16});
  const Ints ids{-7, 9, -7, 0};
  const bagjit::IdOptions options{.padding_id = 0};
  Ints rows(4);
  map.require_room(ids, options);
  const std::span<const std::int64_t> fresh = map.admit(ids, rows, options);
  expect(rows == Ints{0, bagjit::no_row, 0, bagjit::padding_row});
  Floats weight{5, 5};
  bagjit::start_rows({.weight = {weight.data(), 2, 1}}, map, fresh, {.seed = 1, .deviation = 0});
  expect(weight == Floats{0, 5});
  map.end_step();

  Ints state(map.state_size());
  map.save(state);
  const bagjit::IdMap loaded = bagjit::IdMap::load(state);
  loaded.find(ids, rows, options);
  const bagjit::IdCounts counts = loaded.counts();
  expect(counts.hits == 2 && counts.misses == 4 && counts.admissions == 1 && counts.evictions == 0);
  expect(loaded.capacity() == 2 && loaded.ids()[0] == -7 && loaded.bytes() > 0);

  weight[0] = 3;
  float out = 0;
  bagjit::Table table = bagjit::Matrix(weight.data(), 2, 1);
  const bagjit::Bags bag = bagjit::Bags::fixed(1, 4);
  bagjit::forward(table, {.indices = rows, .bags = bag, .translated = true}, {&out, 1, 1});
  expect(out == 6);
  table.ids = &loaded;
  bagjit::forward(table, {ids, bag, bagjit::Pooling::mean, {}, 0}, {&out, 1, 1});
  expect(out == 2);
  bagjit::hash_ids(ids, 1000, rows);
  expect(rows[3] == 883);
}

void serve() {
  Floats weight{1, 2};
  bagjit::Model model{
      .tables = {{.name = "films",
                  .table = bagjit::Matrix(weight.data(), 2, 1),
                  .saved_as = bagjit::Format::bf16}},
      .features = {{.name = "seen", .feature = {.pooling = bagjit::Pooling::mean}}}};
  model.tables[0].table.hashed = true;
  const std::string base = "v0_2_0_cpp.base", delta = "v0_2_0_cpp.delta";
  bagjit::ModelExporter exporter;
  exporter.save(base, model);
  weight[1] = 6;
  expect(exporter.save_delta(delta, model) == 1);

  bagjit::ModelFile file(base, bagjit::Loading::huge_pages);
  bagjit::PreparedModel served(base, {}, bagjit::Loading::mapped);
  file.apply(delta);
  served.update(delta);
  const Ints ids{0};
  float out = 0;
  served.run({ids, bagjit::Bags::fixed(1, 1)}, {&out, 1, served.output_width()});
  expect(out == 6 && served.features()[0].name == "seen");
  expect(served.version() == exporter.version() && file.version() == exporter.version());
  expect(bagjit::save_model(base, file.model()) == exporter.version());
  try {
    served.update(delta);
    expect(false);
  } catch (const bagjit::Error& error) {
    expect(error.code() == bagjit::ErrorCode::wrong_base);
  }
  expect(std::remove(base.c_str()) == 0 && std::remove(delta.c_str()) == 0);
}

}  // namespace

int main() {
  prepare();
  use_fp8();
  train();
  use_raw_ids();
  serve();
}
