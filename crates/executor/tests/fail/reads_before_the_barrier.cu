//@ one block
//@ 64 threads
#include "case.h"

KERNEL reads_before_the_barrier(int* a, int* b, bool fixed) {
  __shared__ int tile[64];
  tile[threadIdx.x] = threadIdx.x;  // FAULT
  if (fixed) __syncthreads();
  if (threadIdx.x < 32) a[threadIdx.x] = tile[63 - threadIdx.x];
}
