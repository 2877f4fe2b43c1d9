#include "case.h"

__device__ unsigned ticket;

KERNEL writes_after_its_fence(int* a, int* b) {
  if (threadIdx.x) return;
  __threadfence();
  a[blockIdx.x] = 1;
  if (atomicAdd(&ticket, 1) == 1) *b = a[1 - blockIdx.x];  // FAULT
}
