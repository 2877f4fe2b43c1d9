#include "case.h"

KERNEL counts_and_never_acquires(int* a, int* b, bool fixed) {
  if (threadIdx.x) return;
  a[blockIdx.x] = 1;
  __threadfence();
  if (atomicAdd(a + 32, 1) == 0) return;
  if (fixed) __threadfence();
  *b = a[1 - blockIdx.x];  // WARNING
}
