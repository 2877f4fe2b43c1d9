#include "case.h"

KERNEL waits_at_two_barriers(int* a, int*) {
  if (threadIdx.x < 16) {
    __syncthreads();
    a[THREAD] = 1;
  } else {
    a[THREAD] = 2;
    __syncthreads();  // FAULT
  }
}
