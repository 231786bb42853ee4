/* A C program written against bagjit 0.1.0. Never edit it: see README.md. */
#include <bagjit/bagjit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) check(holds, __LINE__)
#define OK(call) CHECK((call) == BAGJIT_OK)
#define AT(type, field, offset) (offsetof(bagjit_##type, field) == (offset))

static void check(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "v0_1_0.c:%d failed; last error: %s\n", line, bagjit_last_error());
  exit(EXIT_FAILURE);
}

/* A program that was compiled against 0.1.0 has these numbers in its code. So each `struct_size`
 * below is also 0.1.0's number, not a sizeof. */
static void check_layout(void) {
  CHECK(sizeof(bagjit_indices) == 24 && sizeof(bagjit_bags) == 48);
  CHECK(sizeof(bagjit_vector) == 24 && sizeof(bagjit_mutable_vector) == 24);
  CHECK(sizeof(bagjit_matrix) == 40 && sizeof(bagjit_mutable_matrix) == 40);
  CHECK(AT(indices, data, 0) && AT(indices, type, 8) && AT(indices, size, 16));
  CHECK(AT(vector, data, 0) && AT(vector, format, 8) && AT(vector, size, 16));
  CHECK(AT(mutable_vector, data, 0) && AT(mutable_vector, format, 8) &&
        AT(mutable_vector, size, 16));
  CHECK(AT(matrix, data, 0) && AT(matrix, format, 8) && AT(matrix, rows, 16) &&
        AT(matrix, width, 24) && AT(matrix, stride_bytes, 32));
  CHECK(AT(mutable_matrix, data, 0) && AT(mutable_matrix, format, 8) &&
        AT(mutable_matrix, rows, 16) && AT(mutable_matrix, width, 24) &&
        AT(mutable_matrix, stride_bytes, 32));
  CHECK(AT(bags, form, 0) && AT(bags, values, 8) && AT(bags, count, 32) && AT(bags, length, 40));
  CHECK(AT(executor, pool, 8) && AT(executor, workers, 16) && AT(executor, parallel_for, 24));
  CHECK(AT(execution, threads, 8) && AT(execution, has_isa, 12) && AT(execution, isa, 16) &&
        AT(execution, has_prefetch, 20) && AT(execution, prefetch_distance, 24) &&
        AT(execution, prefetch_level, 28) && AT(execution, executor, 32) &&
        AT(execution, workspace, 40));
  CHECK(AT(feature, table, 8) && AT(feature, pooling, 16) && AT(feature, unweighted, 20) &&
        AT(feature, has_padding_idx, 24) && AT(feature, padding_idx, 32));
  CHECK(AT(lookups, indices, 8) && AT(lookups, bags, 32) && AT(lookups, pooling, 80) &&
        AT(lookups, sample_weights, 88) && AT(lookups, has_padding_idx, 112) &&
        AT(lookups, padding_idx, 120) && AT(lookups, skip_bad_indices, 128) &&
        AT(lookups, features, 136) && AT(lookups, feature_count, 144) && AT(lookups, table, 152));
  CHECK(AT(report, skipped, 8));
  CHECK(AT(table, weight, 8) && AT(table, row_map, 48) && AT(table, row_map_size, 56));
  CHECK(AT(forward_options, winners, 8) && AT(forward_options, winners_size, 16));
  CHECK(AT(renorm_options, max_norm, 8) && AT(renorm_options, norm_type, 16));
  CHECK(AT(batch, lookups, 8) && AT(batch, grad_output, 16) && AT(batch, winners, 56) &&
        AT(batch, winners_size, 64));
  CHECK(AT(backward_options, accumulate, 8) && AT(backward_options, scale_grad_by_freq, 12));
  CHECK(AT(sparse_gradient, table_rows, 8) && AT(sparse_gradient, rows, 16) &&
        AT(sparse_gradient, rows_size, 24) && AT(sparse_gradient, values, 32) &&
        AT(sparse_gradient, count, 72));
  CHECK(AT(optimizer, rule, 8) && AT(optimizer, lr, 16) && AT(optimizer, eps, 24) &&
        AT(optimizer, beta1, 32) && AT(optimizer, beta2, 40) && AT(optimizer, eta, 48) &&
        AT(optimizer, momentum, 56) && AT(optimizer, grad_scale, 64) &&
        AT(optimizer, weight_decay, 72) && AT(optimizer, decay, 80) &&
        AT(optimizer, has_clip, 84) && AT(optimizer, clip, 88) &&
        AT(optimizer, has_max_row_norm, 96) && AT(optimizer, max_row_norm, 104) &&
        AT(optimizer, scale_grad_by_freq, 112) && AT(optimizer, rounding, 116) &&
        AT(optimizer, seed, 120));
  CHECK(AT(state_size, first_moment, 8) && AT(state_size, second_moment, 16));
  CHECK(AT(trained_table, weight, 8) && AT(trained_table, first_moment, 48) &&
        AT(trained_table, first_moment_size, 56) && AT(trained_table, second_moment, 64) &&
        AT(trained_table, second_moment_size, 72) && AT(trained_table, steps, 80) &&
        AT(trained_table, has_id, 88) && AT(trained_table, id, 96) &&
        AT(trained_table, first_row, 104));
  CHECK(AT(norm, kind, 8) && AT(norm, weight, 16) && AT(norm, bias, 40) && AT(norm, eps, 64));
  CHECK(AT(norm_gradients, accumulate, 8) && AT(norm_gradients, weight, 16) &&
        AT(norm_gradients, bias, 40));
  CHECK(AT(embedding, table, 8) && AT(embedding, indices, 48) &&
        AT(embedding, has_padding_idx, 72) && AT(embedding, padding_idx, 80));
  CHECK(AT(input_block, embeddings, 8) && AT(input_block, embedding_count, 16) &&
        AT(input_block, norm, 24));
  CHECK(AT(input_block_gradients, sum, 8) && AT(input_block_gradients, tables, 48) &&
        AT(input_block_gradients, table_count, 56) && AT(input_block_gradients, accumulate, 64) &&
        AT(input_block_gradients, norm, 72));
  CHECK(AT(cache_stats, hits, 8) && AT(cache_stats, misses, 16) && AT(cache_stats, evictions, 24) &&
        AT(cache_stats, fallbacks, 32) && AT(cache_stats, kernels, 40) &&
        AT(cache_stats, bytes, 48) && AT(cache_stats, limit, 56));
}

static void loop(void* pool, int64_t count, bagjit_task task, void* context) {
  (void)pool;
  for (int64_t i = 0; i < count; ++i) task(context, i);
}

static const int64_t indices[] = {0, 2, 2, 4};
static const int32_t offsets[] = {0, 2, 4};
static const float grad_output[] = {1, 2};
static const bagjit_lookups lookups = {
    .struct_size = 160,
    .indices = {indices, BAGJIT_INDEX_INT64, 4},
    .bags = {.form = BAGJIT_BAGS_OFFSETS, .values = {offsets, BAGJIT_INDEX_INT32, 3}}};
static const bagjit_batch batch = {
    .struct_size = 72, .lookups = &lookups, .grad_output = {grad_output, 0, 2, 1, -1}};

static void pool_and_train(void) {
  float weight[] = {1, 2, 4, 8, 16};
  float out[5];
  const bagjit_executor executor = {.struct_size = 32, .workers = 2, .parallel_for = loop};
  bagjit_execution execution = {.struct_size = 48, .executor = &executor};
  OK(bagjit_workspace_create(&execution.workspace));

  bagjit_table table = {.struct_size = 64,
                        .weight = {weight, BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE}};
  bagjit_mutable_matrix output = {out, BAGJIT_FORMAT_FP32, 2, 1, BAGJIT_DENSE};
  const bagjit_forward_options forward = {.struct_size = 24};
  bagjit_report report = {.struct_size = 16, .skipped = -1};
  OK(bagjit_forward(&table, 1, &lookups, &output, &forward, &execution, &report));
  CHECK(out[0] == 5 && out[1] == 20 && report.skipped == 0);

  const bagjit_feature feature = {.struct_size = 40, .pooling = BAGJIT_POOLING_MEAN};
  bagjit_lookups means = lookups;
  means.features = &feature;
  means.feature_count = 1;
  OK(bagjit_forward(&table, 1, &means, &output, NULL, NULL, NULL));
  CHECK(out[0] == 2.5 && out[1] == 10);

  const bagjit_mutable_vector grad_weights = {out, BAGJIT_FORMAT_FP32, 4};
  bagjit_lookups weighted = lookups;
  weighted.sample_weights = (bagjit_vector){weight, BAGJIT_FORMAT_FP32, 4};
  bagjit_batch weighted_batch = batch;
  weighted_batch.lookups = &weighted;
  OK(bagjit_sample_weights_backward(&table.weight, 1, &weighted_batch, &grad_weights, NULL, NULL));
  CHECK(out[0] == 1 && out[3] == 32);

  table.weight.rows = 3;
  CHECK(bagjit_forward(&table, 1, &lookups, &output, NULL, NULL, NULL) == BAGJIT_ERROR_BAD_INDEX);

  output.rows = 5;
  const bagjit_backward_options backward = {.struct_size = 16};
  OK(bagjit_backward(&output, 1, &batch, 1, &backward, &execution, NULL));
  CHECK(out[0] == 1 && out[1] == 0 && out[2] == 3);
  int64_t rows[5];
  bagjit_sparse_gradient sparse = {
      .struct_size = 80, .table_rows = 5, .rows = rows, .rows_size = 5, .values = output};
  OK(bagjit_sparse_backward(&sparse, 1, &batch, 1, NULL, &execution, NULL));
  CHECK(sparse.count == 3 && rows[1] == 2 && out[1] == 3);

  bagjit_state_size size = {.struct_size = 24};
  OK(bagjit_get_state_size(BAGJIT_RULE_ROWWISE_ADAGRAD, 5, 1, &size));
  CHECK(size.first_moment == 0 && size.second_moment == 5);
  float state[5] = {0};
  int64_t steps = 0;
  const bagjit_trained_table trained = {.struct_size = 112,
                                        .weight = {weight, BAGJIT_FORMAT_FP32, 5, 1, 4},
                                        .second_moment = state,
                                        .second_moment_size = 5,
                                        .steps = &steps};
  bagjit_optimizer optimizer = bagjit_default_optimizer();
  optimizer.struct_size = 128;
  optimizer.rule = BAGJIT_RULE_ROWWISE_ADAGRAD;
  optimizer.lr = 0.5;
  OK(bagjit_train_step(&trained, 1, &batch, 1, &optimizer, &execution, NULL));
  CHECK(weight[2] == 3.5 && state[2] == 9 && steps == 1);

  bagjit_renorm_options renorm = bagjit_default_renorm_options();
  renorm.struct_size = 24;
  OK(bagjit_renorm(&trained.weight, &lookups, &renorm, NULL, NULL));
  CHECK(weight[3] == 8 && weight[4] > 0.99 && weight[4] < 1.01);
  CHECK(bagjit_workspace_bytes(execution.workspace) < 100000000);
  bagjit_workspace_destroy(execution.workspace);
}

static void change_formats(void) {
  float row[] = {1, 2, 3.5, 4.5, 5.5, 16};
  uint16_t halves[6];
  OK(bagjit_convert(&(bagjit_vector){row, BAGJIT_FORMAT_FP32, 6},
                    &(bagjit_mutable_vector){halves, BAGJIT_FORMAT_FP16, 6}, NULL));
  CHECK(halves[0] == 0x3c00);

  unsigned char bytes[7];
  int64_t size = 0;
  OK(bagjit_row_bytes(BAGJIT_FORMAT_INT4, 6, &size));
  OK(bagjit_quantize(&(bagjit_matrix){row, BAGJIT_FORMAT_FP32, 1, 6, BAGJIT_DENSE},
                     &(bagjit_mutable_matrix){bytes, BAGJIT_FORMAT_INT4, 1, 6, size}, NULL));
  CHECK(size == 7 && memcmp(bytes, "\x10\x42\xf4\x00\x3c\x00\x3c", 7) == 0);
  OK(bagjit_dequantize(&(bagjit_matrix){bytes, BAGJIT_FORMAT_INT4, 1, 6, size},
                       &(bagjit_mutable_matrix){row, BAGJIT_FORMAT_FP32, 1, 6, BAGJIT_DENSE},
                       NULL));
  CHECK(row[2] == 3);
}

static void normalize(void) {
  const float row[] = {1, 5};
  float out[2];
  const bagjit_matrix input = {row, BAGJIT_FORMAT_FP32, 1, 2, BAGJIT_DENSE};
  const bagjit_matrix gradient = {grad_output, BAGJIT_FORMAT_FP32, 1, 2, BAGJIT_DENSE};
  const bagjit_mutable_matrix output = {out, BAGJIT_FORMAT_FP32, 1, 2, BAGJIT_DENSE};
  const bagjit_norm_gradients none = {.struct_size = 64};
  bagjit_norm norm = bagjit_default_norm();
  norm.struct_size = 72;
  norm.eps = 12;
  OK(bagjit_norm_forward(&input, &norm, &output, NULL));
  CHECK(out[1] == 0.5);
  OK(bagjit_norm_backward(&input, &norm, &gradient, &output, &none, NULL));
  CHECK(out[1] == 0.09375);

  const bagjit_embedding embedding = {
      .struct_size = 88, .table = input, .indices = {indices, BAGJIT_INDEX_INT64, 1}};
  const bagjit_input_block block = {
      .struct_size = 32, .embeddings = &embedding, .embedding_count = 1, .norm = &norm};
  const bagjit_input_block_gradients gradients = {.struct_size = 80, .sum = output};
  OK(bagjit_input_block_forward(&block, &output, NULL));
  CHECK(out[1] == 0.5);
  OK(bagjit_input_block_backward(&block, &gradient, &gradients, NULL));
  CHECK(out[1] == 0.09375);
}

static void inspect(void) {
  bagjit_isa isa = -1;
  int32_t supported = 0;
  const char* cpu = NULL;
  OK(bagjit_default_isa(&isa));
  OK(bagjit_supports(isa, &supported));
  OK(bagjit_cpu_name(&cpu));
  CHECK(supported && cpu != NULL && strcmp(bagjit_version(), BAGJIT_VERSION) == 0);
  CHECK(strcmp(bagjit_isa_name(2), "avx512") == 0 && strcmp(bagjit_rule_name(7), "lars") == 0);
  CHECK(strcmp(bagjit_format_name(9), "int2_tbe") == 0);

  bagjit_cache_stats stats = {.struct_size = 64};
  OK(bagjit_set_cache_limit(4096));
  OK(bagjit_get_cache_stats(&stats));
  CHECK(stats.limit == 4096);

  bagjit_table_memory* memory = NULL;
  OK(bagjit_table_memory_create(64, &memory));
  CHECK(bagjit_table_memory_data(memory) != NULL && bagjit_table_memory_bytes(memory) == 64);
  bagjit_table_memory_destroy(memory);
}

int main(void) {
  check_layout();
  pool_and_train();
  change_formats();
  normalize();
  inspect();
  return 0;
}
