// A packed linear layer through the C interface, on the caller's own threads and scratch.
//
//   cc main.c $(pkg-config --cflags --libs tilefuse) -pthread
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <tilefuse/c_api.h>

enum { kThreads = 2, kRows = 64, kWidth = 256 };

typedef struct {
  void (*work)(void* state, int worker);
  void* state;
  int worker;
} Job;

static void* run_job(void* given) {
  const Job* job = given;
  job->work(job->state, job->worker);
  return NULL;
}

// An engine would wake the threads that it already has.
static void run_workers(void* pool, int workers, void (*work)(void*, int), void* state) {
  (void)pool;
  Job second = {work, state, 1};
  pthread_t thread;
  const int has_started = workers > 1 && pthread_create(&thread, NULL, run_job, &second) == 0;
  work(state, 0);
  if (has_started) pthread_join(thread, NULL);
  if (workers > 1 && !has_started) work(state, 1);
}

static void* take(void* total, size_t bytes) {
  *(size_t*)total += bytes;
  return aligned_alloc(64, bytes);
}

static void give_back(void* total, void* memory, size_t bytes) {
  (void)total, (void)bytes;
  free(memory);
}

static void check(tilefuse_status status) {
  if (status == TILEFUSE_OK) return;
  fprintf(stderr, "%s\n", tilefuse_error_message());
  exit(1);
}

static DLTensor matrix(float* data, int64_t* shape) {
  return (DLTensor){
      .data = data, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape};
}

int main(void) {
  static float x[kRows * kWidth], w[kWidth * kWidth], y[kRows * kWidth];
  for (int i = 0; i < kRows * kWidth; ++i) x[i] = 1;
  for (int i = 0; i < kWidth * kWidth; ++i) w[i] = i < kWidth ? 0.5F : -1;
  int64_t rows[] = {kRows, kWidth}, square[] = {kWidth, kWidth};
  const DLTensor input = matrix(x, rows), values = matrix(w, square), output = matrix(y, rows);

  size_t scratch_bytes = 0;
  tilefuse_context* context;
  check(tilefuse_context_create(&context));
  check(tilefuse_context_set_threads(context, kThreads, run_workers, NULL));
  check(tilefuse_context_set_scratch(context, take, give_back, &scratch_bytes));
  tilefuse_weight* weight;
  check(tilefuse_weight_create(&values, NULL, 0, context, &weight));

  const tilefuse_argument arguments[] = {{.name = "x", .tensor = &input},
                                         {.name = "weight", .weight = weight},
                                         {.name = "activation", .text = "relu"},
                                         {.name = "out", .tensor = &output}};
  check(tilefuse_call("linear", arguments, 4, context));
  printf("%g %g, with %zu bytes of scratch\n", y[0], y[1], scratch_bytes);

  tilefuse_weight_free(weight);
  tilefuse_context_free(context);
  return 0;
}
