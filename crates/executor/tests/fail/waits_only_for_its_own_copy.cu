#include <cuda_pipeline.h>

#include "case.h"

KERNEL waits_only_for_its_own_copy(int* a, int* b) {
  __shared__ int tile[32];
  __pipeline_memcpy_async(tile + threadIdx.x, a + THREAD, 4);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  b[THREAD] = tile[31 - threadIdx.x];  // FAULT
}
