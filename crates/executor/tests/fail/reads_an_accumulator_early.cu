//@ one block
//@ 128 threads
#include "case.h"

KERNEL reads_an_accumulator_early(int* a, int* b, bool fixed) {
  __shared__ alignas(128) int tile[32];
  if (threadIdx.x < 32) tile[threadIdx.x] = a[threadIdx.x];
  PTX("fence.proxy.async;");
  __syncthreads();
  float4 sums = {};
  PTX("wgmma.fence.sync.aligned;");
  MULTIPLY(sums, tile);
  if (!fixed && threadIdx.x < 64) ((float*)b)[threadIdx.x] = sums.y;  // FAULT
  WAIT_FOR_PRODUCTS(sums);
  if (threadIdx.x < 64) b[threadIdx.x] = sums.x;
}
