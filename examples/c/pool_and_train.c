/* Pools two bags, takes one SGD step, pools them again, in one call and prepared, and shows what an
 * error looks like. */
#include <bagjit/bagjit.h>
#include <stdio.h>
#include <stdlib.h>

static void check(bagjit_status status) {
  if (status == BAGJIT_OK) return;
  fprintf(stderr, "bagjit: %s\n", bagjit_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float weight[5][2] = {{1, 10}, {2, 20}, {4, 40}, {8, 80}, {16, 160}};
  int64_t indices[] = {0, 2, 4};
  const int64_t offsets[] = {0, 2, 3};
  float pooled[2][2];

  const bagjit_table table = {
      .struct_size = sizeof table,
      .weight = {weight, BAGJIT_FORMAT_FP32, 5, 2, BAGJIT_DENSE},
  };
  const bagjit_lookups lookups = {
      .struct_size = sizeof lookups,
      .indices = {indices, BAGJIT_INDEX_INT64, 3},
      .bags = {.form = BAGJIT_BAGS_OFFSETS, .values = {offsets, BAGJIT_INDEX_INT64, 3}},
  };
  const bagjit_mutable_matrix output = {pooled, BAGJIT_FORMAT_FP32, 2, 2, BAGJIT_DENSE};
  check(bagjit_forward(&table, 1, &lookups, &output, NULL, NULL, NULL));
  printf("before: %g %g | %g %g\n", pooled[0][0], pooled[0][1], pooled[1][0], pooled[1][1]);

  const float ones[2] = {1, 1};
  int64_t steps = 0;
  const bagjit_batch batch = {
      .struct_size = sizeof batch,
      .lookups = &lookups,
      .grad_output = {ones, BAGJIT_FORMAT_FP32, 2, 2, BAGJIT_BROADCAST},
  };
  const bagjit_trained_table trained = {
      .struct_size = sizeof trained,
      .weight = {weight, BAGJIT_FORMAT_FP32, 5, 2, BAGJIT_DENSE},
      .steps = &steps,
  };
  bagjit_optimizer optimizer = bagjit_default_optimizer();
  optimizer.lr = 0.5;
  check(bagjit_train_step(&trained, 1, &batch, 1, &optimizer, NULL, NULL));

  check(bagjit_forward(&table, 1, &lookups, &output, NULL, NULL, NULL));
  printf("after: %g %g | %g %g\n", pooled[0][0], pooled[0][1], pooled[1][0], pooled[1][1]);

  const bagjit_signature signature = {.struct_size = sizeof signature,
                                      .index_type = BAGJIT_INDEX_INT64};
  bagjit_prepared_forward* prepared = NULL;
  check(bagjit_prepared_forward_create(&table, 1, NULL, 0, &signature, NULL, &prepared));
  const bagjit_request request = {
      .struct_size = sizeof request, .indices = lookups.indices, .bags = lookups.bags};
  check(bagjit_prepared_forward_run(prepared, &request, &output, NULL, NULL));
  bagjit_prepared_forward_destroy(prepared);
  printf("prepared: %g %g | %g %g\n", pooled[0][0], pooled[0][1], pooled[1][0], pooled[1][1]);

  indices[2] = 5;
  if (bagjit_forward(&table, 1, &lookups, &output, NULL, NULL, NULL) == BAGJIT_ERROR_BAD_INDEX) {
    printf("refused: %s\n", bagjit_last_error());
  }
  return 0;
}
