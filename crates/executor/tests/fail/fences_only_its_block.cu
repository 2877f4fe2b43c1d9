#include "case.h"

__device__ unsigned ticket;

KERNEL fences_only_its_block(int* a, int* b) {
  if (threadIdx.x) return;
  a[blockIdx.x] = 1;
  __threadfence_block();
  if (atomicAdd(&ticket, 1) == 1) *b = a[1 - blockIdx.x];  // FAULT
}
