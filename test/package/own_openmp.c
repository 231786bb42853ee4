/* A program with an OpenMP loop of its own, whose threads bagjit's parallel call then shares. */
#include <bagjit/bagjit.h>
#include <dirent.h>
#include <omp.h>
#include <stdio.h>

enum { threads = 4, count = 1 << 21 };
static float input[count];
static uint16_t output[count];

static int running_threads(void) {
  int entries = 0;
  DIR* tasks = opendir("/proc/self/task");
  while (readdir(tasks) != NULL) ++entries;
  closedir(tasks);
  return entries - 2;
}

int main(void) {
  int sum = 0;
#pragma omp parallel num_threads(threads) reduction(+ : sum)
  for (int i = 1 + omp_get_thread_num(); i <= 100; i += omp_get_num_threads()) sum += i;

  input[count - 1] = 1;
  const bagjit_vector from = {input, BAGJIT_FORMAT_FP32, count};
  const bagjit_mutable_vector to = {output, BAGJIT_FORMAT_BF16, count};
  const bagjit_execution execution = {.struct_size = sizeof execution, .threads = threads + 1};
  if (bagjit_convert(&from, &to, &execution) != BAGJIT_OK || output[count - 1] != 0x3f80) return 1;
  printf("sum %d, %d threads\n", sum, running_threads());
  return sum == 5050 && running_threads() == threads + 1 ? 0 : 1;
}
