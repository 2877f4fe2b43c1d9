#include "case.h"

KERNEL uses_a_spare_word(int* a, int* b, bool fixed) {
  __shared__ int words[32];
  if (threadIdx.x < 2) words[threadIdx.x] = 1;
  __syncthreads();
  int sum = words[threadIdx.x];  // FAULT
  sum += __shfl_up_sync(~0u, sum, 1);
  if (threadIdx.x == (fixed ? 1 : 2)) a[blockIdx.x] = sum;
}
