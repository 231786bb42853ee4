// Each C function gives the bits of its C++ namesake, with every field away from its default.
#include "fixture.hpp"

namespace bagjit::c_test {
namespace {

TEST_F(CApi, Forward) {
  Pair output(4, width, 4);
  const bagjit_table c_table{sizeof c_table, table.in()};
  ASSERT_OK(bagjit_forward(&c_table, 1, &c_lookups, address(output.actual.out()), nullptr, nullptr,
                           &report));
  forward(table.cpp(), lookups, output.expected.cpp());
  EXPECT_TRUE(output.changed_alike());
  EXPECT_EQ(report.skipped, 1);
}

TEST(CApiFeatures, HaveTheirOwnBatchSizesAndWeightsByPosition) {
  const std::array<float, 5> table{1, 2, 4, 8, 16};
  const std::array<float, 4> weights{10, 100, 0.5, 0.25};
  const std::vector<std::int64_t> indices{0, 1, 2, 3, 4}, lengths{2, 1, 2}, sizes{2, 1};
  std::array<float, 3> output{};
  const bagjit_feature feature{.struct_size = sizeof feature};
  const std::array c_features{feature, feature};
  const bagjit_table c_table{.struct_size = sizeof c_table,
                             .weight = {table.data(), BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE}};
  const bagjit_lookups c_lookups{
      .struct_size = sizeof c_lookups,
      .indices = {indices.data(), BAGJIT_INDEX_INT64, 5},
      .bags = {.form = BAGJIT_BAGS_LENGTHS, .values = {lengths.data(), BAGJIT_INDEX_INT64, 3}},
      .sample_weights = {weights.data(), BAGJIT_FORMAT_FP32, 4},
      .features = c_features.data(),
      .feature_count = 2,
      .weights_by_position = 1,
      .batch_sizes = sizes.data(),
      .batch_sizes_size = 2};
  const bagjit_mutable_matrix pooled{output.data(), BAGJIT_FORMAT_FP32, 1, 3, BAGJIT_DENSE};
  ASSERT_EQ(bagjit_forward(&c_table, 1, &c_lookups, &pooled, nullptr, nullptr, nullptr), BAGJIT_OK);
  EXPECT_EQ(output, (std::array<float, 3>{210, 40, 8}));

  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT64,
                                   .has_sample_weights = 1,
                                   .weights_by_position = 1};
  const bagjit_request request{.struct_size = sizeof request,
                               .indices = c_lookups.indices,
                               .bags = c_lookups.bags,
                               .sample_weights = c_lookups.sample_weights,
                               .batch_sizes = sizes.data(),
                               .batch_sizes_size = 2};
  bagjit_prepared_forward* prepared = nullptr;
  ASSERT_EQ(bagjit_prepared_forward_create(&c_table, 1, c_features.data(), 2, &signature, nullptr,
                                           &prepared),
            BAGJIT_OK);
  output = {};
  EXPECT_EQ(bagjit_prepared_forward_run(prepared, &request, &pooled, nullptr, nullptr), BAGJIT_OK);
  bagjit_prepared_forward_destroy(prepared);
  EXPECT_EQ(output, (std::array<float, 3>{210, 40, 8}));
}

TEST(CApiFeatures, ShareTheirBagsInForwardAndBackward) {
  const std::array<float, 3> table{1, 2, 4};
  const std::array<std::int64_t, 3> indices{0, 1, 2};
  const std::array<std::int32_t, 4> choices{0, 0, 1, 0};
  const bagjit_indices all{indices.data(), BAGJIT_INDEX_INT64, 3};
  const std::array<bagjit_feature_input, 2> inputs{
      {{.struct_size = sizeof inputs[0],
        .indices = all,
        .bags = {.form = BAGJIT_BAGS_FIXED, .count = 1, .length = 3},
        .shared = 1},
       {.struct_size = sizeof inputs[0],
        .indices = all,
        .bags = {.form = BAGJIT_BAGS_FIXED, .count = 2, .length = 1},
        .choices = {&choices[2], BAGJIT_INDEX_INT32, 2}}}};
  const bagjit_feature feature{.struct_size = sizeof feature};
  const std::array features{feature, feature};
  const bagjit_table c_table{sizeof c_table,
                             {table.data(), BAGJIT_FORMAT_FP32, 3, 1, BAGJIT_DENSE}};
  const bagjit_lookups lookups{.struct_size = sizeof lookups,
                               .features = features.data(),
                               .feature_count = 2,
                               .by_feature = inputs.data(),
                               .by_feature_count = 2};
  Array output(2, 2, 0);
  ASSERT_OK(
      bagjit_forward(&c_table, 1, &lookups, address(output.out()), nullptr, nullptr, nullptr));
  EXPECT_EQ(output.values, (Floats{7, 2, 7, 1}));

  Array gradient(3, 1, 0);
  const bagjit_batch batch{sizeof batch, &lookups, output.in()};
  ASSERT_OK(bagjit_backward(address(gradient.out()), 1, &batch, 1, nullptr, nullptr, nullptr));
  EXPECT_EQ(gradient.values, (Floats{15, 16, 14}));

  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT64};
  const std::array<std::int64_t, 2> sizes{1, 2};
  const bagjit_request request{.struct_size = sizeof request,
                               .indices = all,
                               .bags = {.form = BAGJIT_BAGS_FIXED, .count = 3, .length = 1},
                               .batch_sizes = sizes.data(),
                               .batch_sizes_size = 2,
                               .choices = {choices.data(), BAGJIT_INDEX_INT32, 4}};
  bagjit_prepared_forward* prepared = nullptr;
  ASSERT_OK(bagjit_prepared_forward_create(&c_table, 1, features.data(), 2, &signature, nullptr,
                                           &prepared));
  EXPECT_EQ(
      bagjit_prepared_forward_run(prepared, &request, address(output.out()), nullptr, nullptr),
      BAGJIT_OK);
  bagjit_prepared_forward_destroy(prepared);
  EXPECT_EQ(output.values, (Floats{1, 4, 1, 2}));
}

TEST_F(CApi, ForwardWithFeaturesAndAPrunedTable) {
  Array narrow(3, 5, 5);
  const std::vector<std::int32_t> row_map{2, -1, 0, 1, 1, 0, 2};
  const std::vector<Table> tables{table.cpp(), {narrow.cpp(), row_map}};
  const std::vector<bagjit_table> c_tables{{sizeof(bagjit_table), table.in()},
                                           {sizeof(bagjit_table), narrow.in(), row_map.data(), 7}};
  const std::vector<Feature> features{{.table = 1, .pooling = Pooling::mean, .weighted = false},
                                      {.padding_idx = 3},
                                      {.weighted = false},
                                      {.table = 1}};
  const std::vector<bagjit_feature> c_features{
      {sizeof(bagjit_feature), 1, BAGJIT_POOLING_MEAN, 1},
      {.struct_size = sizeof(bagjit_feature), .has_padding_idx = 1, .padding_idx = 3},
      {.struct_size = sizeof(bagjit_feature), .unweighted = 1},
      {.struct_size = sizeof(bagjit_feature), .table = 1}};
  lookups.bags = Bags::fixed(4, 2);
  lookups.padding_idx.reset();
  lookups.features = features;
  c_lookups.bags = {.form = BAGJIT_BAGS_FIXED, .count = 4, .length = 2};
  c_lookups.has_padding_idx = 0;
  c_lookups.features = c_features.data();
  c_lookups.feature_count = 4;

  Pair output(1, 2 * (width + 5), 4);
  ASSERT_OK(bagjit_forward(c_tables.data(), 2, &c_lookups, address(output.actual.out()), nullptr,
                           nullptr, nullptr));
  forward(tables, lookups, output.expected.cpp());
  EXPECT_TRUE(output.changed_alike());
}

TEST_F(CApi, MaxPoolingPassesItsWinnersToBackward) {
  batch.lookups.pooling = Pooling::max;
  batch.lookups.sample_weights = {};
  c_lookups.pooling = BAGJIT_POOLING_MAX;
  c_lookups.sample_weights = {};
  std::vector<std::int32_t> winners(4 * width);
  std::vector<std::int32_t> c_winners(4 * width);
  Pair output(4, width, 4);
  const bagjit_table c_table{sizeof c_table, table.in()};
  const bagjit_forward_options options{sizeof options, c_winners.data(), 4 * width};
  ASSERT_OK(bagjit_forward(&c_table, 1, &c_lookups, address(output.actual.out()), &options, nullptr,
                           nullptr));
  forward(table.cpp(), batch.lookups, output.expected.cpp(), {.winners = winners});
  EXPECT_EQ(c_winners, winners);

  batch.winners = winners;
  c_batch.winners = c_winners.data();
  c_batch.winners_size = 4 * width;
  Pair gradient(rows, width, 5);
  ASSERT_OK(
      bagjit_backward(address(gradient.actual.out()), 1, &c_batch, 1, nullptr, nullptr, nullptr));
  backward(gradient.expected.cpp(), batch);
  EXPECT_TRUE(gradient.changed_alike());
}

TEST_F(CApi, Renorm) {
  Pair scaled(rows, width, 2);
  const bagjit_renorm_options options{sizeof options, 0.5, 3};
  ASSERT_OK(bagjit_renorm(address(scaled.actual.out()), &c_lookups, &options, nullptr, &report));
  renorm(scaled.expected.cpp(), lookups, {.max_norm = 0.5, .norm_type = 3});
  EXPECT_TRUE(scaled.changed_alike());
  EXPECT_EQ(report.skipped, 1);
}

TEST_F(CApi, ScoresInOneCallAndPrepared) {
  lookups.sample_weights = {};
  c_lookups.sample_weights = {};
  const bagjit_table c_table{sizeof c_table, table.in()};
  const bagjit_signature signature{.struct_size = sizeof signature,
                                   .index_type = BAGJIT_INDEX_INT32,
                                   .has_bags_type = 1,
                                   .bags_type = BAGJIT_INDEX_INT16,
                                   .skip_bad_indices = 1};
  bagjit_prepared_scores* prepared = nullptr;
  ASSERT_OK(bagjit_prepared_scores_create(&c_table, &signature, &c_lookups.padding_idx, nullptr,
                                          &prepared));
  for (const bool one_call : {true, false}) {
    Pair some(1, 8, 5), all(4, rows, 6);
    const bagjit_matrix queries = grad.in();
    const bagjit_mutable_vector scores = some.actual.flat_out();
    const bagjit_mutable_matrix every = all.actual.out();
    report.skipped = -1;
    ASSERT_OK(one_call ? bagjit_score(&c_table, &c_lookups, &queries, &scores, nullptr, &report)
                       : bagjit_prepared_scores_run(prepared, &c_lookups.indices, &c_lookups.bags,
                                                    &queries, &scores, &report));
    ASSERT_OK(one_call ? bagjit_score_all(&c_table, &queries, &every, nullptr)
                       : bagjit_prepared_scores_run_all(prepared, &queries, &every));
    score(table.cpp(), lookups, grad.cpp(), some.expected.values);
    score_all(table.cpp(), grad.cpp(), all.expected.cpp());
    EXPECT_TRUE(some.changed_alike());
    EXPECT_TRUE(all.changed_alike());
    EXPECT_EQ(report.skipped, 1);
  }
  bagjit_prepared_scores_destroy(prepared);
}

TEST_F(CApi, QuantizeAndDequantize) {
  for (bagjit_format format = BAGJIT_FORMAT_INT8; format <= BAGJIT_FORMAT_INT2_TBE; ++format) {
    std::int64_t bytes = 0;
    ASSERT_OK(bagjit_row_bytes(format, width, &bytes));
    EXPECT_EQ(bytes, row_bytes(Format(format), width));
    const std::int64_t stride = bytes + 3;
    std::vector<std::uint8_t> codes(rows * stride);
    std::vector<std::uint8_t> c_codes(rows * stride);
    const bagjit_mutable_matrix packed{c_codes.data(), format, rows, width, stride};
    ASSERT_OK(bagjit_quantize(address(table.in()), &packed, nullptr));
    quantize(table.cpp(), {codes.data(), Format(format), rows, width, stride});
    EXPECT_EQ(c_codes, codes);

    Pair restored(rows, width, 5);
    const bagjit_matrix input{c_codes.data(), format, rows, width, stride};
    ASSERT_OK(bagjit_dequantize(&input, address(restored.actual.out()), nullptr));
    dequantize({codes.data(), Format(format), rows, width, stride}, restored.expected.cpp());
    EXPECT_TRUE(restored.changed_alike());
  }
}

class CApiNorm : public CApi {
 protected:
  Array scale{1, width, 6};
  Array shift{1, width, 7};
  Norm norm{NormKind::rms, scale.values, shift.values, 0.125};
  bagjit_norm c_norm{sizeof c_norm, BAGJIT_NORM_RMS, scale.flat_in(), shift.flat_in(), 0.125};
  Pair grad_scale{1, width, 8};
  Pair grad_shift{1, width, 9};
  NormGradients parameters{grad_scale.expected.values, grad_shift.expected.values, true};
  bagjit_norm_gradients c_parameters{sizeof c_parameters, 1, grad_scale.actual.flat_out(),
                                     grad_shift.actual.flat_out()};
  Pair output{4, width, 10};
  Pair grad_input{4, width, 11};

  void expect_all_alike() const {
    for (const Pair* pair : {&output, &grad_input, &grad_scale, &grad_shift}) {
      EXPECT_TRUE(pair->changed_alike());
    }
  }
};

TEST_F(CApiNorm, ForwardAndBackward) {
  Array input(4, width, 12);
  ASSERT_OK(
      bagjit_norm_forward(address(input.in()), &c_norm, address(output.actual.out()), nullptr));
  ASSERT_OK(bagjit_norm_backward(address(input.in()), &c_norm, address(grad.in()),
                                 address(grad_input.actual.out()), &c_parameters, nullptr));
  norm_forward(input.cpp(), norm, output.expected.cpp());
  norm_backward(input.cpp(), norm, grad.cpp(), grad_input.expected.cpp(), parameters);
  expect_all_alike();
}

TEST_F(CApiNorm, InputBlock) {
  const Embedding embedding{table.cpp(), {indices.data(), IndexType::int32, 4}, 3};
  const bagjit_embedding c_embedding{
      sizeof c_embedding, table.in(), {indices.data(), BAGJIT_INDEX_INT32, 4}, 1, 3};
  const InputBlock block{{&embedding, 1}, norm};
  const bagjit_input_block c_block{sizeof c_block, &c_embedding, 1, &c_norm};
  Pair grad_table(rows, width, 12);
  const bagjit_mutable_matrix c_grad_table = grad_table.actual.out();
  const bagjit_input_block_gradients c_gradients{
      sizeof c_gradients, grad_input.actual.out(), &c_grad_table, 1, 1, &c_parameters};

  ASSERT_OK(bagjit_input_block_forward(&c_block, address(output.actual.out()), nullptr));
  ASSERT_OK(bagjit_input_block_backward(&c_block, address(grad.in()), &c_gradients, nullptr));
  input_block_forward(block, output.expected.cpp());
  input_block_backward(
      block, grad.cpp(),
      {grad_input.expected.cpp(), {address(grad_table.expected.cpp()), 1}, true, parameters});
  expect_all_alike();
  EXPECT_TRUE(grad_table.changed_alike());
}

TEST(CApiDefaults, AreThoseOfCpp) {
  const bagjit_optimizer c = bagjit_default_optimizer();
  const Optimizer cpp;
  EXPECT_EQ(
      (std::vector{c.lr, c.eps, c.beta1, c.beta2, c.eta, c.momentum, c.weight_decay, c.grad_scale}),
      (std::vector{cpp.lr, cpp.eps, cpp.beta1, cpp.beta2, cpp.eta, cpp.momentum, cpp.weight_decay,
                   cpp.grad_scale}));
  EXPECT_EQ(bagjit_default_norm().eps, Norm{}.eps);
  EXPECT_EQ(bagjit_default_renorm_options().max_norm, RenormOptions{}.max_norm);
  EXPECT_EQ(bagjit_default_renorm_options().norm_type, RenormOptions{}.norm_type);
}

}  // namespace
}  // namespace bagjit::c_test
