// A C++ program written against bagjit 0.1.0. Never edit it: see README.md.
#include <array>
#include <bagjit/bagjit.hpp>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

using Floats = std::vector<float>;

void expect(bool holds, int line = __builtin_LINE()) {
  if (holds) return;
  std::fprintf(stderr, "v0_1_0.cpp:%d failed\n", line);
  std::exit(EXIT_FAILURE);
}

struct Loop : bagjit::Executor {
  [[nodiscard]] int workers() const override { return 2; }
  void parallel_for(std::int64_t count, Task task, void* context) override {
    for (std::int64_t i = 0; i < count; ++i) task(context, i);
  }
};

const Floats weight{1, 2, 4, 8, 16};
const bagjit::Matrix table(weight.data(), 5, 1);
const std::vector<std::int64_t> indices{0, 2, 2, 4};
const std::vector<std::int32_t> offsets{0, 2, 4};
const bagjit::Lookups lookups{.indices = indices, .bags = bagjit::Bags::offsets(offsets)};
const Floats grad_output{1, 2};
const bagjit::Batch batch{.lookups = lookups, .grad_output = {grad_output.data(), 2, 1}};

void pool() {
  Floats out(2);
  const bagjit::MutableMatrix output(out.data(), bagjit::Format::fp32, 2, 1, bagjit::dense);
  Loop loop;
  bagjit::Workspace workspace;
  bagjit::forward(table, lookups, output, {},
                  {.threads = 1,
                   .executor = &loop,
                   .workspace = &workspace,
                   .isa = bagjit::Isa::portable,
                   .prefetch = bagjit::Prefetch{.distance = 8, .level = bagjit::CacheLevel::l1}});
  expect(out == Floats{5, 20});

  const std::array<std::int32_t, 5> row_map{4, 3, -1, 1, 0};
  const std::array<bagjit::Table, 2> tables{table, bagjit::Table(table, row_map)};
  const std::array features{bagjit::Feature{.table = 1, .pooling = bagjit::Pooling::mean},
                            bagjit::Feature{.pooling = bagjit::Pooling::max, .padding_idx = 4}};
  std::array<std::int32_t, 2> winners{};
  bagjit::forward(tables,
                  {.indices = indices, .bags = bagjit::Bags::fixed(2, 2), .features = features},
                  {out.data(), 1, 2}, {.winners = winners});
  expect(out == Floats{8, 4} && winners[1] == 2);

  const bagjit::Matrix short_table(weight.data(), 3, 1);
  bagjit::Lookups lenient = lookups;
  lenient.skip_bad_indices = true;
  expect(bagjit::forward(short_table, lenient, output).skipped == 1);
  try {
    bagjit::forward(short_table, lookups, output);
    expect(false);
  } catch (const bagjit::Error& error) {
    expect(error.code() == bagjit::ErrorCode::bad_index && *error.what() != '\0');
  }
}

void differentiate() {
  Floats gradient(5, 1);
  bagjit::backward({gradient.data(), 5, 1}, batch, {.accumulate = true});
  expect(gradient == Floats{2, 1, 4, 1, 3});

  std::vector<std::int64_t> rows(4);
  Floats values(4);
  bagjit::SparseGradient sparse{.table_rows = 5, .rows = rows, .values = {values.data(), 4, 1}};
  bagjit::sparse_backward(sparse, batch, {.scale_grad_by_freq = true});
  expect(sparse.count == 3 && rows[1] == 2 && values[1] == 1.5F);

  const Floats ones(4, 1);
  bagjit::Batch weighted = batch;
  weighted.lookups.sample_weights = ones;
  bagjit::sample_weights_backward(table, weighted, values);
  expect(values == Floats{1, 4, 8, 32});
}

void train() {
  Floats trained = weight;
  Floats state(bagjit::state_size(bagjit::Rule::rowwise_adagrad, 5, 1).second_moment);
  std::int64_t steps = 0;
  bagjit::train_step({.weight = {trained.data(), 5, 1}, .second_moment = state, .steps = &steps},
                     batch, {.rule = bagjit::Rule::rowwise_adagrad, .lr = 0.5});
  expect(trained == Floats{0.5, 2, 3.5, 8, 15.5} && state == Floats{1, 0, 9, 0, 4} && steps == 1);

  bagjit::renorm({trained.data(), 5, 1}, lookups, {.max_norm = 4, .norm_type = 2});
  expect(trained[3] == 8 && trained[4] > 3.99F && trained[4] < 4.01F);
}

void change_formats() {
  std::array<bagjit::bf16, 5> halves{};
  bagjit::convert(weight, halves);
  expect(halves[0].bits == 0x3f80);

  const Floats row{1, 2, 3.5, 4.5, 5.5, 16};
  std::vector<std::uint8_t> bytes(bagjit::row_bytes(bagjit::Format::int4, 6));
  const bagjit::MutableMatrix packed(bytes.data(), bagjit::Format::int4, 1, 6);
  bagjit::quantize({row.data(), 1, 6}, packed);
  expect(bytes == std::vector<std::uint8_t>{0x10, 0x42, 0xf4, 0x00, 0x3c, 0x00, 0x3c});
  Floats restored(6);
  bagjit::dequantize(packed, {restored.data(), 1, 6});
  expect(restored == Floats{1, 2, 3, 5, 5, 16});
}

void normalize() {
  const Floats row{1, 5};
  const bagjit::Matrix input(row.data(), 1, 2);
  const bagjit::Matrix gradient(grad_output.data(), 1, 2);
  const bagjit::Norm norm{.kind = bagjit::NormKind::layer, .eps = 12};
  Floats out(2);
  Floats grad_bias(2);
  const bagjit::MutableMatrix output(out.data(), 1, 2);
  bagjit::norm_forward(input, norm, output);
  expect(out == Floats{-0.5, 0.5});
  bagjit::norm_backward(input, norm, gradient, output, {.bias = grad_bias});
  expect(out == Floats{-0.09375, 0.09375} && grad_bias == grad_output);

  const std::array<std::int16_t, 1> token{0};
  const std::array embeddings{bagjit::Embedding{.table = input, .indices = token}};
  const bagjit::InputBlock block{.embeddings = embeddings, .norm = norm};
  bagjit::input_block_forward(block, output);
  expect(out == Floats{-0.5, 0.5});
  bagjit::input_block_backward(block, gradient, {.sum = output});
  expect(out == Floats{-0.09375, 0.09375});
}

void inspect() {
  expect(std::string_view(bagjit::version()) == BAGJIT_VERSION && bagjit::state_version >= 1);
  expect(bagjit::supports(bagjit::default_isa()) && *bagjit::cpu_name() != '\0');
  expect(std::string_view(name(bagjit::Isa::avx512)) == "avx512");
  expect(std::string_view(name(bagjit::Format::int8_tbe)) == "int8_tbe");
  expect(std::string_view(name(bagjit::Rule::partial_rowwise_lamb)) == "partial_rowwise_lamb");
  expect(bagjit::max_width >= 65'536 && bagjit::max_rows >= 4'294'967'295 &&
         bagjit::max_lookups >= 2'147'483'647 && bagjit::max_tables >= 65'536);
  bagjit::set_cache_limit(0);
  expect(bagjit::cache_stats().kernels == 0);
  const bagjit::TableMemory memory(64);
  expect(memory.data() != nullptr && memory.bytes() == 64);
}

}  // namespace

int main() {
  pool();
  differentiate();
  train();
  change_formats();
  normalize();
  inspect();
}
