#include "case.h"

KERNEL shuffles_without_a_lane(int* a, int*) {
  if (threadIdx.x) a[THREAD] = __shfl_sync(~0u, 1, 1);  // FAULT
  __syncthreads();
}
