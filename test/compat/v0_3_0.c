/* A C program written against bagjit 0.3.0. Never edit it: see README.md.
 * Its arguments are ranker, ranker_delta and pieces.safetensors, of test/fixtures/models. */
#include <bagjit/bagjit.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(holds) check(holds, __LINE__)
#define OK(call) CHECK((call) == BAGJIT_OK)
#define AT(type, field, offset) (offsetof(bagjit_##type, field) == (offset))

static void check(int holds, int line) {
  if (holds) return;
  fprintf(stderr, "v0_3_0.c:%d failed; last error: %s\n", line, bagjit_last_error());
  exit(EXIT_FAILURE);
}

/* A program that was compiled against 0.3.0 has these numbers in its code. */
static void check_layout(void) {
  CHECK(AT(feature_input, shared, 104) && AT(feature_input, choices, 112));
  CHECK(AT(lookups, by_feature, 184) && AT(lookups, by_feature_count, 192) &&
        AT(lookups, choices, 200));
  CHECK(AT(request, choices, 136));
  CHECK(AT(report, unknown, 16) && AT(report, version, 24));
  CHECK(AT(table, default_row, 88));
  CHECK(AT(attachment, data, 8) && AT(attachment, size, 16));
  CHECK(AT(new_version, version, 8) && AT(new_version, attachments, 16) &&
        AT(new_version, attachment_count, 24) && AT(new_version, same_attachments, 32) &&
        AT(new_version, previous, 40));
  CHECK(AT(model_options, loading, 8) && AT(model_options, execution, 16) &&
        AT(model_options, build, 24) && AT(model_options, destroy, 32) &&
        AT(model_options, context, 40) && AT(model_options, memory_limit, 48));
  CHECK(AT(feature_columns, pooling, 32) && AT(feature_columns, keys, 36) &&
        AT(feature_columns, rows, 40) && AT(feature_columns, weighted, 48) &&
        AT(feature_columns, sequence, 52));
  CHECK(AT(feature_counts, ids, 8) && AT(feature_counts, unknown, 16) &&
        AT(feature_counts, skipped, 24));
  CHECK(AT(cache_counts, hits, 8) && AT(cache_counts, misses, 16) &&
        AT(cache_counts, bytes_read, 24) && AT(cache_counts, changed_share, 32));
  CHECK(AT(admission, half_life, 24) && AT(admission, eviction, 32));
  CHECK(AT(row_moves, from, 8) && AT(row_moves, to, 16) && AT(row_moves, count, 24) &&
        AT(row_moves, used_before, 32) && AT(row_moves, used_after, 40));
  CHECK(BAGJIT_ERROR_ALREADY_APPLIED == 11 && BAGJIT_ERROR_TOO_EARLY == 12);
  CHECK(BAGJIT_LOADING_AUTOMATIC == 0 && BAGJIT_LOADING_MAPPED == 2);
  CHECK(BAGJIT_KEYS_ROWS == 0 && BAGJIT_KEYS_HASHED == 1 && BAGJIT_KEYS_IDS == 2);
  CHECK(BAGJIT_EVICTION_RECENCY == 0 && BAGJIT_EVICTION_FREQUENCY == 1);
}

static const float powers[5] = {1, 2, 4, 8, 16};
static const bagjit_table table = {.struct_size = 96,
                                   .weight = {powers, BAGJIT_FORMAT_FP32, 5, 1, BAGJIT_DENSE}};
static const bagjit_signature signature = {.struct_size = 48, .index_type = BAGJIT_INDEX_INT64};
static const float factor = 3;
static const bagjit_matrix query = {&factor, BAGJIT_FORMAT_FP32, 1, 1, BAGJIT_DENSE};

static bagjit_indices list(const int64_t* values, int64_t count) {
  const bagjit_indices indices = {values, BAGJIT_INDEX_INT64, count};
  return indices;
}

static bagjit_bags fixed(int64_t count, int64_t length) {
  const bagjit_bags bags = {.form = BAGJIT_BAGS_FIXED, .count = count, .length = length};
  return bags;
}

static bagjit_mutable_matrix matrix(float* values, int64_t rows, int64_t width) {
  const bagjit_mutable_matrix view = {values, BAGJIT_FORMAT_FP32, rows, width, BAGJIT_DENSE};
  return view;
}

static void rank(void) {
  const int64_t history[2] = {0, 1}, films[2] = {2, 4}, choices[3] = {1, 1, 0};
  const bagjit_feature_input inputs[2] = {
      {.struct_size = 136, .indices = list(history, 2), .bags = fixed(1, 2), .shared = 1},
      {.struct_size = 136,
       .indices = list(films, 2),
       .bags = fixed(2, 1),
       .choices = list(choices, 3)}};
  const bagjit_feature features[2] = {{.struct_size = 48}, {.struct_size = 48}};
  const bagjit_lookups lookups = {.struct_size = 224,
                                  .features = features,
                                  .feature_count = 2,
                                  .by_feature = inputs,
                                  .by_feature_count = 2};
  float values[6];
  const bagjit_mutable_matrix output = matrix(values, 3, 2);
  OK(bagjit_forward(&table, 1, &lookups, &output, NULL, NULL, NULL));
  CHECK(values[0] == 3 && values[1] == 16 && values[3] == 16 && values[4] == 3 && values[5] == 4);
}

static void score(void) {
  const int64_t candidates[2] = {4, 1}, padding_idx = 1;
  const bagjit_lookups lookups = {
      .struct_size = 224, .indices = list(candidates, 2), .bags = fixed(1, 2)};
  float some[2], all[5];
  const bagjit_mutable_vector scores = {some, BAGJIT_FORMAT_FP32, 2};
  const bagjit_mutable_matrix all_scores = matrix(all, 1, 5);
  OK(bagjit_score(&table, &lookups, &query, &scores, NULL, NULL));
  OK(bagjit_score_all(&table, &query, &all_scores, NULL));
  CHECK(some[0] == 48 && some[1] == 6 && all[3] == 24);

  bagjit_prepared_scores* prepared = NULL;
  all[3] = 0;
  OK(bagjit_prepared_scores_create(&table, &signature, &padding_idx, NULL, &prepared));
  OK(bagjit_prepared_scores_run(prepared, &lookups.indices, &lookups.bags, &query, &scores, NULL));
  OK(bagjit_prepared_scores_run_all(prepared, &query, &all_scores));
  CHECK(some[0] == 48 && some[1] == 0 && all[3] == 24);
  bagjit_prepared_scores_destroy(prepared);
}

static void change_ids(void) {
  const int64_t raw[5] = {70, 71, 72, 72, 72};
  const int64_t* listed = NULL;
  int64_t rows[5], count = 0;
  float weight[3] = {1, 2, 4};
  const bagjit_trained_table trained = {.struct_size = 128, .weight = matrix(weight, 3, 1)};
  const bagjit_admission admission = {
      .struct_size = 40, .half_life = 100, .eviction = BAGJIT_EVICTION_FREQUENCY};
  bagjit_id_map* map = NULL;
  OK(bagjit_id_map_create(3, &admission, &map));
  const bagjit_indices first = list(raw, 1), last = list(raw + 4, 1);
  const bagjit_indices known = list(raw, 3), seen = list(raw + 1, 4);
  OK(bagjit_id_map_assign(map, &known, rows, NULL, NULL, &listed, &count));
  CHECK(count == 3 && rows[2] == 2);
  OK(bagjit_id_map_admit(map, &seen, rows, NULL, NULL, &listed, &count));
  bagjit_id_map_end_step(map);

  bagjit_row_moves moves = {.struct_size = 48};
  OK(bagjit_id_map_remove(map, &first, &moves));
  CHECK(moves.count == 1 && moves.from[0] == 2 && moves.to[0] == 0);
  OK(bagjit_move_rows(&trained, &moves));
  CHECK(weight[0] == 4 && weight[1] == 2 && weight[2] == 0);
  int64_t last_steps[2], counts[2], step = 0;
  OK(bagjit_id_map_usage(map, last_steps, counts, 2, &step));
  CHECK(step == 2 && last_steps[0] == 1 && counts[0] == 4 && counts[1] == 2);

  OK(bagjit_id_map_admit(map, &last, rows, NULL, NULL, &listed, &count));
  bagjit_id_map_end_step(map);
  OK(bagjit_id_map_expire(map, 1, &moves));
  OK(bagjit_id_map_evicted(map, &listed, &count));
  CHECK(moves.used_before == 2 && moves.used_after == 1 && count == 1 && listed[0] == 71);
  OK(bagjit_id_map_resize(map, 8, NULL, &moves));
  OK(bagjit_id_map_assign(map, &known, rows, NULL, NULL, &listed, &count));
  CHECK(count == 2 && rows[0] == 1 && rows[2] == 0);
  bagjit_id_map_destroy(map);
}

/* The server's object is the first letter of the attachment "mlp". `context` counts the living. */
static bagjit_status build(void* context, const bagjit_new_version* next, void** object) {
  CHECK(next->attachment_count == 2 && strcmp(next->attachments[0].name, "mlp") == 0);
  CHECK(next->attachments[0].size == 3 && !next->same_attachments);
  *object = malloc(1);
  if (*object == NULL) return BAGJIT_ERROR_OUT_OF_MEMORY;
  memcpy(*object, next->attachments[0].data, 1);
  ++*(int*)context;
  return BAGJIT_OK;
}

static void destroy(void* context, void* object) {
  --*(int*)context;
  free(object);
}

static void serve(const char* base, const char* delta) {
  int objects = 0;
  const bagjit_model_options options = {.struct_size = 56,
                                        .loading = BAGJIT_LOADING_MAPPED,
                                        .build = build,
                                        .destroy = destroy,
                                        .context = &objects};
  bagjit_prepared_model* model = NULL;
  OK(bagjit_prepared_model_open_with(base, &signature, &options, &model));
  bagjit_feature_columns columns = {.struct_size = 56};
  OK(bagjit_prepared_model_feature(model, 2, &columns));
  CHECK(columns.sequence && columns.keys == BAGJIT_KEYS_IDS && columns.rows == 5);

  const int64_t rows[3] = {2, 3, 4}, raw[3] = {70, -9, 5};
  const bagjit_feature_input inputs[3] = {
      {.struct_size = 136, .indices = list(rows, 3), .bags = fixed(1, 3)},
      {.struct_size = 136, .indices = list(raw, 3), .bags = fixed(1, 3)},
      {.struct_size = 136, .indices = list(raw, 3)}};
  const bagjit_request request = {.struct_size = 160, .by_feature = inputs, .feature_count = 3};
  float pooled[2], history[3], all[5];
  const bagjit_mutable_matrix output = matrix(pooled, 1, 2), sequence = matrix(history, 3, 1);
  bagjit_model_object* object = NULL;
  bagjit_report report = {.struct_size = 32};
  OK(bagjit_prepared_model_run_with(model, &request, &output, &sequence, 1, &object, &report));
  CHECK(pooled[0] == 12 && pooled[1] == 19 && history[1] == 2 && history[2] == 0);
  CHECK(report.unknown == 2 && report.version == 0x1665cfd644373ec1);
  bagjit_feature_counts counts[3] = {{.struct_size = 32}};
  OK(bagjit_prepared_model_counts(model, counts, 3));
  CHECK(counts[0].ids == 0 && counts[2].ids == 3 && counts[2].unknown == 1);

  OK(bagjit_prepared_model_update(model, delta));
  CHECK(objects == 2 && *(char*)bagjit_model_object_get(object) == 'o');
  bagjit_model_object_release(object);
  CHECK(objects == 1);
  CHECK(bagjit_prepared_model_update(model, delta) == BAGJIT_ERROR_WRONG_BASE);
  CHECK(bagjit_last_exact_code() == BAGJIT_ERROR_ALREADY_APPLIED);

  const bagjit_mutable_vector scores = {history, BAGJIT_FORMAT_FP32, 3};
  const bagjit_mutable_matrix all_scores = matrix(all, 1, 5);
  OK(bagjit_prepared_model_score(model, 0, &inputs[0].indices, &inputs[0].bags, &query, &scores,
                                 NULL));
  OK(bagjit_prepared_model_score_all(model, 0, &query, &all_scores, NULL));
  CHECK(history[2] == 48 && all[1] == 9);
  bagjit_prepared_model_destroy(model);
  CHECK(objects == 0);
}

/* The id 1000 + n has a row of 64 times the value n. */
static void serve_from_disk(const char* path) {
  const bagjit_model_options options = {.struct_size = 56, .memory_limit = 80000};
  bagjit_prepared_model* model = NULL;
  OK(bagjit_prepared_model_open_with(path, &signature, &options, &model));
  const int64_t ids[2] = {1003, 1200};
  const bagjit_request request = {.struct_size = 160, .indices = list(ids, 2), .bags = fixed(1, 2)};
  float sum[64];
  const bagjit_mutable_matrix output = matrix(sum, 1, 64);
  OK(bagjit_prepared_model_prefetch(model, &request));
  OK(bagjit_prepared_model_run(model, &request, &output, NULL));
  bagjit_cache_counts counts = {.struct_size = 40};
  OK(bagjit_prepared_model_cache_counts(model, &counts));
  CHECK(sum[63] == 203 && counts.hits == 0 && counts.misses == 2 && counts.bytes_read > 0);
  bagjit_prepared_model_destroy(model);
}

int main(int argc, char** argv) {
  CHECK(argc == 4);
  check_layout();
  rank();
  score();
  change_ids();
  serve(argv[1], argv[2]);
  serve_from_disk(argv[3]);
  return 0;
}
