/* A C program written against bagjit 0.2.0. Never edit it: see README.md.
 * Its arguments are test/fixtures/models/base.safetensors and delta.safetensors. */
#include <bagjit/bagjit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) check(holds, __LINE__)
#define OK(call) CHECK((call) == BAGJIT_OK)
#define AT(type, field, offset) (offsetof(bagjit_##type, field) == (offset))

static void check(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "v0_2_0.c:%d failed; last error: %s\n", line, bagjit_last_error());
  exit(EXIT_FAILURE);
}

/* A program that was compiled against 0.2.0 has these numbers in its code. */
static void check_layout(void) {
  CHECK(AT(feature, translated, 40) && AT(lookups, weights_by_position, 160) &&
        AT(lookups, translated, 164) && AT(lookups, batch_sizes, 168) &&
        AT(lookups, batch_sizes_size, 176));
  CHECK(AT(table, scale, 64) && AT(table, ids, 72) && AT(table, hashed, 80));
  CHECK(AT(optimizer, dampening, 128) && AT(optimizer, nesterov, 136) &&
        AT(optimizer, maximize, 140) && AT(optimizer, eps_before_correction, 144) &&
        AT(optimizer, initial_accumulator_value, 152) && AT(optimizer, lr_decay, 160) &&
        AT(optimizer, l1, 168) && AT(optimizer, l2, 176));
  CHECK(AT(trained_table, low_halves, 112) && AT(trained_table, low_halves_size, 120));
  CHECK(AT(admission, after, 8) && AT(admission, counters, 16));
  CHECK(AT(id_counts, hits, 8) && AT(id_counts, misses, 16) && AT(id_counts, admissions, 24) &&
        AT(id_counts, evictions, 32));
  CHECK(AT(feature_columns, name, 8) && AT(feature_columns, first, 16) &&
        AT(feature_columns, width, 24));
  CHECK(BAGJIT_ERROR_FILE_SYSTEM == 8 && BAGJIT_ERROR_BAD_FILE == 9);
  CHECK(BAGJIT_ERROR_WRONG_BASE == 10 && BAGJIT_LOADING_HUGE_PAGES == 1);
  CHECK(strcmp(bagjit_format_name(10), "fp8_e4m3") == 0);
  CHECK(strcmp(bagjit_format_name(11), "fp8_e5m2") == 0);
  CHECK(strcmp(bagjit_format_name(12), "fp8_tbe") == 0);
  CHECK(strcmp(bagjit_rule_name(8), "momentum_sgd") == 0);
  CHECK(strcmp(bagjit_rule_name(9), "ftrl") == 0);
}

static bagjit_lookups one_bag(const int64_t* indices, int64_t count) {
  const bagjit_lookups lookups = {.struct_size = 184,
                                  .indices = {indices, BAGJIT_INDEX_INT64, count},
                                  .bags = {.form = BAGJIT_BAGS_FIXED, .count = 1, .length = count}};
  return lookups;
}

static float pooled(const bagjit_table* table, bagjit_lookups lookups) {
  float sum = 0;
  const bagjit_mutable_matrix output = {&sum, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE};
  OK(bagjit_forward(table, 1, &lookups, &output, NULL, NULL, NULL));
  return sum;
}

static void use_fp8(void) {
  float values[2] = {1000, -3};
  uint8_t codes[2];
  float scale = 0;
  const bagjit_matrix input = {values, BAGJIT_FORMAT_FP32, 2, 1, BAGJIT_DENSE};
  const bagjit_mutable_matrix packed = {codes, BAGJIT_FORMAT_FP8_E4M3, 2, 1, BAGJIT_DENSE};
  OK(bagjit_fp8_scale(&input, packed.format, NULL, &scale));
  OK(bagjit_quantize_scaled(&input, scale, &packed, NULL));
  const bagjit_table table = {
      .struct_size = 88, .weight = {codes, packed.format, 2, 1, BAGJIT_DENSE}, .scale = scale};
  const bagjit_mutable_matrix output = {values, BAGJIT_FORMAT_FP32, 2, 1, BAGJIT_DENSE};
  OK(bagjit_dequantize_scaled(&table.weight, scale, &output, NULL));
  const int64_t indices[2] = {0, 1};
  CHECK(scale == 4 && values[0] == 1024 && pooled(&table, one_bag(indices, 2)) == 1021);
}

static void train(void) {
  const int64_t index = 0;
  const float gradient = 4;
  const bagjit_lookups lookups = one_bag(&index, 1);
  const bagjit_batch batch = {.struct_size = 72,
                              .lookups = &lookups,
                              .grad_output = {&gradient, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE}};
  uint16_t high = 0x3f80, low = 0;
  float momentum = 0;
  int64_t steps = 0;
  const bagjit_trained_table table = {.struct_size = 128,
                                      .weight = {&high, BAGJIT_FORMAT_BF16, 1, 1, BAGJIT_DENSE},
                                      .first_moment = &momentum,
                                      .first_moment_size = 1,
                                      .steps = &steps,
                                      .low_halves = &low,
                                      .low_halves_size = 1};
  bagjit_optimizer optimizer = bagjit_default_optimizer();
  optimizer.struct_size = 184;
  optimizer.rule = BAGJIT_RULE_MOMENTUM_SGD;
  optimizer.lr = 0x1p-20;
  optimizer.momentum = 0.5;
  optimizer.nesterov = optimizer.maximize = 1;
  OK(bagjit_train_step(&table, 1, &batch, 1, &optimizer, NULL, NULL));
  CHECK(high == 0x3f80 && low == 48 && momentum == -4);
}

static void use_raw_ids(void) {
  const int64_t raw[4] = {-7, 9, -7, 0}, padding_id = 0;
  float weight[2] = {5, 5};
  const bagjit_trained_table trained = {.struct_size = 128,
                                        .weight = {weight, BAGJIT_FORMAT_FP32, 2, 1, BAGJIT_DENSE}};
  const bagjit_admission admission = {.struct_size = 24, .after = 2, .counters = 16};
  bagjit_id_map* map = NULL;
  OK(bagjit_id_map_create(2, &admission, &map));

  const bagjit_indices ids = {raw, BAGJIT_INDEX_INT64, 4};
  int64_t rows[4], fresh_count = 0;
  const int64_t* fresh = NULL;
  OK(bagjit_id_map_admit(map, &ids, rows, &padding_id, NULL, &fresh, &fresh_count));
  OK(bagjit_start_rows(&trained, map, fresh, fresh_count, /*seed=*/1, /*deviation=*/0, NULL));
  bagjit_id_map_end_step(map);
  CHECK(weight[0] == 0 && weight[1] == 5);
  CHECK(bagjit_id_map_require_room(map, &ids, NULL) == BAGJIT_ERROR_TOO_LARGE);

  int64_t state[64];
  const int64_t size = bagjit_id_map_state_size(map);
  CHECK(size <= 64);
  OK(bagjit_id_map_save(map, state, size));
  bagjit_id_map_destroy(map);
  OK(bagjit_id_map_load(state, size, &map));
  OK(bagjit_id_map_find(map, &ids, rows, &padding_id, NULL));
  CHECK(rows[0] == 0 && rows[1] == BAGJIT_NO_ROW && rows[3] == BAGJIT_PADDING_ROW);
  bagjit_id_counts counts = {.struct_size = 40};
  OK(bagjit_id_map_counts(map, &counts));
  CHECK(counts.hits == 2 && counts.misses == 4 && counts.admissions == 1 && counts.evictions == 0);
  OK(bagjit_id_map_ids(map, &fresh, &fresh_count));
  CHECK(fresh_count == 1 && fresh[0] == -7);

  weight[0] = 3;
  bagjit_table table = {.struct_size = 88,
                        .weight = {weight, BAGJIT_FORMAT_FP32, 2, 1, BAGJIT_DENSE}};
  bagjit_lookups translated = one_bag(rows, 4);
  translated.translated = 1;
  CHECK(pooled(&table, translated) == 6);
  table.ids = map;
  CHECK(pooled(&table, one_bag(raw, 4)) == 6);
  table.ids = NULL;
  table.hashed = 1;
  CHECK(pooled(&table, one_bag(raw + 3, 1)) == 5);
  OK(bagjit_hash_ids(&ids, 1000, rows, NULL, NULL));
  CHECK(rows[3] == 883);
  bagjit_id_map_destroy(map);
}

/* Its first feature sums rows of a bf16 table of width 4. The delta adds 1 to row 2. */
static void serve(const char* base, const char* delta) {
  const bagjit_signature signature = {.struct_size = sizeof signature,
                                      .index_type = BAGJIT_INDEX_INT64};
  bagjit_prepared_model* model = NULL;
  CHECK(bagjit_prepared_model_open(delta, &signature, 0, NULL, &model) == BAGJIT_ERROR_BAD_FILE);
  OK(bagjit_prepared_model_open(base, &signature, BAGJIT_LOADING_MAPPED, NULL, &model));
  bagjit_feature_columns columns = {.struct_size = 32};
  OK(bagjit_prepared_model_feature(model, 1, &columns));
  CHECK(strcmp(columns.name, "pruned") == 0 && columns.first == 4 && columns.width == 4);
  CHECK(bagjit_prepared_model_feature_count(model) == 4);
  CHECK(bagjit_prepared_model_output_width(model) == 16);

  const int64_t indices[4] = {2, 0, 0, 0};
  float values[16];
  const bagjit_request request = {.struct_size = sizeof request,
                                  .indices = {indices, BAGJIT_INDEX_INT64, 4},
                                  .bags = {.form = BAGJIT_BAGS_FIXED, .count = 4, .length = 1}};
  const bagjit_mutable_matrix output = {values, BAGJIT_FORMAT_FP32, 1, 16, BAGJIT_DENSE};
  OK(bagjit_prepared_model_run(model, &request, &output, NULL));
  CHECK(values[0] == 8);
  const uint64_t version = bagjit_prepared_model_version(model);
  OK(bagjit_prepared_model_update(model, delta));
  OK(bagjit_prepared_model_run(model, &request, &output, NULL));
  CHECK(values[0] == 9 && bagjit_prepared_model_version(model) != version);
  CHECK(bagjit_prepared_model_update(model, delta) == BAGJIT_ERROR_WRONG_BASE);
  CHECK(bagjit_prepared_model_update(model, "") == BAGJIT_ERROR_FILE_SYSTEM);
  bagjit_prepared_model_destroy(model);
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  check_layout();
  use_fp8();
  train();
  use_raw_ids();
  serve(argv[1], argv[2]);
  return 0;
}
