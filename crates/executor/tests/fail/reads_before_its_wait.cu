#include <cuda_pipeline.h>

#include "case.h"

KERNEL reads_before_its_wait(int* a, int* b) {
  __shared__ int tile[32];
  __pipeline_memcpy_async(tile + threadIdx.x, a + THREAD, 4);
  __pipeline_commit();
  __pipeline_wait_prior(1);
  __syncthreads();
  b[THREAD] = tile[threadIdx.x];  // FAULT
}
