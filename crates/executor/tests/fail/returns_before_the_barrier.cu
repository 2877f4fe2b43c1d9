#include "case.h"

KERNEL returns_before_the_barrier(int* a, int* b, bool fixed) {
  if (threadIdx.x >= 20 && !fixed) return;
  __syncthreads();  // WARNING
  a[THREAD] = 1;
}
