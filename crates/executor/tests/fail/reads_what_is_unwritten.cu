#include "case.h"

KERNEL reads_what_is_unwritten(int* a, int* b) {
  if (THREAD < 63) b[THREAD] = 1;
  __syncthreads();
  a[THREAD] = ((volatile int*)b)[THREAD];  // FAULT
}
