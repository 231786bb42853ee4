/* The C99 API. It mirrors the C++ headers, which explain each field and operation.
 *
 * Every struct but the views starts with `struct_size`: set it to the struct's sizeof. Later
 * releases only append fields. Zero is each field's default, except in the three structs that have
 * a bagjit_default_ function. A flag is on when it is not 0. `options`, `execution` and `report`
 * may be NULL. Nothing keeps a pointer after its call returns, except a prepared operation. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "bagjit/version.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Errors. After one, no table, optimizer state or accumulated gradient has changed. */

typedef int32_t bagjit_status;
enum {
  BAGJIT_OK = 0,
  BAGJIT_ERROR_INVALID_ARGUMENT = 1,
  BAGJIT_ERROR_BAD_INDEX = 2,
  BAGJIT_ERROR_TOO_LARGE = 3,
  BAGJIT_ERROR_UNREPRESENTABLE = 4,
  BAGJIT_ERROR_UNSUPPORTED = 5,
  BAGJIT_ERROR_OUT_OF_MEMORY = 6,
  BAGJIT_ERROR_INTERNAL = 7,
  BAGJIT_ERROR_FILE_SYSTEM = 8,
  BAGJIT_ERROR_BAD_FILE = 9,
  BAGJIT_ERROR_WRONG_BASE = 10,
  /* Two cases of BAGJIT_ERROR_WRONG_BASE, which only bagjit_last_exact_code gives. */
  BAGJIT_ERROR_ALREADY_APPLIED = 11,
  BAGJIT_ERROR_TOO_EARLY = 12
};

/* The message of this thread's last failed call, or "". It lasts until its next failed call. */
BAGJIT_API const char* bagjit_last_error(void);
/* That call's status as Error::exact_code gives it, or BAGJIT_OK. */
BAGJIT_API bagjit_status bagjit_last_exact_code(void);

/* Views (views.hpp). They are held by value, and never grow. */

#define BAGJIT_MAX_WIDTH INT64_C(65536)
#define BAGJIT_MAX_ROWS INT64_C(4294967295)
#define BAGJIT_MAX_LOOKUPS INT64_C(2147483647)
#define BAGJIT_MAX_TABLES INT64_C(65536)

typedef int32_t bagjit_format;
enum {
  BAGJIT_FORMAT_FP32 = 0,
  BAGJIT_FORMAT_BF16 = 1,
  BAGJIT_FORMAT_FP16 = 2,
  BAGJIT_FORMAT_FP64 = 3,
  BAGJIT_FORMAT_INT8 = 4,
  BAGJIT_FORMAT_INT4 = 5,
  BAGJIT_FORMAT_INT2 = 6,
  BAGJIT_FORMAT_INT8_TBE = 7,
  BAGJIT_FORMAT_INT4_TBE = 8,
  BAGJIT_FORMAT_INT2_TBE = 9,
  BAGJIT_FORMAT_FP8_E4M3 = 10,
  BAGJIT_FORMAT_FP8_E5M2 = 11,
  BAGJIT_FORMAT_FP8_TBE = 12
};
BAGJIT_API const char* bagjit_format_name(bagjit_format format);
BAGJIT_API bagjit_status bagjit_row_bytes(bagjit_format format, int64_t width, int64_t* bytes);

typedef int32_t bagjit_index_type;
enum { BAGJIT_INDEX_INT16 = 0, BAGJIT_INDEX_INT32 = 1, BAGJIT_INDEX_INT64 = 2 };

typedef struct bagjit_indices {
  const void* data;
  bagjit_index_type type;
  int64_t size;
} bagjit_indices;

typedef struct bagjit_vector {
  const void* data;
  bagjit_format format;
  int64_t size;
} bagjit_vector;

typedef struct bagjit_mutable_vector {
  void* data;
  bagjit_format format;
  int64_t size;
} bagjit_mutable_vector;

/* For `stride_bytes`. A plain 0 is refused, since it is also what a forgotten field holds. */
enum {
  BAGJIT_DENSE = -1,    /* rows follow each other with no gap */
  BAGJIT_BROADCAST = -2 /* every row of an input is the first: a stride of 0 */
};

typedef struct bagjit_matrix {
  const void* data;
  bagjit_format format;
  int64_t rows;
  int64_t width;
  int64_t stride_bytes;
} bagjit_matrix;

typedef struct bagjit_mutable_matrix {
  void* data;
  bagjit_format format;
  int64_t rows;
  int64_t width;
  int64_t stride_bytes;
} bagjit_mutable_matrix;

typedef int32_t bagjit_bags_form;
enum {
  BAGJIT_BAGS_OFFSETS = 0,
  BAGJIT_BAGS_STARTS = 1,
  BAGJIT_BAGS_LENGTHS = 2,
  BAGJIT_BAGS_FIXED = 3
};

typedef struct bagjit_bags {
  bagjit_bags_form form;
  bagjit_indices values; /* for every form but fixed */
  int64_t count;         /* for fixed */
  int64_t length;        /* for fixed */
} bagjit_bags;

/* Execution (execution.hpp) */

typedef int32_t bagjit_isa;
enum { BAGJIT_ISA_PORTABLE = 0, BAGJIT_ISA_AVX2 = 1, BAGJIT_ISA_AVX512 = 2 };
BAGJIT_API const char* bagjit_isa_name(bagjit_isa isa);

typedef void (*bagjit_task)(void* context, int64_t index);

/* The caller's own thread pool. `parallel_for` runs task(context, i) once for each i in [0, count),
 * on any threads and in any order, and returns when all are done. */
typedef struct bagjit_executor {
  size_t struct_size;
  void* pool;
  int32_t workers;
  void (*parallel_for)(void* pool, int64_t count, bagjit_task task, void* context);
} bagjit_executor;

typedef struct bagjit_workspace bagjit_workspace;
BAGJIT_API bagjit_status bagjit_workspace_create(bagjit_workspace** workspace);
BAGJIT_API void bagjit_workspace_destroy(bagjit_workspace* workspace);
BAGJIT_API size_t bagjit_workspace_bytes(const bagjit_workspace* workspace);

typedef int32_t bagjit_cache_level;
enum { BAGJIT_CACHE_LEVEL_L1 = 1, BAGJIT_CACHE_LEVEL_L2 = 2 };

typedef struct bagjit_execution {
  size_t struct_size;
  int32_t threads;
  int32_t has_isa;
  bagjit_isa isa;
  int32_t has_prefetch;
  int32_t prefetch_distance;
  bagjit_cache_level prefetch_level; /* 0 stands for L2 */
  const bagjit_executor* executor;
  bagjit_workspace* workspace;
} bagjit_execution;

/* Lookups (lookups.hpp) */

typedef int32_t bagjit_pooling;
enum {
  BAGJIT_POOLING_SUM = 0,
  BAGJIT_POOLING_MEAN = 1,
  BAGJIT_POOLING_MAX = 2,
  BAGJIT_POOLING_NONE = 3
};

enum { BAGJIT_NO_ROW = -1, BAGJIT_PADDING_ROW = -2 };

typedef struct bagjit_feature {
  size_t struct_size;
  int64_t table;
  bagjit_pooling pooling;
  int32_t unweighted; /* leaves the call's sample weights out of this feature */
  int32_t has_padding_idx;
  int64_t padding_idx;
  int64_t translated;
} bagjit_feature;

typedef struct bagjit_feature_input {
  size_t struct_size;
  bagjit_indices indices;
  bagjit_bags bags;
  bagjit_vector sample_weights;
  int64_t shared;
  bagjit_indices choices;
} bagjit_feature_input;

typedef struct bagjit_lookups {
  size_t struct_size;
  bagjit_indices indices;
  bagjit_bags bags;
  bagjit_pooling pooling;
  bagjit_vector sample_weights;
  int32_t has_padding_idx;
  int64_t padding_idx;
  int32_t skip_bad_indices;
  const bagjit_feature* features;
  int64_t feature_count;
  int64_t table;
  int32_t weights_by_position;
  int32_t translated;
  const int64_t* batch_sizes;
  int64_t batch_sizes_size;
  const bagjit_feature_input* by_feature;
  int64_t by_feature_count;
  bagjit_indices choices;
} bagjit_lookups;

typedef struct bagjit_report {
  size_t struct_size;
  int64_t skipped;
  int64_t unknown;
  uint64_t version;
} bagjit_report;

/* Forward (forward.hpp) */

typedef struct bagjit_id_map bagjit_id_map;

typedef struct bagjit_table {
  size_t struct_size;
  bagjit_matrix weight;
  const int32_t* row_map; /* NULL unless the table is pruned */
  int64_t row_map_size;
  double scale; /* 0 stands for 1 */
  const bagjit_id_map* ids;
  int64_t hashed;
  int64_t default_row;
} bagjit_table;

typedef struct bagjit_forward_options {
  size_t struct_size;
  int32_t* winners;
  int64_t winners_size;
} bagjit_forward_options;

BAGJIT_API bagjit_status bagjit_forward(const bagjit_table* tables, int64_t table_count,
                                        const bagjit_lookups* lookups,
                                        const bagjit_mutable_matrix* output,
                                        const bagjit_forward_options* options,
                                        const bagjit_execution* execution, bagjit_report* report);

typedef struct bagjit_renorm_options {
  size_t struct_size;
  double max_norm;
  double norm_type;
} bagjit_renorm_options;

static inline bagjit_renorm_options bagjit_default_renorm_options(void) {
  const bagjit_renorm_options options = {sizeof options, 1, 2};
  return options;
}

BAGJIT_API bagjit_status bagjit_renorm(const bagjit_mutable_matrix* table,
                                       const bagjit_lookups* lookups,
                                       const bagjit_renorm_options* options,
                                       const bagjit_execution* execution, bagjit_report* report);

/* Backward (backward.hpp) */

typedef struct bagjit_batch {
  size_t struct_size;
  const bagjit_lookups* lookups;
  bagjit_matrix grad_output;
  const int32_t* winners;
  int64_t winners_size;
} bagjit_batch;

typedef struct bagjit_backward_options {
  size_t struct_size;
  int32_t accumulate;
  int32_t scale_grad_by_freq;
} bagjit_backward_options;

BAGJIT_API bagjit_status bagjit_backward(const bagjit_mutable_matrix* grad_tables,
                                         int64_t table_count, const bagjit_batch* batches,
                                         int64_t batch_count,
                                         const bagjit_backward_options* options,
                                         const bagjit_execution* execution, bagjit_report* report);

typedef struct bagjit_sparse_gradient {
  size_t struct_size;
  int64_t table_rows;
  int64_t* rows;
  int64_t rows_size;
  bagjit_mutable_matrix values;
  int64_t count; /* receives how many rows were written */
} bagjit_sparse_gradient;

BAGJIT_API bagjit_status bagjit_sparse_backward(bagjit_sparse_gradient* gradients,
                                                int64_t table_count, const bagjit_batch* batches,
                                                int64_t batch_count,
                                                const bagjit_backward_options* options,
                                                const bagjit_execution* execution,
                                                bagjit_report* report);

BAGJIT_API bagjit_status bagjit_sample_weights_backward(
    const bagjit_matrix* tables, int64_t table_count, const bagjit_batch* batch,
    const bagjit_mutable_vector* grad_sample_weights, const bagjit_execution* execution,
    bagjit_report* report);

/* Training (train.hpp) */

typedef int32_t bagjit_rule;
enum {
  BAGJIT_RULE_SGD = 0,
  BAGJIT_RULE_ADAGRAD = 1,
  BAGJIT_RULE_ROWWISE_ADAGRAD = 2,
  BAGJIT_RULE_ADAM = 3,
  BAGJIT_RULE_PARTIAL_ROWWISE_ADAM = 4,
  BAGJIT_RULE_LAMB = 5,
  BAGJIT_RULE_PARTIAL_ROWWISE_LAMB = 6,
  BAGJIT_RULE_LARS = 7,
  BAGJIT_RULE_MOMENTUM_SGD = 8,
  BAGJIT_RULE_FTRL = 9
};
BAGJIT_API const char* bagjit_rule_name(bagjit_rule rule);

typedef int32_t bagjit_decay;
enum { BAGJIT_DECAY_L2 = 0, BAGJIT_DECAY_DECOUPLED = 1 };

typedef int32_t bagjit_rounding;
enum { BAGJIT_ROUNDING_STOCHASTIC = 0, BAGJIT_ROUNDING_NEAREST = 1 };

typedef struct bagjit_optimizer {
  size_t struct_size;
  bagjit_rule rule;
  double lr;
  double eps;
  double beta1;
  double beta2;
  double eta;
  double momentum;
  double grad_scale;
  double weight_decay;
  bagjit_decay decay;
  int32_t has_clip;
  double clip;
  int32_t has_max_row_norm;
  double max_row_norm;
  int32_t scale_grad_by_freq;
  bagjit_rounding rounding;
  uint64_t seed;
  double dampening;
  int32_t nesterov;
  int32_t maximize;
  int64_t eps_before_correction;
  double initial_accumulator_value;
  double lr_decay;
  double l1;
  double l2;
} bagjit_optimizer;

static inline bagjit_optimizer bagjit_default_optimizer(void) {
  /* clang-format off */
  const bagjit_optimizer optimizer = {sizeof optimizer, 0, 0.01, 1e-8, 0.9, 0.999, 0.001, 0.9, 1,
                                      0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0};
  /* clang-format on */
  return optimizer;
}

#define BAGJIT_STATE_VERSION 2

typedef struct bagjit_state_size {
  size_t struct_size;
  int64_t first_moment;
  int64_t second_moment;
} bagjit_state_size;

BAGJIT_API bagjit_status bagjit_get_state_size(bagjit_rule rule, int64_t rows, int64_t width,
                                               bagjit_state_size* size);

typedef struct bagjit_trained_table {
  size_t struct_size;
  bagjit_mutable_matrix weight;
  float* first_moment;
  int64_t first_moment_size;
  float* second_moment;
  int64_t second_moment_size;
  int64_t* steps;
  int32_t has_id;
  int64_t id;
  int64_t first_row;
  uint16_t* low_halves;
  int64_t low_halves_size;
} bagjit_trained_table;

BAGJIT_API bagjit_status bagjit_train_step(const bagjit_trained_table* tables, int64_t table_count,
                                           const bagjit_batch* batches, int64_t batch_count,
                                           const bagjit_optimizer* optimizer,
                                           const bagjit_execution* execution,
                                           bagjit_report* report);

/* Prepared operations (prepared.hpp, prepared_training.hpp)
 *
 * One copies the structs that describe it. The memory of its tables, row maps, optimizer state and
 * counts of steps must outlive it, and so must an executor's pool. */

/* Give either the indices, bags and sample weights of all the features, or `by_feature`. */
typedef struct bagjit_request {
  size_t struct_size;
  bagjit_indices indices;
  bagjit_bags bags;
  bagjit_vector sample_weights;
  const bagjit_feature_input* by_feature;
  int64_t feature_count;
  const int64_t* batch_sizes;
  int64_t batch_sizes_size;
  bagjit_indices choices;
} bagjit_request;

typedef struct bagjit_signature {
  size_t struct_size;
  bagjit_format output;
  bagjit_index_type index_type; /* zero is BAGJIT_INDEX_INT16, as in bagjit_indices */
  int32_t has_bags_type;
  bagjit_index_type bags_type;
  int32_t has_sample_weights;
  bagjit_format sample_weights;
  int32_t skip_bad_indices;
  int32_t winners;
  int64_t weights_by_position;
} bagjit_signature;

typedef struct bagjit_prepared_forward bagjit_prepared_forward;

/* Without an `execution`, each run stays on the thread that calls it. */
BAGJIT_API bagjit_status bagjit_prepared_forward_create(
    const bagjit_table* tables, int64_t table_count, const bagjit_feature* features,
    int64_t feature_count, const bagjit_signature* signature, const bagjit_execution* execution,
    bagjit_prepared_forward** prepared);
BAGJIT_API void bagjit_prepared_forward_destroy(bagjit_prepared_forward* prepared);

/* On one thread it allocates nothing, unless `by_feature` has more than 512 elements. */
BAGJIT_API bagjit_status bagjit_prepared_forward_run(const bagjit_prepared_forward* prepared,
                                                     const bagjit_request* request,
                                                     const bagjit_mutable_matrix* output,
                                                     const bagjit_forward_options* options,
                                                     bagjit_report* report);

/* Makes a new operation from up to 65,536 requests. Destroy both, in any order. */
BAGJIT_API bagjit_status bagjit_prepared_forward_tuned(const bagjit_prepared_forward* prepared,
                                                       const bagjit_request* sample,
                                                       int64_t request_count,
                                                       bagjit_prepared_forward** tuned);

BAGJIT_API int64_t bagjit_prepared_forward_output_width(const bagjit_prepared_forward* prepared);

typedef struct bagjit_step_options {
  size_t struct_size;
  int32_t has_lr;
  double lr;
  const int32_t* winners;
  int64_t winners_size;
} bagjit_step_options;

typedef struct bagjit_prepared_training bagjit_prepared_training;

BAGJIT_API bagjit_status bagjit_prepared_training_create(
    const bagjit_trained_table* tables, int64_t table_count, const bagjit_feature* features,
    int64_t feature_count, const bagjit_optimizer* optimizer, const bagjit_signature* signature,
    const bagjit_execution* execution, bagjit_prepared_training** prepared);
BAGJIT_API void bagjit_prepared_training_destroy(bagjit_prepared_training* prepared);

BAGJIT_API bagjit_status bagjit_prepared_training_step(bagjit_prepared_training* prepared,
                                                       const bagjit_request* request,
                                                       const bagjit_matrix* grad_output,
                                                       const bagjit_step_options* options,
                                                       bagjit_report* report);

/* Scores (scores.hpp) */

BAGJIT_API bagjit_status bagjit_score(const bagjit_table* table, const bagjit_lookups* lookups,
                                      const bagjit_matrix* queries,
                                      const bagjit_mutable_vector* scores,
                                      const bagjit_execution* execution, bagjit_report* report);
BAGJIT_API bagjit_status bagjit_score_all(const bagjit_table* table, const bagjit_matrix* queries,
                                          const bagjit_mutable_matrix* scores,
                                          const bagjit_execution* execution);

typedef struct bagjit_prepared_scores bagjit_prepared_scores;

/* `padding_idx` may be NULL. Without an `execution`, each run stays on the thread that calls it. */
BAGJIT_API bagjit_status bagjit_prepared_scores_create(const bagjit_table* table,
                                                       const bagjit_signature* signature,
                                                       const int64_t* padding_idx,
                                                       const bagjit_execution* execution,
                                                       bagjit_prepared_scores** prepared);
BAGJIT_API void bagjit_prepared_scores_destroy(bagjit_prepared_scores* prepared);
BAGJIT_API bagjit_status bagjit_prepared_scores_run(
    const bagjit_prepared_scores* prepared, const bagjit_indices* indices, const bagjit_bags* bags,
    const bagjit_matrix* queries, const bagjit_mutable_vector* scores, bagjit_report* report);
BAGJIT_API bagjit_status bagjit_prepared_scores_run_all(const bagjit_prepared_scores* prepared,
                                                        const bagjit_matrix* queries,
                                                        const bagjit_mutable_matrix* scores);

/* Model files (model.hpp) */

typedef int32_t bagjit_loading;
enum { BAGJIT_LOADING_AUTOMATIC = 0, BAGJIT_LOADING_HUGE_PAGES = 1, BAGJIT_LOADING_MAPPED = 2 };

typedef struct bagjit_prepared_model bagjit_prepared_model;

/* Without an `execution`, each run stays on the thread that calls it. */
BAGJIT_API bagjit_status bagjit_prepared_model_open(const char* path,
                                                    const bagjit_signature* signature,
                                                    bagjit_loading loading,
                                                    const bagjit_execution* execution,
                                                    bagjit_prepared_model** model);

typedef struct bagjit_attachment {
  const char* name;
  const void* data;
  size_t size;
} bagjit_attachment; /* never grows */

typedef struct bagjit_new_version {
  size_t struct_size;
  uint64_t version;
  const bagjit_attachment* attachments; /* their data lasts as long as the version's object */
  int64_t attachment_count;
  int64_t same_attachments;
  void* previous;
} bagjit_new_version;

typedef struct bagjit_model_options {
  size_t struct_size;
  int64_t loading; /* a bagjit_loading */
  const bagjit_execution* execution;
  /* Optional. `build` sets `object`, or refuses the version by a status that the open or the update
   * then returns. `destroy` gets each object once, on any thread, when no version or run has it:
   * `build` may give `previous` again. `context` must outlive the model and all its objects. */
  bagjit_status (*build)(void* context, const bagjit_new_version* version, void** object);
  void (*destroy)(void* context, void* object);
  void* context;
  int64_t memory_limit;
} bagjit_model_options;

BAGJIT_API bagjit_status bagjit_prepared_model_open_with(const char* path,
                                                         const bagjit_signature* signature,
                                                         const bagjit_model_options* options,
                                                         bagjit_prepared_model** model);
BAGJIT_API void bagjit_prepared_model_destroy(bagjit_prepared_model* model);
BAGJIT_API bagjit_status bagjit_prepared_model_run(const bagjit_prepared_model* model,
                                                   const bagjit_request* request,
                                                   const bagjit_mutable_matrix* output,
                                                   bagjit_report* report);

/* Keeps an object of `build` alive until it is released. Both functions take NULL. */
typedef struct bagjit_model_object bagjit_model_object;
BAGJIT_API void* bagjit_model_object_get(const bagjit_model_object* object);
BAGJIT_API void bagjit_model_object_release(bagjit_model_object* object);

/* A run with an output for each sequence. Unless `object` is NULL, it gets the object of the
 * version that answered, or NULL after an error. */
BAGJIT_API bagjit_status bagjit_prepared_model_run_with(
    const bagjit_prepared_model* model, const bagjit_request* request,
    const bagjit_mutable_matrix* output, const bagjit_mutable_matrix* sequences,
    int64_t sequence_count, bagjit_model_object** object, bagjit_report* report);
BAGJIT_API bagjit_status bagjit_prepared_model_score(const bagjit_prepared_model* model,
                                                     int64_t feature, const bagjit_indices* indices,
                                                     const bagjit_bags* bags,
                                                     const bagjit_matrix* queries,
                                                     const bagjit_mutable_vector* scores,
                                                     bagjit_report* report);
BAGJIT_API bagjit_status bagjit_prepared_model_score_all(const bagjit_prepared_model* model,
                                                         int64_t feature,
                                                         const bagjit_matrix* queries,
                                                         const bagjit_mutable_matrix* scores,
                                                         bagjit_report* report);
BAGJIT_API bagjit_status bagjit_prepared_model_prefetch(const bagjit_prepared_model* model,
                                                        const bagjit_request* request);
BAGJIT_API bagjit_status bagjit_prepared_model_update(bagjit_prepared_model* model,
                                                      const char* path);
BAGJIT_API uint64_t bagjit_prepared_model_version(const bagjit_prepared_model* model);
BAGJIT_API int64_t bagjit_prepared_model_output_width(const bagjit_prepared_model* model);
BAGJIT_API int64_t bagjit_prepared_model_feature_count(const bagjit_prepared_model* model);

typedef int32_t bagjit_key_kind;
enum { BAGJIT_KEYS_ROWS = 0, BAGJIT_KEYS_HASHED = 1, BAGJIT_KEYS_IDS = 2 };

typedef struct bagjit_feature_columns {
  size_t struct_size;
  const char* name; /* lasts as long as the model */
  int64_t first;
  int64_t width;
  bagjit_pooling pooling;
  bagjit_key_kind keys;
  int64_t rows;
  int32_t weighted;
  int32_t sequence;
} bagjit_feature_columns;

BAGJIT_API bagjit_status bagjit_prepared_model_feature(const bagjit_prepared_model* model,
                                                       int64_t feature,
                                                       bagjit_feature_columns* columns);

typedef struct bagjit_feature_counts {
  size_t struct_size;
  int64_t ids;
  int64_t unknown;
  int64_t skipped;
} bagjit_feature_counts;

/* `counts` has one for each feature, and the first one's `struct_size` must be set. */
BAGJIT_API bagjit_status bagjit_prepared_model_counts(const bagjit_prepared_model* model,
                                                      bagjit_feature_counts* counts,
                                                      int64_t feature_count);

typedef struct bagjit_cache_counts {
  size_t struct_size;
  int64_t hits;
  int64_t misses;
  int64_t bytes_read;
  double changed_share;
} bagjit_cache_counts;

BAGJIT_API bagjit_status bagjit_prepared_model_cache_counts(const bagjit_prepared_model* model,
                                                            bagjit_cache_counts* counts);

/* Raw ids (ids.hpp). `rows` has room for one row for each id. `padding_id` may be NULL. */

typedef int32_t bagjit_eviction;
enum { BAGJIT_EVICTION_RECENCY = 0, BAGJIT_EVICTION_FREQUENCY = 1 };

typedef struct bagjit_admission {
  size_t struct_size;
  int64_t after;     /* 0 stands for 1 */
  int64_t counters;  /* 0 stands for the default */
  int64_t half_life; /* the same */
  int64_t eviction;  /* a bagjit_eviction */
} bagjit_admission;

/* `admission` may be NULL. */
BAGJIT_API bagjit_status bagjit_id_map_create(int64_t capacity, const bagjit_admission* admission,
                                              bagjit_id_map** map);
BAGJIT_API void bagjit_id_map_destroy(bagjit_id_map* map);
BAGJIT_API bagjit_status bagjit_id_map_find(const bagjit_id_map* map, const bagjit_indices* ids,
                                            int64_t* rows, const int64_t* padding_id,
                                            const bagjit_execution* execution);
/* `fresh` receives the map's own list of the rows that got a new id. */
BAGJIT_API bagjit_status bagjit_id_map_admit(bagjit_id_map* map, const bagjit_indices* ids,
                                             int64_t* rows, const int64_t* padding_id,
                                             const bagjit_execution* execution,
                                             const int64_t** fresh, int64_t* fresh_count);
BAGJIT_API bagjit_status bagjit_id_map_require_room(const bagjit_id_map* map,
                                                    const bagjit_indices* ids,
                                                    const int64_t* padding_id);
BAGJIT_API void bagjit_id_map_end_step(bagjit_id_map* map);
BAGJIT_API bagjit_status bagjit_id_map_assign(bagjit_id_map* map, const bagjit_indices* ids,
                                              int64_t* rows, const int64_t* padding_id,
                                              const bagjit_execution* execution,
                                              const int64_t** fresh, int64_t* fresh_count);

typedef struct bagjit_row_moves {
  size_t struct_size;
  const int64_t* from; /* the map's own lists, of `count` rows each */
  const int64_t* to;
  int64_t count;
  int64_t used_before;
  int64_t used_after;
} bagjit_row_moves;

BAGJIT_API bagjit_status bagjit_id_map_remove(bagjit_id_map* map, const bagjit_indices* ids,
                                              bagjit_row_moves* moves);
BAGJIT_API bagjit_status bagjit_id_map_expire(bagjit_id_map* map, int64_t steps,
                                              bagjit_row_moves* moves);
/* With NULL for `admission`, the map keeps its rules. */
BAGJIT_API bagjit_status bagjit_id_map_resize(bagjit_id_map* map, int64_t capacity,
                                              const bagjit_admission* admission,
                                              bagjit_row_moves* moves);
BAGJIT_API bagjit_status bagjit_move_rows(const bagjit_trained_table* table,
                                          const bagjit_row_moves* moves);

/* The map's own list. */
BAGJIT_API bagjit_status bagjit_id_map_evicted(const bagjit_id_map* map, const int64_t** ids,
                                               int64_t* count);
/* `last_steps` and `counts` have room for `size` values. Each of the three may be NULL. */
BAGJIT_API bagjit_status bagjit_id_map_usage(const bagjit_id_map* map, int64_t* last_steps,
                                             int64_t* counts, int64_t size, int64_t* step);

typedef struct bagjit_id_counts {
  size_t struct_size;
  int64_t hits;
  int64_t misses;
  int64_t admissions;
  int64_t evictions;
} bagjit_id_counts;

BAGJIT_API bagjit_status bagjit_id_map_counts(const bagjit_id_map* map, bagjit_id_counts* counts);
/* The map's own list of the id of each row in use. */
BAGJIT_API bagjit_status bagjit_id_map_ids(const bagjit_id_map* map, const int64_t** ids,
                                           int64_t* count);

BAGJIT_API int64_t bagjit_id_map_state_size(const bagjit_id_map* map);
BAGJIT_API bagjit_status bagjit_id_map_save(const bagjit_id_map* map, int64_t* state, int64_t size);
BAGJIT_API bagjit_status bagjit_id_map_load(const int64_t* state, int64_t size,
                                            bagjit_id_map** map);

BAGJIT_API bagjit_status bagjit_start_rows(const bagjit_trained_table* table,
                                           const bagjit_id_map* map, const int64_t* rows,
                                           int64_t row_count, uint64_t seed, double deviation,
                                           const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_hash_ids(const bagjit_indices* ids, int64_t table_rows,
                                         int64_t* rows, const int64_t* padding_id,
                                         const bagjit_execution* execution);

/* Formats (convert.hpp) */

BAGJIT_API bagjit_status bagjit_convert(const bagjit_vector* input,
                                        const bagjit_mutable_vector* output,
                                        const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_quantize(const bagjit_matrix* input,
                                         const bagjit_mutable_matrix* output,
                                         const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_dequantize(const bagjit_matrix* input,
                                           const bagjit_mutable_matrix* output,
                                           const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_quantize_scaled(const bagjit_matrix* input, float scale,
                                                const bagjit_mutable_matrix* output,
                                                const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_dequantize_scaled(const bagjit_matrix* input, float scale,
                                                  const bagjit_mutable_matrix* output,
                                                  const bagjit_execution* execution);
BAGJIT_API bagjit_status bagjit_fp8_scale(const bagjit_matrix* input, bagjit_format format,
                                          const bagjit_execution* execution, float* scale);

/* Norms and the input block (norm.hpp) */

typedef int32_t bagjit_norm_kind;
enum { BAGJIT_NORM_LAYER = 0, BAGJIT_NORM_RMS = 1 };

typedef struct bagjit_norm {
  size_t struct_size;
  bagjit_norm_kind kind;
  bagjit_vector weight;
  bagjit_vector bias;
  double eps;
} bagjit_norm;

static inline bagjit_norm bagjit_default_norm(void) {
  const bagjit_norm norm = {sizeof norm, BAGJIT_NORM_LAYER, {NULL, 0, 0}, {NULL, 0, 0}, 1e-5};
  return norm;
}

typedef struct bagjit_norm_gradients {
  size_t struct_size;
  int32_t accumulate;
  bagjit_mutable_vector weight;
  bagjit_mutable_vector bias;
} bagjit_norm_gradients;

BAGJIT_API bagjit_status bagjit_norm_forward(const bagjit_matrix* input, const bagjit_norm* norm,
                                             const bagjit_mutable_matrix* output,
                                             const bagjit_execution* execution);

/* `gradients` may be NULL. */
BAGJIT_API bagjit_status bagjit_norm_backward(const bagjit_matrix* input, const bagjit_norm* norm,
                                              const bagjit_matrix* grad_output,
                                              const bagjit_mutable_matrix* grad_input,
                                              const bagjit_norm_gradients* gradients,
                                              const bagjit_execution* execution);

typedef struct bagjit_embedding {
  size_t struct_size;
  bagjit_matrix table;
  bagjit_indices indices;
  int32_t has_padding_idx;
  int64_t padding_idx;
} bagjit_embedding;

typedef struct bagjit_input_block {
  size_t struct_size;
  const bagjit_embedding* embeddings;
  int64_t embedding_count;
  const bagjit_norm* norm; /* optional */
} bagjit_input_block;

typedef struct bagjit_input_block_gradients {
  size_t struct_size;
  bagjit_mutable_matrix sum;
  const bagjit_mutable_matrix* tables;
  int64_t table_count;
  int32_t accumulate;
  const bagjit_norm_gradients* norm; /* optional */
} bagjit_input_block_gradients;

BAGJIT_API bagjit_status bagjit_input_block_forward(const bagjit_input_block* block,
                                                    const bagjit_mutable_matrix* output,
                                                    const bagjit_execution* execution);

BAGJIT_API bagjit_status bagjit_input_block_backward(const bagjit_input_block* block,
                                                     const bagjit_matrix* grad_output,
                                                     const bagjit_input_block_gradients* gradients,
                                                     const bagjit_execution* execution);

/* The process (runtime.hpp) */

BAGJIT_API const char* bagjit_version(void);
BAGJIT_API bagjit_status bagjit_supports(bagjit_isa isa, int32_t* supported);
BAGJIT_API bagjit_status bagjit_default_isa(bagjit_isa* isa);
BAGJIT_API bagjit_status bagjit_cpu_name(const char** name);

typedef struct bagjit_cache_stats {
  size_t struct_size;
  int64_t hits;
  int64_t misses;
  int64_t evictions;
  int64_t fallbacks;
  int64_t kernels;
  int64_t bytes;
  int64_t limit;
} bagjit_cache_stats;

BAGJIT_API bagjit_status bagjit_get_cache_stats(bagjit_cache_stats* stats);
BAGJIT_API bagjit_status bagjit_set_cache_limit(int64_t bytes);

typedef struct bagjit_table_memory bagjit_table_memory;
BAGJIT_API bagjit_status bagjit_table_memory_create(size_t bytes, bagjit_table_memory** memory);
BAGJIT_API void bagjit_table_memory_destroy(bagjit_table_memory* memory);
BAGJIT_API void* bagjit_table_memory_data(const bagjit_table_memory* memory);
BAGJIT_API size_t bagjit_table_memory_bytes(const bagjit_table_memory* memory);

#ifdef __cplusplus
}
#endif
